// Each op's arguments as a call of the core, for the CPU's and the GPU's OpKernels alike.
#pragma once

#include <algorithm>
#include <new>

#include "cc/core/pool.h"
#include "cc/core/update.h"
#include "cc/ops/arguments.h"
#include "cc/ops/variables.h"
#include "tensorflow/core/platform/denormal.h"

namespace embag {

// EmbagLookup and EmbagWeightsGrad.
struct ReadingCall {
  absl::Status Init(OpKernelConstruction* c) {
    TF_RETURN_IF_ERROR(features.Init(c));
    return tables.Init(c, features.tables());
  }

  template <typename A>
  absl::Status Read(OpKernelContext* c, LockedInputs* inputs, Batch<A>* batch) const {
    TF_RETURN_IF_ERROR(inputs->Lock(features.tables()));
    batch->tables.resize(features.tables());
    for (size_t t = 0; t < features.tables(); ++t) {
      TF_RETURN_IF_ERROR(tables.Read(t, features.table_name(t), (*inputs)[t], &batch->tables[t]));
    }
    return features.Read(c, batch);
  }

  FeatureArguments features;
  TableArguments tables;
};

struct LookupCall : ReadingCall {
  absl::Status Init(OpKernelConstruction* c) {
    TF_RETURN_IF_ERROR(c->GetAttr("strict_divisors", &options.strict_divisors));
    TF_RETURN_IF_ERROR(c->GetAttr("zeros", &options.zeros));
    return ReadingCall::Init(c);
  }

  // `allocate(index, shape, &data)` makes one output.
  template <typename A, typename Allocate>
  static absl::Status MakeOutputs(const Batch<A>& batch, const Allocate& allocate,
                                  std::vector<Pooled<A>>* outputs) {
    const size_t count = batch.features.size();
    for (size_t f = 0; f < count; ++f) {
      const Table& table = batch.tables[batch.features[f].table];
      const int64_t bags = batch.features[f].bags;
      const tensorflow::TensorShape matrix{bags, table.width}, empty{0};
      void *values, *divisors, *winners;
      TF_RETURN_IF_ERROR(allocate(f, matrix, &values));
      TF_RETURN_IF_ERROR(allocate(count + f, tensorflow::TensorShape{bags}, &divisors));
      TF_RETURN_IF_ERROR(allocate(
          2 * count + f, batch.features[f].combiner == Combiner::kMax ? matrix : empty, &winners));
      outputs->push_back(
          {static_cast<A*>(values), static_cast<A*>(divisors), static_cast<int32_t*>(winners)});
    }
    return absl::OkStatus();
  }

  PoolOptions options;
};

struct WeightsGradCall : ReadingCall {
  absl::Status Init(OpKernelConstruction* c) {
    std::vector<bool> weighted;
    TF_RETURN_IF_ERROR(c->GetAttr("weighted", &weighted));
    if (weighted != std::vector{true}) return Invalid("The op takes one feature, with weights.");
    return ReadingCall::Init(c);
  }
};

// The `dtype` attribute of a table's gradient.
inline absl::Status ReadGradientStorage(OpKernelConstruction* c, Storage* storage) {
  DataType output, arithmetic;
  TF_RETURN_IF_ERROR(c->GetAttr("dtype", &output));
  TF_RETURN_IF_ERROR(c->GetAttr("T", &arithmetic));
  if ((output == tensorflow::DT_DOUBLE) != (arithmetic == tensorflow::DT_DOUBLE)) {
    return Invalid("dtype must be float64 for float64 upstreams, and only then.");
  }
  *storage = Storage::kFloat32;
  for (const Storage one : {Storage::kFloat64, Storage::kFloat16, Storage::kBfloat16}) {
    if (TypeOf(one) == output) *storage = one;
  }
  return absl::OkStatus();
}

// `table_rows` must be in host memory.
struct TableGradCall {
  absl::Status Init(OpKernelConstruction* c) {
    TF_RETURN_IF_ERROR(features.Init(c));
    if (features.tables() != 1) return Invalid("The op takes one table.");
    return ReadGradientStorage(c, &storage);
  }

