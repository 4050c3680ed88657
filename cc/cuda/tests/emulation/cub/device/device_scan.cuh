#pragma once

#include <cuda_runtime.h>

#include <numeric>

namespace cub::DeviceScan {

inline cudaError_t InclusiveSum(void* scratch, size_t& bytes, const int32_t* in, int32_t* out,
                                int size, cudaStream_t) {
  if (!scratch) return bytes = 1, cudaSuccess;
  std::partial_sum(in, in + size, out);
  return cudaSuccess;
}

}  // namespace cub::DeviceScan
