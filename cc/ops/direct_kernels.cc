// The direct ops' OpKernels: read the ids, lock, and hand over to the core.
#include "cc/core/clip_rows.h"
#include "cc/core/select_tables.h"
#include "cc/ops/cpu.h"
#include "cc/ops/direct_arguments.h"
#include "cc/ops/watched_rows.h"

namespace embag {
namespace {

// The `selected` attribute of an op that serves M of the tables.
absl::Status ReadSelectedTables(OpKernelConstruction* c, const DirectArguments& direct,
                                std::vector<int>* selected) {
  int64_t count;
  TF_RETURN_IF_ERROR(c->GetAttr("M", &count));
  TF_RETURN_IF_ERROR(ReadSubset(c, "selected", direct.tables().size(), selected));
  if (static_cast<size_t>(count) == selected->size()) return absl::OkStatus();
  return Invalid("selected must have ", count, " entries; got ", selected->size(), ".");
}

// Locks the op's first inputs, and makes them the data of `tables`.
absl::Status LockTables(const TableArguments& arguments, LockedInputs* inputs,
                        std::vector<Table>* tables) {
  TF_RETURN_IF_ERROR(inputs->Lock(tables->size()));
  for (size_t t = 0; t < tables->size(); ++t) {
    Table& table = (*tables)[t];
    const int64_t rows = table.rows, width = table.width;
    TF_RETURN_IF_ERROR(arguments.Read(t, table.name, (*inputs)[t], &table));
    if (table.rows != rows || table.width != width) {
      return Invalid("Table '", table.name, "' had ", rows, " rows of width ", width,
                     " when the lookup began, but now has the shape ",
                     (*inputs)[t].shape().DebugString(), ". Do not resize a table during a step.");
    }
  }
  return absl::OkStatus();
}

struct DirectLookupCall {
  absl::Status Init(OpKernelConstruction* c) {
    TF_RETURN_IF_ERROR(direct.Init(c));
    TF_RETURN_IF_ERROR(c->GetAttr("zeros", &options.zeros));
    TF_RETURN_IF_ERROR(c->GetAttr("strict_divisors", &options.strict_divisors));
    TF_RETURN_IF_ERROR(ReadSubset(c, "masked", direct.ids().features().size(), &masked));
    int masks;
    TF_RETURN_IF_ERROR(c->GetAttr("K", &masks));
    if (static_cast<size_t>(masks) != masked.size()) return Invalid("masked must have K entries.");
    return tables.Init(c, direct.tables().size());
  }

  DirectArguments direct;
  TableArguments tables;
  PoolOptions options;
  std::vector<int> masked;  // features
};

template <typename A>
absl::Status OutputMask(OpKernelContext* c, int output, const DirectBatch<A>& read, int f) {
  const Feature<A>& feature = read.batch.features[f];
  if (feature.bags != feature.ids.size) return Invalid("Only unpooled features have masks.");
  tensorflow::TensorShape shape;
  void* mask;
  TF_RETURN_IF_ERROR(tensorflow::TensorShape::BuildTensorShape(read.BatchShape(f), &shape));
  TF_RETURN_IF_ERROR(MakeOutput(c, output, shape, &mask));
  read.WriteMask(f, static_cast<bool*>(mask));
  return absl::OkStatus();
}

template <typename A>
absl::Status Lookup(const DirectLookupCall& call, OpKernelContext* c) {
  const Threads threads = ThreadsOf(c);
  std::optional<DirectBatch<A>> read;
  TF_RETURN_IF_ERROR(call.direct.Read(c, threads, &read));
  std::vector<A*> outputs;
  for (const std::vector<int64_t>& sizes : read->OutputShapes()) {
    tensorflow::TensorShape shape;  // a sparse tensor's shape may be one that no dense tensor has
    void* output;
    TF_RETURN_IF_ERROR(tensorflow::TensorShape::BuildTensorShape(sizes, &shape));
    TF_RETURN_IF_ERROR(MakeOutput(c, outputs.size(), shape, &output));
    outputs.push_back(static_cast<A*>(output));
  }
  void *divisors, *winners;
  TF_RETURN_IF_ERROR(MakeOutput(c, outputs.size(), {read->divisor_count()}, &divisors));
  TF_RETURN_IF_ERROR(MakeOutput(c, outputs.size() + 1, {read->winner_count()}, &winners));
  for (size_t k = 0; k < call.masked.size(); ++k) {
    TF_RETURN_IF_ERROR(OutputMask(c, outputs.size() + 2 + k, *read, call.masked[k]));
  }
  const auto views = read->template Views<Pooled<A>>(outputs, static_cast<A*>(divisors),
                                                     static_cast<int32_t*>(winners));
  LockedInputs tables(c, LockedInputs::kRead);
  TF_RETURN_IF_ERROR(LockTables(call.tables, &tables, &read->batch.tables));
  UseHugePages(tables);
  return ToStatus(Pool(read->batch, views, call.options, threads));
}

template <typename A>
absl::Status Check(const DirectArguments& direct, OpKernelContext* c) {
  std::optional<DirectBatch<A>> read;
  TF_RETURN_IF_ERROR(direct.Read(c, ThreadsOf(c), &read));
  return ToStatus(FindBadId(read->batch));
}

struct ClipRowsCall {
  absl::Status Init(OpKernelConstruction* c) {
    Storage storage;
    TF_RETURN_IF_ERROR(direct.Init(c));
    TF_RETURN_IF_ERROR(ReadSelectedTables(c, direct, &selected));
    TF_RETURN_IF_ERROR(ReadStorage(c, &storage));
    if (TypeOf(storage) == tensorflow::DT_UINT8) {
      return Invalid("The rows of a quantized table cannot be rewritten.");
    }
    return tables.Init(c, direct.tables().size(), selected);
  }