  template <typename A>
  absl::Status Read(OpKernelContext* c, Batch<A>* batch,
                    std::vector<Upstream<A>>* upstreams) const {
    tensorflow::OpInputList values;
    TF_RETURN_IF_ERROR(c->input_list("upstreams", &values));
    const Tensor& rows = c->input(c->num_inputs() - 1);
    if (rows.dims() != 0 || values[0].dims() != 2) {
      return Invalid("table_rows must be a scalar, and the upstreams must be [bags, width]; got ",
                     rows.shape().DebugString(), " and ", values[0].shape().DebugString(), ".");
    }
    Table& table = batch->tables.emplace_back();
    table.rows = *static_cast<const int64_t*>(rows.data());
    table.width = values[0].dim_size(1);
    TF_RETURN_IF_ERROR(features.Read(c, batch));
    return features.ReadUpstreams(c, *batch, upstreams);
  }

  FeatureArguments features;
  Storage storage = Storage::kFloat32;  // of the output
};

template <typename A>
struct UpdateArguments {
  Batch<A> batch;
  std::vector<Upstream<A>> upstreams;
  std::vector<TableState<A>> states;
  Step<A> step;
};

// EMBAG_STEP of definitions.cc, and the variables that it moves. `settings` and `step` must be in
// host memory.
class StepArguments {
 public:
  absl::Status Init(OpKernelConstruction* c, std::vector<std::string> table_names) {
    std::string rule;
    int64_t tables, slots;
    names_ = std::move(table_names);
    TF_RETURN_IF_ERROR(ReadStorage(c, &storage_));
    TF_RETURN_IF_ERROR(c->GetAttr("rule", &rule));
    TF_RETURN_IF_ERROR(c->GetAttr("seed", &seed_));
    TF_RETURN_IF_ERROR(c->GetAttr("M", &tables));
    TF_RETURN_IF_ERROR(c->GetAttr("S", &slots));
    TF_RETURN_IF_ERROR(ReadList(c, "first_rows", tables, &first_rows_));
    TF_RETURN_IF_ERROR(ReadList(c, "round_sums", tables, &round_sums_));
    rule_ = std::find_if(std::begin(kRules), std::end(kRules),
                         [&](const RuleInfo& one) { return rule == one.name; });
    if (rule_ == std::end(kRules)) return Invalid("'", rule, "' is not a known rule.");
    kind_ = static_cast<Rule>(rule_ - kRules);  // here, since each source file has its own kRules
    if (static_cast<size_t>(tables) != names_.size() || slots != tables * rule_->slots) {
      return Invalid("Each table needs a name and ", rule_->slots, " slots; got ", tables,
                     " tables, ", names_.size(), " names and ", slots, " slots.");
    }
    return absl::OkStatus();
  }

  // Gives `out` its states and step, and tables with their data and sizes. `copy` is as for
  // LockedInputs::Unshare.
  template <typename A, typename Copy>
  absl::Status Read(OpKernelContext* c, LockedInputs* inputs, const Copy& copy,
                    UpdateArguments<A>* out) const {
    const size_t tables = names_.size();
    TF_RETURN_IF_ERROR(inputs->Lock(tables * (1 + rule_->slots)));
    for (size_t i = 0; i < inputs->size(); ++i) {
      const Tensor& values = (*inputs)[i];
      const DataType type = i < tables ? TypeOf(storage_) : tensorflow::DataTypeToEnum<A>::value;
      if (values.dtype() != type || values.dims() == 0) {
        return Invalid("The variable in input ", i, " must be ", tensorflow::DataTypeString(type),
                       " and have rows; got ", tensorflow::DataTypeString(values.dtype()), " ",
                       values.shape().DebugString(), ".");
      }
    }
    TF_RETURN_IF_ERROR(inputs->Unshare(copy));
    for (size_t t = 0; t < tables; ++t) TF_RETURN_IF_ERROR(ReadTable(*inputs, t, out));
    return ReadStep(c->input(c->num_inputs() - 2), c->input(c->num_inputs() - 1), &out->step);
  }

