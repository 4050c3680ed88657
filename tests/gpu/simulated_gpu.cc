// Devices named "GPU" for the tensorflow-cpu wheel. They compute on the host, but have the kernel
// registrations of the CUDA wheel, so placement, colocation and copies are TensorFlow's own.
// simulated_gpu.py builds this library and sets the environment variables that it reads.

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <mutex>

#include "tensorflow/compiler/jit/xla_kernel_creator.h"
#include "tensorflow/core/common_runtime/copy_tensor.h"
#include "tensorflow/core/common_runtime/local_device.h"
#include "tensorflow/core/common_runtime/process_function_library_runtime.h"
#include "tensorflow/core/framework/device_factory.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/framework/tensor_util.h"
#include "tensorflow/core/public/session_options.h"
#include "xla/stream_executor/platform_manager.h"
#include "xla/stream_executor/stream.h"
#include "xla/stream_executor/stream_executor.h"

namespace tensorflow {
void RegisterDefaultCustomKernelCreator(CustomKernelCreator* creator);

namespace {

// The sizes of the copies between devices, while a test records them.
struct {
  std::mutex lock;
  bool recording = false;
  std::vector<int64_t> bytes;
} crossings;

std::atomic<int64_t> largest_tensor = INT64_MAX;

void NoteCrossing(const Tensor& tensor) {
  std::lock_guard guard(crossings.lock);
  if (crossings.recording) crossings.bytes.push_back(tensor.TotalBytes());
}

void Copy(const Tensor* from, Tensor* to, const StatusCallback& done) {
  if (!to->IsInitialized()) return done(absl::ResourceExhaustedError("No memory for a copy"));
  if (from->NumElements()) tensor::DeepCopy(*from, to);
  done(absl::OkStatus());
}

void Cross(const Tensor* from, Tensor* to, const StatusCallback& done) {
  NoteCrossing(*from);
  Copy(from, to, done);
}

void CopyBetweenGpus(DeviceContext*, DeviceContext*, Device*, Device*, AllocatorAttributes,
                     AllocatorAttributes, const Tensor* from, Tensor* to, int,
                     StatusCallback done) {
  Cross(from, to, done);
}

struct Context : DeviceContext {
  void CopyCPUTensorToDevice(const Tensor* from, Device*, Tensor* to, StatusCallback done,
                             bool) const override {
    Cross(from, to, done);
  }
  void CopyDeviceTensorToCPU(const Tensor* from, absl::string_view, Device*, Tensor* to,
                             StatusCallback done) override {
    Cross(from, to, done);
  }
  void CopyTensorInSameDevice(const Tensor* from, Device*, Tensor* to,
                              StatusCallback done) const override {
    Copy(from, to, done);
  }
  absl::Status ThenExecute(Device*, stream_executor::Stream*, std::function<void()> run) override {
    run();
    return absl::OkStatus();
  }
};

struct LimitedAllocator : Allocator {
  std::string Name() override { return "simulated_gpu"; }
  void* AllocateRaw(size_t alignment, size_t bytes) override {
    return int64_t(bytes) > largest_tensor ? nullptr
                                           : cpu_allocator()->AllocateRaw(alignment, bytes);
  }
  void DeallocateRaw(void* memory) override { cpu_allocator()->DeallocateRaw(memory); }
};

// A GPU scatters integers and booleans on the host, and copies the whole variable there and back:
// see DoScatter in TensorFlow's core/kernels/resource_variable_ops.cc.
void NoteScatterOnHost(const OpKernel& kernel, OpKernelContext* context) {
  if (!absl::StartsWith(kernel.type_string(), "ResourceScatter")) return;
  core::RefCountPtr<Var> variable;
  if (!LookupResource(context, HandleFromInput(context, 0), &variable).ok()) return;
  tf_shared_lock guard(*variable->mu());
  const Tensor& values = *variable->tensor();
  if (DataTypeIsInteger(values.dtype()) || values.dtype() == DT_BOOL) {
    NoteCrossing(values);
    NoteCrossing(values);
  }
}

// A GPU adds the rows of a segment with atomics, in no fixed order: see UnsortedSegmentFunctor in
// core/kernels/segment_reduction_ops_gpu.cu.h. Here, a GPU with an odd number adds them backwards.
void SumBackwards(OpKernelContext* context) {
  const Tensor &data = context->input(0), &segments = context->input(1);
  if (!context->status().ok() || data.dtype() != DT_FLOAT || !data.NumElements()) return;
  auto sums = context->mutable_output(0)->flat<float>();
  const int64_t count = segments.NumElements(), width = data.NumElements() / count;
  sums.setZero();
  for (int64_t i = count - 1; i >= 0; --i) {
    const int64_t segment =
        segments.dtype() == DT_INT32 ? segments.flat<int32_t>()(i) : segments.flat<int64_t>()(i);
    for (int64_t column = 0; segment >= 0 && column < width; ++column) {
      sums(segment * width + column) += data.flat<float>()(i * width + column);
    }
  }
}

class Gpu : public LocalDevice {
 public:
  Gpu(const SessionOptions& options, const std::string& name)
      : LocalDevice(options, BuildDeviceAttributes(name, DEVICE_GPU, Bytes(8LL << 30), {})) {
    // XLA learns a GPU's platform from its stream.
    auto* host = stream_executor::PlatformManager::PlatformWithName("Host").value();
    info_.stream = host->ExecutorForDevice(0).value()->CreateStream().value().release();
    info_.default_context = new Context;
    set_tensorflow_accelerator_device_info(&info_);
  }
  void Compute(OpKernel* kernel, OpKernelContext* context) override {
    NoteScatterOnHost(*kernel, context);
    kernel->Compute(context);
    if (kernel->type_string() == "UnsortedSegmentSum" && parsed_name().id % 2) {
      SumBackwards(context);
    }
  }
  absl::Status Sync() override { return absl::OkStatus(); }
  Allocator* GetAllocator(AllocatorAttributes attributes) override {
    static Allocator* limited = new LimitedAllocator;
    return attributes.on_host() ? cpu_allocator() : limited;
  }
  absl::Status TryGetDeviceContext(DeviceContext** context) override {
    *context = info_.default_context;
    (*context)->Ref();
    return absl::OkStatus();
  }
  absl::Status MakeTensorFromProto(const TensorProto& proto, AllocatorAttributes,
                                   Tensor* tensor) override {
    return tensor->FromProto(proto) ? absl::OkStatus() : absl::InvalidArgumentError("A bad tensor");
  }
  void CopyTensorInSameDevice(const Tensor* from, Tensor* to, const DeviceContext*,
                              StatusCallback done) override {
    Copy(from, to, done);
  }

