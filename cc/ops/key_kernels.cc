// The OpKernels of keyed tables. They run on the CPU, wherever the table's rows are.
#include "cc/core/id_forms.h"
#include "cc/core/key_lookup.h"
#include "cc/core/key_values.h"
#include "cc/ops/cpu.h"
#include "cc/ops/direct_arguments.h"

namespace embag {
namespace {

using tensorflow::DT_INT32;
using tensorflow::DT_INT64;
using tensorflow::OpInputList;
using tensorflow::TensorShape;

constexpr int kMapVariables = 5;

const int64_t* Numbers(const Tensor& tensor) { return static_cast<const int64_t*>(tensor.data()); }

absl::Status ReadNumber(OpKernelContext* c, const char* name, int64_t* number) {
  const Tensor* tensor;
  TF_RETURN_IF_ERROR(c->input(name, &tensor));
  if (tensor->NumElements() != 1) return Invalid(name, " must be one number.");
  *number = Numbers(*tensor)[0];
  return absl::OkStatus();
}

absl::Status ReadTrainer(OpKernelContext* c, int* trainer) {
  int64_t number;
  TF_RETURN_IF_ERROR(ReadNumber(c, "trainer", &number));
  *trainer = static_cast<uint64_t>(number) % KeyHeader::kTrainers;
  return absl::OkStatus();
}

absl::Status CheckRows(const Tensor& rows, int64_t end) {
  for (int64_t i = 0; i < rows.NumElements(); ++i) {
    const int64_t row = Numbers(rows)[i];
    if (row < 0 || row >= end) return Invalid("Row ", row, " is outside the table of ", end, ".");
  }
  return absl::OkStatus();
}

absl::Status CheckEntries(const Tensor& entries) {
  if (entries.dims() == 2 && entries.dim_size(1) == 2) return absl::OkStatus();
  return Invalid("entries must be [rows, 2]; got ", entries.shape().DebugString(), ".");
}

absl::Status Output(OpKernelContext* c, int index, const TensorShape& shape, const void* values) {
  void* data;
  TF_RETURN_IF_ERROR(MakeOutput(c, index, shape, &data));
  if (shape.num_elements()) std::memcpy(data, values, c->mutable_output(index)->TotalBytes());
  return absl::OkStatus();
}

absl::Status Output(OpKernelContext* c, int index, const std::vector<int64_t>& values) {
  return Output(c, index, {static_cast<int64_t>(values.size())}, values.data());
}

// The maps among an op's first inputs, held still until it is destroyed.
class LockedMaps {
 public:
  LockedMaps(OpKernelContext* c, LockedInputs::Access access)
      : context_(c), access_(access), inputs_(c, access) {}

  absl::Status Lock(size_t maps) {
    TF_RETURN_IF_ERROR(inputs_.Lock(maps * kMapVariables));
    for (size_t m = 0; m < maps; ++m) TF_RETURN_IF_ERROR(Check(m * kMapVariables));
    if (access_ == LockedInputs::kWrite) TF_RETURN_IF_ERROR(inputs_.Unshare(CopyOnHost{context_}));
    UseHugePages(inputs_);
    return absl::OkStatus();
  }

  KeyMemory operator[](size_t map) const {
    const auto at = [&](int i) -> const Tensor& { return inputs_[map * kMapVariables + i]; };
    return {at(0).dim_size(0),
            static_cast<KeyEntry*>(at(0).data()),
            static_cast<uint32_t*>(at(1).data()),
            static_cast<int64_t*>(at(2).data()),
            static_cast<KeyBucket*>(at(3).data()),
            at(3).dim_size(0),
            static_cast<CountBlock*>(at(4).data()),
            at(4).dim_size(0)};
  }