 private:
  template <typename A>
  absl::Status ReadTable(const LockedInputs& inputs, size_t t, UpdateArguments<A>* out) const {
    Table& table = out->batch.tables.emplace_back();
    table.data = inputs[t].data();
    table.storage = storage_;
    table.rows = inputs[t].dim_size(0);
    table.width = table.rows ? inputs[t].NumElements() / table.rows : 0;
    TableState<A>& state = out->states.emplace_back();
    state.round_sums = round_sums_[t];
    state.first_row = static_cast<uint32_t>(first_rows_[t]);  // only these bits key the rounding
    for (int s = 0; s < rule_->slots; ++s) {
      const Tensor& slot = inputs[names_.size() + t * rule_->slots + s];
      const bool by_row = kind_ == Rule::kRowwiseAdagrad && slot.dims() == 1;
      if (by_row ? slot.dim_size(0) != table.rows : slot.shape() != inputs[t].shape()) {
        return Invalid("Slot ", s, " of table '", names_[t], "' has the shape ",
                       slot.shape().DebugString(), ", but the table has ",
                       inputs[t].shape().DebugString(), ".");
      }
      state.slots[s] = static_cast<A*>(slot.data());
      state.slot_width = by_row ? 1 : table.width;
    }
    return absl::OkStatus();
  }

  template <typename A>
  absl::Status ReadStep(const Tensor& settings, const Tensor& number, Step<A>* step) const {
    const bool penalizes = settings.NumElements() == 3 + rule_->settings;
    if (settings.NumElements() != 2 + rule_->settings + penalizes || number.NumElements() != 1) {
      return Invalid("Rule '", rule_->name, "' takes ", 2 + rule_->settings, " settings and one ",
                     "step; got ", settings.NumElements(), " and ", number.NumElements(), ".");
    }
    const A* const values = static_cast<const A*>(settings.data());
    *step = {kind_,
             {values[0], values[1]},
             *static_cast<const int64_t*>(number.data()),
             static_cast<uint32_t>(seed_)};
    std::copy_n(values + 2, rule_->settings, step->settings.own);
    if (penalizes) step->settings.penalty = values[2 + rule_->settings];
    return absl::OkStatus();
  }

  std::vector<std::string> names_;
  Storage storage_;
  const RuleInfo* rule_;
  Rule kind_;
  int64_t seed_;
  std::vector<int64_t> first_rows_;
  std::vector<bool> round_sums_;
};

struct UpdateCall {
  absl::Status Init(OpKernelConstruction* c) {
    std::vector<std::string> names;
    TF_RETURN_IF_ERROR(features.Init(c));
    TF_RETURN_IF_ERROR(c->GetAttr("table_names", &names));
    return step.Init(c, std::move(names));
  }

  template <typename A, typename Copy>
  absl::Status Read(OpKernelContext* c, LockedInputs* inputs, const Copy& copy,
                    UpdateArguments<A>* out) const {
    TF_RETURN_IF_ERROR(step.Read(c, inputs, copy, out));
    TF_RETURN_IF_ERROR(features.Read(c, &out->batch));
    return features.ReadUpstreams(c, out->batch, &out->upstreams);
  }

  FeatureArguments features;
  StepArguments step;
};

// An OpKernel from a `Call`, which reads the attributes, and a function that runs it.
template <typename Call, absl::Status (*kRun)(const Call&, OpKernelContext*)>
class Kernel : public tensorflow::OpKernel {
 public:
  explicit Kernel(OpKernelConstruction* c) : OpKernel(c) { c->SetStatus(call_.Init(c)); }

  void Compute(OpKernelContext* c) override {
    const tensorflow::port::ScopedFlushDenormal flush;  // as on the pool's threads, for equal bits
    try {
      c->SetStatus(kRun(call_, c));
    } catch (const std::bad_alloc&) {
      c->SetStatus(absl::ResourceExhaustedError("Out of memory. Use smaller batches."));
    }
  }

 private:
  Call call_;
};

}  // namespace embag
