// Puts the GPU's OpKernels in the place of the CPU's float32 ones. Linked with the emulation, they
// let the package's whole test suite run the CUDA kernels' source.
#include "cc/ops/gpu/gpu_kernels.h"

namespace embag::gpu {

void* StreamHandleOf(OpKernelContext*) { return nullptr; }

EMBAG_REGISTER_GPU_KERNELS(Device(tensorflow::DEVICE_CPU).Priority(1));

}  // namespace embag::gpu
