#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace cub::DeviceRadixSort {

// Stable, and blind to the bits outside [begin_bit, end_bit), as CUB's is.
inline cudaError_t SortPairs(void* scratch, size_t& bytes, const uint64_t* keys_in,
                             uint64_t* keys_out, const int32_t* values_in, int32_t* values_out,
                             int size, int begin_bit, int end_bit, cudaStream_t) {
  if (!scratch) return bytes = 1, cudaSuccess;
  const auto key = [&](int i) {
    return keys_in[i] << (64 - end_bit) >> (64 - end_bit + begin_bit);
  };
  std::vector<int> order(size);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return key(a) < key(b); });
  for (int i = 0; i < size; ++i)
    keys_out[i] = keys_in[order[i]], values_out[i] = values_in[order[i]];
  return cudaSuccess;
}

}  // namespace cub::DeviceRadixSort
