// The CPU's OpKernels: check, lock, and hand over to the core.
#include <cstring>

#include "cc/core/huge_pages.h"
#include "cc/core/memory.h"
#include "cc/core/row_gradients.h"
#include "cc/core/weight_gradients.h"
#include "cc/ops/calls.h"
#include "tensorflow/core/platform/threadpool.h"

namespace embag {
namespace {

using tensorflow::TensorShape;

Threads ThreadsOf(OpKernelContext* c) {
  const auto* const pool = c->device()->tensorflow_cpu_worker_threads();
  return Threads(pool->num_threads,
                 [pool](std::function<void()> work) { pool->workers->Schedule(std::move(work)); });
}

// Outputs reuse memory too: malloc would return large ones to the system after every step.
class ReusingAllocator : public tensorflow::Allocator {
 public:
  std::string Name() override { return "tf_embag"; }
  void* AllocateRaw(size_t, size_t bytes) override { return Allocate(bytes); }
  void DeallocateRaw(void* memory) override { Release(memory); }
};

absl::Status MakeOutput(OpKernelContext* c, int index, const TensorShape& shape, void** data) {
  static auto* const allocator = new ReusingAllocator;
  Tensor output(allocator, c->expected_output_dtype(index), shape);
  if (!output.IsInitialized()) {
    return absl::ResourceExhaustedError(Text("No memory for an output of the shape ",
                                             shape.DebugString(), ". Use smaller batches."));
  }
  *data = output.data();
  c->set_output(index, std::move(output));
  return absl::OkStatus();
}

void UseHugePages(const LockedInputs& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs.variable(i)) continue;
    KeepOnHugePages(inputs.variable(i), inputs[i].data(), inputs[i].TotalBytes());
  }
}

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
  const Threads threads = ThreadsOf(c);
  RowGradients<A> gradients(batch, threads);
  TF_RETURN_IF_ERROR(ToStatus(gradients.Prepare(upstreams)));
  const Groups<A>& groups = gradients.groups(0);
  void *rows, *sums;
  TF_RETURN_IF_ERROR(MakeOutput(c, 0, {groups.count}, &rows));
  TF_RETURN_IF_ERROR(MakeOutput(c, 1, {groups.count, batch.tables[0].width}, &sums));
  std::copy_n(groups.rows.get(), groups.count, static_cast<int64_t*>(rows));
  gradients.Store({sums}, call.storage);
  return absl::OkStatus();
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
  const auto copy = [c](const Tensor& from, Tensor* to) {
    TF_RETURN_IF_ERROR(c->allocate_temp(from.dtype(), from.shape(), to));
    AskForHugePages(to->data(), to->TotalBytes());
    std::memcpy(to->data(), from.data(), from.TotalBytes());
    return absl::OkStatus();
  };
  LockedInputs variables(c, LockedInputs::kWrite);
  UpdateCall::Arguments<A> a;
  TF_RETURN_IF_ERROR(call.Read(c, &variables, copy, &a));
  UseHugePages(variables);
  return ToStatus(Update(a.batch, a.upstreams, a.states, a.step, ThreadsOf(c)));
}

#define EMBAG_REGISTER(name, Call, run, A)                                                  \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tensorflow::DEVICE_CPU).TypeConstraint<A>("T"), \
                          Kernel<Call, run<A>>)
#define EMBAG_REGISTER_ALL(A)                                          \
  EMBAG_REGISTER("EmbagLookup", LookupCall, Lookup, A);                \
  EMBAG_REGISTER("EmbagTableGrad", TableGradCall, TableGrad, A);       \
  EMBAG_REGISTER("EmbagWeightsGrad", WeightsGradCall, WeightsGrad, A); \
  EMBAG_REGISTER("EmbagUpdate", UpdateCall, UpdateTables, A)

EMBAG_REGISTER_ALL(float);
EMBAG_REGISTER_ALL(double);

}  // namespace
}  // namespace embag