 private:
  absl::Status Check(size_t first) const {
    const auto length = [&](int i) {
      return inputs_[first + i].dims() ? inputs_[first + i].dim_size(0) : 0;
    };
    const int64_t rows = length(0);
    const std::pair<DataType, std::vector<int64_t>> wanted[kMapVariables] = {
        {DT_INT64, {std::min(rows, kMaxRows), 2}},
        {DT_INT32, {rows}},
        {DT_INT64, {KeyMemory::ControlWords(rows)}},
        {DT_INT32, {std::max(length(3), rows / KeyBucket::kSlots + 1), 16}},
        {DT_INT32, {length(4), 16}}};
    for (int i = 0; i < kMapVariables; ++i) {
      const Tensor& given = inputs_[first + i];
      const TensorShape shape(wanted[i].second);
      if (given.dtype() == wanted[i].first && given.shape() == shape) continue;
      return Invalid("Variable ", i, " of a key map must be ",
                     tensorflow::DataTypeString(wanted[i].first), " ", shape.DebugString(),
                     "; got ", given.DebugString(0), ".");
    }
    return absl::OkStatus();
  }

  OpKernelContext* const context_;
  const LockedInputs::Access access_;
  LockedInputs inputs_;
};

// EMBAG_KEYS of key_definitions.cc.
class KeysCall {
 public:
  absl::Status Init(OpKernelConstruction* c) {
    TF_RETURN_IF_ERROR(ids_.Init(c));
    TF_RETURN_IF_ERROR(c->GetAttr("hashed_rows", &hashed_rows_));
    TF_RETURN_IF_ERROR(ReadList(c, "paddings", hashed_rows_.size(), &paddings_));
    TF_RETURN_IF_ERROR(ReadList(c, "table_ids", ids_.features().size(), &table_ids_));
    std::vector<std::string> forms;
    int variables;
    TF_RETURN_IF_ERROR(c->GetAttr("I", &inputs_));
    TF_RETURN_IF_ERROR(ReadList(c, "forms", inputs_, &forms));
    TF_RETURN_IF_ERROR(c->GetAttr("V", &variables));
    maps_ = variables / kMapVariables;
    if (variables % kMapVariables || maps_ > hashed_rows_.size()) {
      return Invalid("maps must hold ", kMapVariables, " variables for each table with a map.");
    }
    for (const uint64_t table : table_ids_) {
      if (table >= hashed_rows_.size()) return Invalid("table_ids must name a table each.");
    }
    return absl::OkStatus();
  }

  size_t maps() const { return maps_; }
  int inputs() const { return inputs_; }

  // The tables, without their maps.
  std::vector<KeyedTable> Tables() const {
    std::vector<KeyedTable> tables(hashed_rows_.size());
    for (size_t t = 0; t < tables.size(); ++t) {
      tables[t].hashed_rows = std::max<int64_t>(hashed_rows_[t], 0);
      tables[t].padding = paddings_[t];
    }
    return tables;
  }

  // Checks the ids, and makes the outputs for their rows. The lists last as long as the reader.
  absl::Status Read(OpKernelContext* c, std::optional<BagReader>* reader,
                    std::vector<KeyList>* lists) const {
    std::vector<IdTensor> inputs;
    TF_RETURN_IF_ERROR(ids_.Read(c, ThreadsOf(c), &inputs));
    std::vector<Selection> features = ids_.features();
    for (size_t f = 0; f < features.size(); ++f) features[f].padding = paddings_[table_ids_[f]];
    BagReader& bags = reader->emplace(inputs, features, /*always_positions=*/true);
    TF_RETURN_IF_ERROR(ToStatus(bags.Measure(ThreadsOf(c))));
    TF_RETURN_IF_ERROR(ToStatus(bags.Read(ThreadsOf(c))));
    OpInputList tensors;
    TF_RETURN_IF_ERROR(c->input_list("id_tensors", &tensors));
    std::vector<void*> rows(inputs_);
    for (int i = 0; i < inputs_; ++i) {
      TF_RETURN_IF_ERROR(MakeOutput(c, i, tensors[ids_.values_of(i)].shape(), &rows[i]));
      if (!inputs[i].joined_features) continue;
      // The columns of tables without keys pass through.
      const Ids& ids = inputs[i].ids;
      for (int64_t at = 0; at < ids.size; ++at) static_cast<int64_t*>(rows[i])[at] = ids[at];
    }
    for (size_t f = 0; f < table_ids_.size(); ++f) {
      // At the end of a bag, kNoId would take up no place. The lookup is told to skip -1.
      lists->push_back({static_cast<int>(table_ids_[f]), bags[f].ids,
                        static_cast<int64_t*>(rows[features[f].input]), bags[f].positions,
                        features[f].keep_last ? -1 : kNoId});
    }
    return absl::OkStatus();
  }

