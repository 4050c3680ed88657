#include "cc/cuda/launch.cuh"
#include "cc/cuda/stream.h"

namespace embag::gpu {

Stream::Stream(void* handle, Allocate allocate) : handle_(handle), allocate_(std::move(allocate)) {
  int device;
  Check(cudaGetDevice(&device));
  Check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device));
}

void Stream::Copy(void* to, const void* from, size_t bytes) const {
  if (bytes > 0) Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, HandleOf(*this)));
}

void Stream::Wait() const { Check(cudaStreamSynchronize(HandleOf(*this))); }

}  // namespace embag::gpu