 private:
  AcceleratorDeviceInfo info_;
};

struct GpuFactory : DeviceFactory {
  const int count = std::atoi(std::getenv("SIMULATED_GPUS"));

  absl::Status ListPhysicalDevices(std::vector<std::string>* names) override {
    for (int i = 0; i < count; ++i) names->push_back("/physical_device:GPU:" + std::to_string(i));
    return absl::OkStatus();
  }
  absl::Status CreateDevices(const SessionOptions& options, const std::string& prefix,
                             std::vector<std::unique_ptr<Device>>* devices) override {
    const auto& limits = options.config.device_count();
    const int visible = limits.contains("GPU") ? std::min(count, limits.at("GPU")) : count;
    for (int i = 0; i < visible; ++i) {
      devices->push_back(
          std::make_unique<Gpu>(options, prefix + "/device:GPU:" + std::to_string(i)));
    }
    return absl::OkStatus();
  }
};

// The CPU's kernel, with the host-memory arguments of the GPU's registration.
OpKernel* MakeKernel(OpKernelConstruction* call) {
  std::shared_ptr<const NodeProperties> node;
  OpKernel* kernel = nullptr;
  absl::Status status = NodeProperties::CreateFromNodeDef(call->def(), OpRegistry::Global(), &node);
  if (status.ok()) {
    status = CreateOpKernel(DEVICE_CPU, call->device(), cpu_allocator(), call->function_library(),
                            call->resource_manager(), node, call->graph_def_version(), &kernel);
  }
  if (!status.ok()) {
    call->SetStatus(status);
    return nullptr;
  }
  const auto inputs = call->input_memory_types(), outputs = call->output_memory_types();
  const_cast<MemoryTypeVector&>(kernel->input_memory_types()).assign(inputs.begin(), inputs.end());
  const_cast<MemoryTypeVector&>(kernel->output_memory_types())
      .assign(outputs.begin(), outputs.end());
  return kernel;
}

// Has the CPU's XLA compile a GPU's functions. They still refuse a variable on another device.
struct XlaOnHost : CustomKernelCreator {
  XlaKernelCreator xla;

  bool CanCreateKernel(const FunctionLibraryRuntime& runtime,
                       const std::shared_ptr<const NodeProperties>& node) const override {
    return xla.CanCreateKernel(runtime, node);
  }
  absl::Status CreateKernel(FunctionLibraryRuntime* runtime,
                            const std::shared_ptr<const NodeProperties>& node,
                            std::unique_ptr<OpKernel>* kernel) const override {
    if (runtime->device()->device_type() != DEVICE_GPU) {
      return xla.CreateKernel(runtime, node, kernel);
    }
    const DeviceMgr* devices = runtime->device_mgr();
    ProcessFunctionLibraryRuntime all(devices, runtime->env(), runtime->config_proto(),
                                      runtime->graph_def_version(),
                                      runtime->GetFunctionLibraryDefinition(), {});
    return xla.CreateKernel(all.GetFLR(devices->HostCPU()->name()), node, kernel);
  }
};

const bool registered = [] {
  KernelList kernels;
  std::ifstream file(std::getenv("SIMULATED_GPU_KERNELS"), std::ios::binary);
  CHECK(file && kernels.ParseFromIstream(&file));
  for (const KernelDef& kernel : kernels.kernel()) {
    kernel_factory::OpKernelRegistrar(new KernelDef(kernel), "Simulated", MakeKernel);
  }
  // As a pluggable device, since TensorFlow's own copy between GPUs needs a CUDA stream.
  DeviceFactory::Register(DEVICE_GPU, std::make_unique<GpuFactory>(), 220, true);
  CHECK_OK(CopyTensor::Register(DEVICE_GPU, DEVICE_GPU, CopyBetweenGpus, true));
  RegisterDefaultCustomKernelCreator(new XlaOnHost);
  return true;
}();

}  // namespace

extern "C" {

// TensorFlow loads a plugin only if it has such an entry point.
void TF_InitKernel() {}

void limit_tensors(int64_t bytes) { largest_tensor = bytes; }

void start_recording() {
  std::lock_guard guard(crossings.lock);
  crossings.bytes.clear();
  crossings.recording = true;
}

int64_t stop_recording(const int64_t** bytes) {
  std::lock_guard guard(crossings.lock);
  crossings.recording = false;
  *bytes = crossings.bytes.data();
  return crossings.bytes.size();
}

}  // extern "C"
}  // namespace tensorflow