 private:
  IdArguments ids_;
  std::vector<int64_t> table_ids_, hashed_rows_, paddings_;
  size_t maps_;
  int inputs_;
};

absl::Status Find(const KeysCall& call, OpKernelContext* c) {
  const Tensor* as_of;
  TF_RETURN_IF_ERROR(c->input("as_of", &as_of));
  if (as_of->NumElements() && as_of->NumElements() != int64_t(call.maps())) {
    return Invalid("as_of must be empty, or hold a version for each map.");
  }
  std::optional<BagReader> reader;
  std::vector<KeyList> lists;
  TF_RETURN_IF_ERROR(call.Read(c, &reader, &lists));
  LockedMaps maps(c, LockedInputs::kRead);
  TF_RETURN_IF_ERROR(maps.Lock(call.maps()));
  std::vector<KeyedTable> tables = call.Tables();
  std::vector<int64_t> versions;
  for (size_t t = 0; t < call.maps(); ++t) {
    versions.push_back(tables[t].map.emplace(maps[t]).header().version);
    if (as_of->NumElements()) tables[t].as_of = Numbers(*as_of)[t];
  }
  FindKeys(tables, lists, ThreadsOf(c));
  return Output(c, call.inputs(), versions);
}

struct AdmitCall : KeysCall {
  absl::Status Init(OpKernelConstruction* c) {
    TF_RETURN_IF_ERROR(KeysCall::Init(c));
    std::vector<std::string> evictions;
    std::vector<int64_t> min_counts, table_blocks;
    size_t outputs = c->num_outputs() - inputs();
    if (outputs != 2 * maps()) return Invalid("M must be the number of maps.");
    TF_RETURN_IF_ERROR(ReadList(c, "evictions", maps(), &evictions));
    TF_RETURN_IF_ERROR(ReadList(c, "min_counts", maps(), &min_counts));
    TF_RETURN_IF_ERROR(ReadList(c, "table_blocks", maps(), &table_blocks));
    for (size_t t = 0; t < maps(); ++t) {
      const Eviction eviction = evictions[t] == "lru"   ? Eviction::kLeastRecent
                                : evictions[t] == "lfu" ? Eviction::kLeastFrequent
                                                        : Eviction::kNone;
      admissions.push_back({eviction, min_counts[t], table_blocks[t]});
    }
    return c->GetAttr("with_gradient", &with_gradient);
  }

  std::vector<Admission> admissions;
  bool with_gradient;
};

absl::Status Admit(const AdmitCall& call, OpKernelContext* c) {
  int trainer;
  std::optional<BagReader> reader;
  std::vector<KeyList> lists;
  TF_RETURN_IF_ERROR(ReadTrainer(c, &trainer));
  TF_RETURN_IF_ERROR(call.Read(c, &reader, &lists));
  LockedMaps maps(c, LockedInputs::kWrite);
  TF_RETURN_IF_ERROR(maps.Lock(call.maps()));
  std::vector<KeyedTable> tables = call.Tables();
  for (size_t t = 0; t < call.maps(); ++t) {
    if (call.admissions[t].min_count > 1 && !maps[t].block_count) {
      return Invalid("A key map with a min_count above 1 needs memory for counting.");
    }
    tables[t].map.emplace(maps[t], call.admissions[t]);
  }
  const auto reserved = AdmitKeys(tables, lists, trainer, call.with_gradient, ThreadsOf(c));
  for (size_t t = 0; t < call.maps(); ++t) {
    const int64_t count = reserved[t].rows.size();
    TF_RETURN_IF_ERROR(Output(c, call.inputs() + t, reserved[t].rows));
    TF_RETURN_IF_ERROR(
        Output(c, call.inputs() + call.maps() + t, {count, 2}, reserved[t].entries.data()));
  }
  return absl::OkStatus();
}

struct NoAttributes {
  absl::Status Init(OpKernelConstruction*) { return absl::OkStatus(); }
};

// Runs an op on the one map that its first inputs hold.
template <absl::Status (*kRun)(KeyMap&, int64_t rows, OpKernelContext*)>
absl::Status OnMap(const NoAttributes&, OpKernelContext* c) {
  LockedMaps maps(c, LockedInputs::kWrite);
  TF_RETURN_IF_ERROR(maps.Lock(1));
  KeyMap map(maps[0]);
  return kRun(map, maps[0].rows, c);
}

// An op on M maps, or on one if it has no such attribute.
struct MapsCall {
  absl::Status Init(OpKernelConstruction* c) {
    if (!c->HasAttr("M")) return absl::OkStatus();
    int variables;
    TF_RETURN_IF_ERROR(c->GetAttr("M", &count));
    TF_RETURN_IF_ERROR(c->GetAttr("V", &variables));
    if (variables == count * kMapVariables) return absl::OkStatus();
    return Invalid("maps must hold ", kMapVariables, " variables for each of M maps.");
  }