  DirectArguments direct;
  TableArguments tables;
  std::vector<int> selected;
};

template <typename A>
absl::Status ClipTables(const ClipRowsCall& call, OpKernelContext* c) {
  const Threads threads = ThreadsOf(c);
  std::optional<DirectBatch<A>> read;
  TF_RETURN_IF_ERROR(call.direct.Read(c, threads, &read));
  TF_RETURN_IF_ERROR(ToStatus(FindBadId(read->batch)));
  Batch<A> batch = SelectTables(read->batch, call.selected);
  LockedInputs variables(c, LockedInputs::kWrite);
  TF_RETURN_IF_ERROR(LockTables(call.tables, &variables, &batch.tables));
  TF_RETURN_IF_ERROR(variables.Unshare(CopyOnHost{c}));
  for (size_t t = 0; t < batch.tables.size(); ++t) batch.tables[t].data = variables[t].data();
  UseHugePages(variables);
  return ToStatus(ClipRows(batch, threads, WatchedRows(variables, batch.tables.size())));
}

struct DirectTableGradCall {
  absl::Status Init(OpKernelConstruction* c) {
    TF_RETURN_IF_ERROR(direct.Init(c));
    TF_RETURN_IF_ERROR(ReadSelectedTables(c, direct, &selected));
    return ReadGradientStorage(c, &storage);
  }

  DirectArguments direct;
  std::vector<int> selected;
  Storage storage;  // of the outputs
};

template <typename A>
absl::Status TableGrad(const DirectTableGradCall& call, OpKernelContext* c) {
  const Threads threads = ThreadsOf(c);
  std::optional<DirectBatch<A>> read;
  std::vector<Upstream<A>> upstreams;
  TF_RETURN_IF_ERROR(call.direct.Read(c, threads, &read));
  TF_RETURN_IF_ERROR(call.direct.ReadUpstreams(c, *read, &upstreams));
  const Batch<A> batch = SelectTables(read->batch, call.selected, &upstreams);
  return OutputTableGradients(c, batch, upstreams, call.storage);
}

struct DirectWeightsGradCall {
  absl::Status Init(OpKernelConstruction* c) {
    TF_RETURN_IF_ERROR(direct.Init(c));
    TF_RETURN_IF_ERROR(ReadSubset(c, "selected", direct.ids().features().size(), &selected));
    for (const int f : selected) {
      if (WeightsOf(f) >= 0 || direct.position_weights_of(f) >= 0) continue;
      return Invalid("selected must name features that have weights.");
    }
    return tables.Init(c, direct.tables().size());
  }

  int WeightsOf(int f) const { return direct.ids().weights_of(direct.ids().features()[f].input); }

