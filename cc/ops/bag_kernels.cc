// The OpKernels of EmbagOutput and, on the CPU, of the ops on flat bags. New graphs hold the latter
// only for a GPU, but the SavedModels of earlier releases hold them for a CPU too.
#include "cc/core/weight_gradients.h"
#include "cc/ops/cpu.h"
#include "cc/ops/watched_rows.h"

namespace embag {
namespace {

using tensorflow::TensorShape;

template <typename A>
absl::Status Lookup(const LookupCall& call, OpKernelContext* c) {
  LockedInputs tables(c, LockedInputs::kRead);
  Batch<A> batch;
  std::vector<Pooled<A>> outputs;
  TF_RETURN_IF_ERROR(call.Read(c, &tables, &batch));
  const auto allocate = [c](int index, const TensorShape& shape, void** data) {
    return MakeOutput(c, index, shape, data);
  };
  TF_RETURN_IF_ERROR(LookupCall::MakeOutputs(batch, allocate, &outputs));
  UseHugePages(tables);
  return ToStatus(Pool(batch, outputs, call.options, ThreadsOf(c)));
}

template <typename A>
absl::Status TableGrad(const TableGradCall& call, OpKernelContext* c) {
  Batch<A> batch;
  std::vector<Upstream<A>> upstreams;
  TF_RETURN_IF_ERROR(call.Read(c, &batch, &upstreams));
  return OutputTableGradients(c, batch, upstreams, call.storage);
}

template <typename A>
absl::Status WeightsGrad(const WeightsGradCall& call, OpKernelContext* c) {
  LockedInputs tables(c, LockedInputs::kRead);
  Batch<A> batch;
  std::vector<Upstream<A>> upstreams;
  void* gradients;
  TF_RETURN_IF_ERROR(call.Read(c, &tables, &batch));
  TF_RETURN_IF_ERROR(call.features.ReadUpstreams(c, batch, &upstreams));
  TF_RETURN_IF_ERROR(MakeOutput(c, 0, {batch.features[0].ids.size}, &gradients));
  return ToStatus(WeightGradients(batch, upstreams[0], static_cast<A*>(gradients), ThreadsOf(c)));
}

template <typename A>
absl::Status UpdateTables(const UpdateCall& call, OpKernelContext* c) {
  LockedInputs variables(c, LockedInputs::kWrite);
  UpdateArguments<A> a;
  TF_RETURN_IF_ERROR(call.Read(c, &variables, CopyOnHost{c}, &a));
  UseHugePages(variables);
  const ChangedRows changed = WatchedRows(variables, a.batch.tables.size());
  return ToStatus(Update(a.batch, a.upstreams, a.states, a.step, ThreadsOf(c), changed));
}

// Passes its input on. Its registered gradient tells a lookup's that this output was used.
class OutputKernel : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* c) override { c->set_output(0, c->input(0)); }
  bool IsExpensive() override { return false; }
};

REGISTER_KERNEL_BUILDER(Name("EmbagOutput").Device(tensorflow::DEVICE_CPU), OutputKernel);
REGISTER_KERNEL_BUILDER(Name("EmbagOutput").Device(tensorflow::DEVICE_DEFAULT), OutputKernel);

#define EMBAG_REGISTER_ALL(A)                                          \
  EMBAG_REGISTER("EmbagLookup", LookupCall, Lookup, A);                \
  EMBAG_REGISTER("EmbagTableGrad", TableGradCall, TableGrad, A);       \
  EMBAG_REGISTER("EmbagWeightsGrad", WeightsGradCall, WeightsGrad, A); \
  EMBAG_REGISTER("EmbagUpdate", UpdateCall, UpdateTables, A)

EMBAG_REGISTER_ALL(float);
EMBAG_REGISTER_ALL(double);

}  // namespace
}  // namespace embag