  // Entry `map` of a list of inputs, counted from the first list after the maps.
  const Tensor& Input(OpKernelContext* c, int list, int map) const {
    return c->input((kMapVariables + list) * count + map);
  }

  int count = 1;
};

struct PlaceCall : MapsCall {
  absl::Status Init(OpKernelConstruction* c) {
    TF_RETURN_IF_ERROR(MapsCall::Init(c));
    if (!c->HasAttr("trained_tables")) return absl::OkStatus();
    return ReadList(c, "trained_tables", count, &trained_tables);
  }

  std::vector<std::string> trained_tables = {""};
};

absl::Status Place(const PlaceCall& call, OpKernelContext* c) {
  LockedMaps maps(c, LockedInputs::kWrite);
  TF_RETURN_IF_ERROR(maps.Lock(call.count));
  for (int m = 0; m < call.count; ++m) {
    KeyMap map(maps[m]);
    const Tensor &rows = call.Input(c, 0, m), &entries = call.Input(c, 1, m);
    TF_RETURN_IF_ERROR(CheckRows(rows, maps[m].rows));
    TF_RETURN_IF_ERROR(CheckEntries(entries));
    if (entries.dim_size(0) != rows.NumElements()) return Invalid("Give one entry for each row.");
    map.Place(Numbers(rows), static_cast<const KeyEntry*>(entries.data()), rows.NumElements());
  }
  for (int m = 0; m < call.count; ++m) {
    const int64_t lookups = call.trained_tables[m].empty() ? 0 : KeyMap(maps[m]).CountLookup();
    if (!lookups) continue;
    return absl::FailedPreconditionError(
        Text("Table '", call.trained_tables[m], "' has keys=Keys(...), and has had ", lookups,
             " training lookups under a gradient tape without an update that ends their step, so "
             "it can evict no key. Train it with an optimizer from tf_embag.optimizers. If one "
             "step has that many lookups, call optimizer.build(model.trainable_variables) first."));
  }
  return absl::OkStatus();
}

absl::Status Unlink(KeyMap& map, int64_t, OpKernelContext* c) {
  const Tensor& keys = c->input(kMapVariables);
  return Output(c, 0, map.Unlink(Numbers(keys), keys.NumElements()));
}

absl::Status UnlinkIdle(KeyMap& map, int64_t, OpKernelContext* c) {
  int64_t steps;
  TF_RETURN_IF_ERROR(ReadNumber(c, "steps", &steps));
  return Output(c, 0, map.UnlinkIdle(steps));
}

absl::Status ReleaseRows(KeyMap& map, int64_t table_rows, OpKernelContext* c) {
  const Tensor& rows = c->input(kMapVariables);
  TF_RETURN_IF_ERROR(CheckRows(rows, table_rows));
  map.Release(Numbers(rows), rows.NumElements());
  return absl::OkStatus();
}

absl::Status BeginUpdate(const MapsCall& call, OpKernelContext* c) {
  int trainer;
  LockedMaps maps(c, LockedInputs::kRead);
  TF_RETURN_IF_ERROR(ReadTrainer(c, &trainer));
  TF_RETURN_IF_ERROR(maps.Lock(call.count));
  for (int m = 0; m < call.count; ++m) {
    const KeyMap map(maps[m]);
    TF_RETURN_IF_ERROR(Output(c, m, map.FreshRows()));
    TF_RETURN_IF_ERROR(Output(c, call.count + m, map.AbandonedRows(trainer)));
    TF_RETURN_IF_ERROR(Output(c, 2 * call.count + m, {}, &map.header().version));
  }
  return absl::OkStatus();
}

absl::Status EndStep(const MapsCall& call, OpKernelContext* c) {
  int trainer;
  LockedMaps maps(c, LockedInputs::kWrite);
  TF_RETURN_IF_ERROR(ReadTrainer(c, &trainer));
  TF_RETURN_IF_ERROR(maps.Lock(call.count));
  for (int m = 0; m < call.count; ++m) {
    const Tensor &abandoned = call.Input(c, 0, m), &version = call.Input(c, 1, m);
    if (version.NumElements() != 1) return Invalid("version must be one number.");
    TF_RETURN_IF_ERROR(CheckRows(abandoned, maps[m].rows));
    KeyMap(maps[m]).EndStep(trainer, Numbers(version)[0], Numbers(abandoned),
                            abandoned.NumElements());
  }
  return absl::OkStatus();
}

absl::Status Versions(const NoAttributes&, OpKernelContext* c) {
  LockedMaps maps(c, LockedInputs::kRead);
  std::vector<int64_t> versions(c->num_inputs() / kMapVariables);
  TF_RETURN_IF_ERROR(maps.Lock(versions.size()));
  for (size_t m = 0; m < versions.size(); ++m) versions[m] = KeyMap(maps[m]).header().version;
  return Output(c, 0, versions);
}

absl::Status Trainer(const NoAttributes&, OpKernelContext* c) {
  const int64_t task = c->device()->parsed_name().task;
  return Output(c, 0, {}, &task);
}

// A tensor of at least one axis.
ValueRows RowsOf(const Tensor& tensor) {
  const int64_t rows = tensor.dim_size(0);
  return {static_cast<char*>(tensor.data()), rows, rows ? tensor.NumElements() / rows : 0,
          tensorflow::DataTypeSize(tensor.dtype())};
}

absl::Status Draw(const NoAttributes&, OpKernelContext* c) {
  const int count = c->num_outputs();
  if (c->num_inputs() != 2 * count) return Invalid("Give a type for each table.");
  LockedInputs all_samples(c, LockedInputs::kRead);
  TF_RETURN_IF_ERROR(all_samples.Lock(count));
  for (int t = 0; t < count; ++t) {
    const Tensor &samples = all_samples[t], &entries = c->input(count + t);
    TF_RETURN_IF_ERROR(CheckEntries(entries));
    if (samples.dims() != 2 || !samples.NumElements() ||
        samples.dtype() != c->expected_output_dtype(t)) {
      return Invalid("samples must be [rows, width] of the type of the values; got ",
                     samples.DebugString(0), ".");
    }
    void* rows;
    TF_RETURN_IF_ERROR(MakeOutput(c, t, {entries.dim_size(0), samples.dim_size(1)}, &rows));
    DrawRows(RowsOf(samples), static_cast<const KeyEntry*>(entries.data()),
             RowsOf(*c->mutable_output(t)), ThreadsOf(c));
  }
  return absl::OkStatus();
}

absl::Status Write(const NoAttributes&, OpKernelContext* c) {
  OpInputList handles, values;
  TF_RETURN_IF_ERROR(c->input_list("variables", &handles));
  TF_RETURN_IF_ERROR(c->input_list("values", &values));
  const int count = handles.size();
  if (values.size() != count) return Invalid("Give values for each variable.");
  const bool share_rows = c->num_inputs() == 2 * count + 1;
  const auto rows_of = [&](int i) -> const Tensor& {
    return c->input(count + (share_rows ? 0 : i));
  };
  int64_t all_rows = 0;
  for (int i = 0; i < count; ++i) all_rows += rows_of(i).NumElements();
  if (!all_rows) return absl::OkStatus();
  LockedInputs variables(c, LockedInputs::kWrite);
  TF_RETURN_IF_ERROR(variables.Lock(count));
  for (int i = 0; i < count; ++i) {
    const Tensor &to = variables[i], &from = values[i];
    const int64_t rows = rows_of(i).NumElements();
    if (!rows) continue;
    const bool fits = to.dims() && from.dims() && to.dtype() == from.dtype() &&
                      RowsOf(to).width == RowsOf(from).width &&
                      (from.dim_size(0) == rows || from.dim_size(0) == 1);
    if (!fits) {
      return Invalid(from.DebugString(0), " is not ", rows, " rows, or one, of ", to.DebugString(0),
                     ".");
    }
    TF_RETURN_IF_ERROR(CheckRows(rows_of(i), to.dim_size(0)));
  }
  TF_RETURN_IF_ERROR(variables.Unshare(CopyOnHost{c}));
  for (int i = 0; i < count; ++i) {
    if (!rows_of(i).NumElements()) continue;
    WriteRows(RowsOf(variables[i]), Numbers(rows_of(i)), rows_of(i).NumElements(),
              RowsOf(values[i]), ThreadsOf(c));
  }
  return absl::OkStatus();
}

absl::Status Snapshot(const NoAttributes&, OpKernelContext* c) {
  if (c->num_inputs() != c->num_outputs()) return Invalid("Give a type for each variable.");
  LockedInputs variables(c, LockedInputs::kRead);
  TF_RETURN_IF_ERROR(variables.Lock(c->num_inputs()));
  for (int i = 0; i < c->num_inputs(); ++i) {
    Tensor values = variables[i];
    if (values.dtype() != c->expected_output_dtype(i)) {
      return Invalid("Variable ", i, " is ", tensorflow::DataTypeString(values.dtype()), ".");
    }
    // In this mode TensorFlow's own sparse ops write in place, whoever else holds the values.
    if (variables.variable(i)->copy_on_read_mode && values.NumElements()) {
      TF_RETURN_IF_ERROR(CopyOnHost{c}(variables[i], &values));
    }
    c->set_output(i, values);
  }
  return absl::OkStatus();
}

#define EMBAG_ON_CPU(name, Call, ...) \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tensorflow::DEVICE_CPU), Kernel<Call, __VA_ARGS__>)

EMBAG_ON_CPU("EmbagFindKeys", KeysCall, Find);
EMBAG_ON_CPU("EmbagKeyVersions", NoAttributes, Versions);
EMBAG_ON_CPU("EmbagAdmitKeys", AdmitCall, Admit);
EMBAG_ON_CPU("EmbagPlaceKeys", PlaceCall, Place);
EMBAG_ON_CPU("EmbagPlaceKeyLists", PlaceCall, Place);
EMBAG_ON_CPU("EmbagUnlinkKeys", NoAttributes, OnMap<Unlink>);
EMBAG_ON_CPU("EmbagUnlinkIdleKeys", NoAttributes, OnMap<UnlinkIdle>);
EMBAG_ON_CPU("EmbagReleaseRows", NoAttributes, OnMap<ReleaseRows>);
EMBAG_ON_CPU("EmbagBeginUpdate", MapsCall, BeginUpdate);
EMBAG_ON_CPU("EmbagBeginUpdates", MapsCall, BeginUpdate);
EMBAG_ON_CPU("EmbagEndStep", MapsCall, EndStep);
EMBAG_ON_CPU("EmbagEndSteps", MapsCall, EndStep);
EMBAG_ON_CPU("EmbagTrainer", NoAttributes, Trainer);
EMBAG_ON_CPU("EmbagDrawRows", NoAttributes, Draw);
EMBAG_ON_CPU("EmbagDrawRowLists", NoAttributes, Draw);
EMBAG_ON_CPU("EmbagWriteRows", NoAttributes, Write);
EMBAG_ON_CPU("EmbagWriteRowLists", NoAttributes, Write);
EMBAG_ON_CPU("EmbagSnapshot", NoAttributes, Snapshot);

}  // namespace
}  // namespace embag
