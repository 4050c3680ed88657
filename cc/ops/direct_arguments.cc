#include "cc/ops/direct_arguments.h"

#include "cc/ops/string_keys.h"

namespace embag {
namespace {

using tensorflow::OpInputList;

enum class WeightLayout { kNone, kShared, kOwn };

int TensorsInLayout(Form form, bool joined) {
  return form == Form::kDense ? 0 : form == Form::kSparse || joined ? 2 : 1;
}

std::vector<int64_t> ShapeOf(const Tensor& tensor) {
  const auto sizes = tensor.shape().dim_sizes();
  return {sizes.begin(), sizes.end()};
}

absl::Status ExpectVector(const Tensor& tensor, const char* what, std::string_view feature) {
  if (tensor.dims() == 1) return absl::OkStatus();
  return ExpectShape(tensor, {tensor.NumElements()}, what, feature);
}

// The layout of `values`, from the tensors that start at `first`.
absl::Status ReadLayout(Form form, bool joined, const Tensor& values, const char* what,
                        const OpInputList& tensors, int first, std::string_view feature,
                        Layout* layout) {
  layout->size = values.NumElements();
  if (form == Form::kDense) {
    layout->shape = ShapeOf(values);
    return absl::OkStatus();
  }
  TF_RETURN_IF_ERROR(ExpectVector(values, what, feature));
  if (form != Form::kSparse) {
    layout->splits = IdsOf(tensors[first]);
    TF_RETURN_IF_ERROR(ExpectVector(tensors[first], "offsets (row splits)", feature));
    if (!joined) return absl::OkStatus();
    layout->example_splits = IdsOf(tensors[first + 1]);
    return ExpectVector(tensors[first + 1], "outer row splits", feature);
  }
  const Tensor &indices = tensors[first], &shape = tensors[first + 1];
  if (indices.dtype() != tensorflow::DT_INT64 || shape.dtype() != tensorflow::DT_INT64) {
    return Invalid("The indices and the shape of sparse feature '", feature, "' must be int64.");
  }
  TF_RETURN_IF_ERROR(ExpectVector(shape, "dense shape", feature));
  layout->entries = indices.dims() ? indices.dim_size(0) : 0;
  TF_RETURN_IF_ERROR(
      ExpectShape(indices, {layout->entries, shape.NumElements()}, "indices", feature));
  layout->indices = DataOf<int64_t>(indices);
  layout->shape.assign(DataOf<int64_t>(shape), DataOf<int64_t>(shape) + shape.NumElements());
  return absl::OkStatus();
}

// Where in `matrix` the op's `window` starts. It must have the shape `wanted`.
absl::Status ReadWindow(OpKernelContext* c, const Tensor& matrix,
                        const std::vector<int64_t>& wanted, int64_t* start) {
  OpInputList window;
  TF_RETURN_IF_ERROR(c->input_list("window", &window));
  bool fits = matrix.dims() == 2 && wanted.size() == 2 && window[0].NumElements() == 2 &&
              window[1].NumElements() == 2;
  const int32_t *const begin = DataOf<int32_t>(window[0]), *const size = DataOf<int32_t>(window[1]);
  for (int axis = 0; fits && axis < 2; ++axis) {
    fits = size[axis] == wanted[axis] && begin[axis] >= 0 &&
           begin[axis] + wanted[axis] <= matrix.dim_size(axis);
  }
  if (!fits) {
    return Invalid("The window must be a part of the upstream matrix that has the shape of the ",
                   "lookup's output; got [", window[0].SummarizeValue(4), "] and [",
                   window[1].SummarizeValue(4), "] in ", matrix.shape().DebugString(), ".");
  }
  *start = wanted[0] ? begin[0] * matrix.dim_size(1) + begin[1] : 0;
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadSubset(OpKernelConstruction* c, const char* name, size_t end,
                        std::vector<int>* out) {
  std::vector<int64_t> numbers;
  std::vector<bool> seen(end);
  TF_RETURN_IF_ERROR(c->GetAttr(name, &numbers));
  for (const int64_t number : numbers) {
    if (static_cast<size_t>(number) >= end || seen[number]) {
      return Invalid(name, " must hold distinct numbers below ", end, "; got ", number, ".");
    }
    seen[number] = true;
    out->push_back(number);
  }
  return absl::OkStatus();
}

absl::Status IdArguments::Init(OpKernelConstruction* c) {
  std::vector<std::string> forms, weight_layouts;
  std::vector<int64_t> joined_features, feature_inputs, columns, max_lengths;
  TF_RETURN_IF_ERROR(c->GetAttr("forms", &forms));
  TF_RETURN_IF_ERROR(ReadList(c, "weight_layouts", forms.size(), &weight_layouts));
  TF_RETURN_IF_ERROR(ReadList(c, "joined_features", forms.size(), &joined_features));
  int tensors = 0, weights = 0;
  for (size_t i = 0; i < forms.size(); ++i) {
    Input& input = inputs_.emplace_back();
    WeightLayout weight_layout;
    TF_RETURN_IF_ERROR(Parse(forms[i], {"dense", "ragged", "offsets", "sparse"}, &input.form));
    TF_RETURN_IF_ERROR(Parse(weight_layouts[i], {"none", "shared", "own"}, &weight_layout));
    input.joined_features = joined_features[i];
    const bool can_join = input.form == Form::kDense || input.form == Form::kRagged;
    if (input.joined_features < 0 || input.joined_features > (can_join ? kMaxBags : 0)) {
      return Invalid("Ids in the form '", forms[i], "' cannot join ", joined_features[i],
                     " features.");
    }
    const int layout = TensorsInLayout(input.form, input.joined_features);
    input.values = tensors;
    input.weights = weight_layout == WeightLayout::kNone ? -1 : weights++;
    input.weights_layout = tensors + 1 + (weight_layout == WeightLayout::kOwn ? layout : 0);
    tensors = input.weights_layout + layout;
  }
  std::vector<DataType> id_types, weight_types;
  TF_RETURN_IF_ERROR(ReadList(c, "Tids", tensors, &id_types));
  TF_RETURN_IF_ERROR(ReadList(c, "Tweights", weights, &weight_types));
  for (const Input& input : inputs_) id_types[input.values] = tensorflow::DT_INT64;
  if (std::count(id_types.begin(), id_types.end(), tensorflow::DT_STRING)) {
    return Invalid("Only an input's values may be strings, and not its layout.");
  }

  TF_RETURN_IF_ERROR(c->GetAttr("feature_names", &names_));
  TF_RETURN_IF_ERROR(ReadList(c, "feature_inputs", names_.size(), &feature_inputs));
  TF_RETURN_IF_ERROR(ReadList(c, "columns", names_.size(), &columns));
  TF_RETURN_IF_ERROR(ReadList(c, "max_lengths", names_.size(), &max_lengths));
  std::vector<bool> keep_last;
  TF_RETURN_IF_ERROR(ReadFlags(c, "keep_last", names_.size(), &keep_last));
  if (names_.empty()) return Invalid("The op needs at least one feature.");
  for (size_t f = 0; f < names_.size(); ++f) {
    const size_t number = feature_inputs[f];
    if (number >= inputs_.size() || columns[f] < 0 ||
        columns[f] >= std::max<int64_t>(inputs_[number].joined_features, 1)) {
      return Invalid("Feature '", names_[f], "' reads column ", columns[f], " of input ",
                     feature_inputs[f], ", which does not exist.");
    }
    features_.push_back(
        {names_[f], static_cast<int>(number), columns[f], max_lengths[f], keep_last[f]});
    if (inputs_[number].feature.empty()) inputs_[number].feature = names_[f];
  }
  return absl::OkStatus();
}

absl::Status IdArguments::Read(OpKernelContext* c, const Threads& threads,
                               std::vector<IdTensor>* out) const {
  OpInputList tensors, weights;
  TF_RETURN_IF_ERROR(c->input_list("id_tensors", &tensors));
  TF_RETURN_IF_ERROR(c->input_list("weights", &weights));
  out->reserve(inputs_.size());
  std::vector<StringKeys> strings;
  for (const Input& input : inputs_) {
    IdTensor& ids = out->emplace_back();
    ids.form = input.form, ids.joined_features = input.joined_features;
    ids.ids = IdsOf(tensors[input.values]);
    if (tensors[input.values].dtype() == tensorflow::DT_STRING) {
      ids.own_ids = std::make_shared<Buffer<int64_t>>(ids.ids.size);
      ids.ids = {ids.own_ids->get(), ids.ids.size};
      strings.push_back(
          {DataOf<tensorflow::tstring>(tensors[input.values]), ids.own_ids->get(), ids.ids.size});
    }
    TF_RETURN_IF_ERROR(ReadLayout(input.form, input.joined_features, tensors[input.values], "ids",
                                  tensors, input.values + 1, input.feature, &ids.layout));
    if (input.weights < 0) continue;
    TF_RETURN_IF_ERROR(ReadLayout(input.form, input.joined_features, weights[input.weights],
                                  "weights", tensors, input.weights_layout, input.feature,
                                  &ids.weights_layout.emplace(Layout())));
  }
  EncodeStrings(strings, threads);
  return absl::OkStatus();
}

absl::Status DirectArguments::Init(OpKernelConstruction* c) {
  DataType arithmetic;
  std::vector<DataType> types;
  TF_RETURN_IF_ERROR(c->GetAttr("T", &arithmetic));
  for (const char* name : {"Tweights", "Tplaces"}) {
    TF_RETURN_IF_ERROR(c->GetAttr(name, &types));
    for (const DataType type : types) {
      if (type != arithmetic) return Invalid("The weights must have the type T.");
    }
  }
  TF_RETURN_IF_ERROR(ids_.Init(c));
  TF_RETURN_IF_ERROR(tables_.Init(c));
  TF_RETURN_IF_ERROR(ReadTableIds(c, ids_.features().size(), tables_.size(), &table_ids_));
  TF_RETURN_IF_ERROR(ReadCombiners(c, ids_.features().size(), &combiners_));
  TF_RETURN_IF_ERROR(ReadList(c, "rows", tables_.size(), &rows_));
  TF_RETURN_IF_ERROR(ReadList(c, "widths", tables_.size(), &widths_));
  TF_RETURN_IF_ERROR(c->GetAttr("concatenate", &concatenate_));
  TF_RETURN_IF_ERROR(ReadFlags(c, "unpooled", ids_.features().size(), &unpooled_));
  std::vector<bool> by_position;
  TF_RETURN_IF_ERROR(ReadFlags(c, "by_position", ids_.features().size(), &by_position));
  int64_t vectors = 0;
  for (const bool has_one : by_position) position_weights_.push_back(has_one ? vectors++ : -1);
  TF_RETURN_IF_ERROR(ReadList(c, "Tplaces", vectors, &types));
  const int64_t outputs = concatenate_ ? 1 : ids_.features().size();
  int64_t given = outputs, window = 0, sizes;
  TF_RETURN_IF_ERROR(c->GetAttr("Z", &sizes));
  sized_by_input_ = sizes > 0;
  if (c->HasAttr("W")) TF_RETURN_IF_ERROR(c->GetAttr("W", &window));
  windowed_ = window > 0;
  if (windowed_ && (window != 2 || outputs != 1)) {
    return Invalid("A window is two tensors, and needs a lookup with one output.");
  }
  if (c->HasAttr("N")) TF_RETURN_IF_ERROR(c->GetAttr("N", &given));
  return given == outputs ? absl::OkStatus() : Invalid("N must be ", outputs, "; got ", given, ".");
}

template <typename A>
absl::Status DirectArguments::Read(OpKernelContext* c, const Threads& threads,
                                   std::optional<DirectBatch<A>>* batch) const {
  std::vector<Table> tables(tables_.size());
  OpInputList sizes;
  TF_RETURN_IF_ERROR(c->input_list("sizes", &sizes));
  if (sized_by_input_ && sizes[0].NumElements() != 2 * static_cast<int64_t>(tables.size())) {
    return Invalid("Each table must be [rows, width]; got the sizes ", sizes[0].SummarizeValue(8),
                   ".");
  }
  for (size_t t = 0; t < tables.size(); ++t) {
    tables[t].rows = sized_by_input_ ? DataOf<int64_t>(sizes[0])[2 * t] : rows_[t];
    tables[t].width = sized_by_input_ ? DataOf<int64_t>(sizes[0])[2 * t + 1] : widths_[t];
  }
  TF_RETURN_IF_ERROR(tables_.Apply(&tables));
  std::vector<IdTensor> inputs;
  OpInputList weights, position_weights;
  TF_RETURN_IF_ERROR(ids_.Read(c, threads, &inputs));
  TF_RETURN_IF_ERROR(c->input_list("weights", &weights));
  TF_RETURN_IF_ERROR(c->input_list("position_weights", &position_weights));
  std::vector<Selection> selections = ids_.features();
  std::vector<Pooling<A>> features(selections.size());
  for (size_t f = 0; f < features.size(); ++f) {
    Selection& selection = selections[f];
    if (const int64_t row = tables[table_ids_[f]].padding; row >= 0) selection.padding = row;
    const int own = ids_.weights_of(selection.input);
    features[f] = {static_cast<int>(table_ids_[f]), combiners_[f],
                   own < 0 ? nullptr : DataOf<A>(weights[own]), nullptr, unpooled_[f]};
    if (position_weights_[f] < 0) continue;
    const Tensor& factors = position_weights[position_weights_[f]];
    TF_RETURN_IF_ERROR(
        ExpectShape(factors, {selection.max_length}, "position weights", selection.name));
    features[f].position_weights = DataOf<A>(factors);
  }
  batch->emplace(BagReader(std::move(inputs), std::move(selections)), std::move(tables),
                 concatenate_);
  return ToStatus((*batch)->Read(std::move(features), threads));
}

template <typename A>
absl::Status DirectArguments::ReadUpstreams(OpKernelContext* c, const DirectBatch<A>& batch,
                                            std::vector<Upstream<A>>* upstreams) const {
  OpInputList given;
  const Tensor *divisors, *winners;
  TF_RETURN_IF_ERROR(c->input_list("upstreams", &given));
  TF_RETURN_IF_ERROR(c->input("divisors", &divisors));
  TF_RETURN_IF_ERROR(c->input("winners", &winners));
  const std::vector<Selection>& features = ids_.features();
  const auto shapes = batch.OutputShapes();
  std::vector<const A*> values;
  for (size_t i = 0; i < shapes.size(); ++i) {
    int64_t start = 0;
    TF_RETURN_IF_ERROR(windowed_ ? ReadWindow(c, given[i], shapes[i], &start)
                                 : ExpectShape(given[i], shapes[i], "upstream", features[i].name));
    values.push_back(DataOf<A>(given[i]) + start);
  }
  TF_RETURN_IF_ERROR(ExpectShape(*divisors, {batch.divisor_count()}, "divisors", features[0].name));
  TF_RETURN_IF_ERROR(ExpectShape(*winners, {batch.winner_count()}, "winners", features[0].name));
  *upstreams =
      batch.template Views<Upstream<A>>(values, DataOf<A>(*divisors), DataOf<int32_t>(*winners));
  if (windowed_) {
    for (Upstream<A>& upstream : *upstreams) upstream.stride = given[0].dim_size(1);
  }
  return absl::OkStatus();
}

template absl::Status DirectArguments::Read(OpKernelContext*, const Threads&,
                                            std::optional<DirectBatch<float>>*) const;
template absl::Status DirectArguments::Read(OpKernelContext*, const Threads&,
                                            std::optional<DirectBatch<double>>*) const;
template absl::Status DirectArguments::ReadUpstreams(OpKernelContext*, const DirectBatch<float>&,
                                                     std::vector<Upstream<float>>*) const;
template absl::Status DirectArguments::ReadUpstreams(OpKernelContext*, const DirectBatch<double>&,
                                                     std::vector<Upstream<double>>*) const;

}  // namespace embag
