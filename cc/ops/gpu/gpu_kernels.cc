#include "cc/ops/gpu/gpu_kernels.h"

#include "xla/stream_executor/stream.h"

namespace embag::gpu {

void* StreamHandleOf(OpKernelContext* c) {
  const tensorflow::DeviceContext* const device = c->op_device_context();
  if (!device || !device->stream()) throw DeviceError("TensorFlow gave the op no CUDA stream.");
  return device->stream()->platform_specific_handle().stream;
}

EMBAG_REGISTER_GPU_KERNELS(Device(tensorflow::DEVICE_GPU));

}  // namespace embag::gpu