  DirectArguments direct;
  TableArguments tables;
  std::vector<int> selected;  // features
};

// An output for each tensor of the input list `name`, numbered from `first`.
template <typename A>
absl::Status OutputZerosLike(OpKernelContext* c, const char* name, int first,
                             std::vector<A*>* outputs) {
  tensorflow::OpInputList inputs;
  TF_RETURN_IF_ERROR(c->input_list(name, &inputs));
  for (int i = 0; i < inputs.size(); ++i) {
    void* output;
    TF_RETURN_IF_ERROR(MakeOutput(c, first + i, inputs[i].shape(), &output));
    std::fill_n(outputs->emplace_back(static_cast<A*>(output)), inputs[i].NumElements(), A(0));
  }
  return absl::OkStatus();
}

template <typename A>
absl::Status WeightsGrad(const DirectWeightsGradCall& call, OpKernelContext* c) {
  const Threads threads = ThreadsOf(c);
  std::optional<DirectBatch<A>> read;
  std::vector<Upstream<A>> upstreams;
  TF_RETURN_IF_ERROR(call.direct.Read(c, threads, &read));
  TF_RETURN_IF_ERROR(call.direct.ReadUpstreams(c, *read, &upstreams));
  std::vector<A*> of_weights, of_positions;
  TF_RETURN_IF_ERROR(OutputZerosLike(c, "weights", 0, &of_weights));
  TF_RETURN_IF_ERROR(OutputZerosLike(c, "position_weights", of_weights.size(), &of_positions));
  LockedInputs tables(c, LockedInputs::kRead);
  TF_RETURN_IF_ERROR(LockTables(call.tables, &tables, &read->batch.tables));
  for (const int f : call.selected) {
    const int weights = call.WeightsOf(f), positions = call.direct.position_weights_of(f);
    TF_RETURN_IF_ERROR(ToStatus(
        read->AddWeightGradients(f, upstreams[f], weights < 0 ? nullptr : of_weights[weights],
                                 positions < 0 ? nullptr : of_positions[positions], threads)));
  }
  return absl::OkStatus();
}

struct DirectUpdateCall {
  absl::Status Init(OpKernelConstruction* c) {
    TF_RETURN_IF_ERROR(direct.Init(c));
    TF_RETURN_IF_ERROR(ReadSelectedTables(c, direct, &selected));
    TF_RETURN_IF_ERROR(c->GetAttr("every_row", &every_row));
    std::vector<std::string> names;
    for (const int t : selected) names.push_back(direct.tables().name(t));
    return step.Init(c, std::move(names));
  }

  DirectArguments direct;
  StepArguments step;
  std::vector<int> selected;
  bool every_row;
};

template <typename A>
absl::Status UpdateTables(const DirectUpdateCall& call, OpKernelContext* c) {
  const Threads threads = ThreadsOf(c);
  std::optional<DirectBatch<A>> read;
  UpdateArguments<A> a;
  TF_RETURN_IF_ERROR(call.direct.Read(c, threads, &read));
  TF_RETURN_IF_ERROR(call.direct.ReadUpstreams(c, *read, &a.upstreams));
  Batch<A> batch = SelectTables(read->batch, call.selected, &a.upstreams);
  LockedInputs variables(c, LockedInputs::kWrite);
  TF_RETURN_IF_ERROR(call.step.Read(c, &variables, CopyOnHost{c}, &a));
  a.step.every_row = call.every_row;
  for (size_t t = 0; t < batch.tables.size(); ++t) {
    Table& table = batch.tables[t];
    const Table& variable = a.batch.tables[t];
    if (variable.rows != table.rows || variable.width != table.width) {
      return Invalid("The gradient of table '", table.name, "' is for ", table.rows, " rows of ",
                     "width ", table.width, ", but its variable has the shape ",
                     variables[t].shape().DebugString(), ".");
    }
    table.data = variable.data, table.storage = variable.storage;
  }
  UseHugePages(variables);
  const ChangedRows changed = WatchedRows(variables, batch.tables.size());
  return ToStatus(Update(batch, a.upstreams, a.states, a.step, threads, changed));
}

#define EMBAG_REGISTER_ALL(A)                                                      \
  EMBAG_REGISTER("EmbagDirectLookup", DirectLookupCall, Lookup, A);                \
  EMBAG_REGISTER("EmbagDirectCheck", DirectArguments, Check, A);                   \
  EMBAG_REGISTER("EmbagDirectClipRows", ClipRowsCall, ClipTables, A);              \
  EMBAG_REGISTER("EmbagDirectTableGrad", DirectTableGradCall, TableGrad, A);       \
  EMBAG_REGISTER("EmbagDirectWeightsGrad", DirectWeightsGradCall, WeightsGrad, A); \
  EMBAG_REGISTER("EmbagDirectUpdate", DirectUpdateCall, UpdateTables, A)

EMBAG_REGISTER_ALL(float);
EMBAG_REGISTER_ALL(double);

}  // namespace
}  // namespace embag
