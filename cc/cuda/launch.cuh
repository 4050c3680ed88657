// How work reaches threads.
//
// A launch serves many jobs, such as features or tables: block (x, y) works on job y. Within a job,
// teams of 1 to 32 neighbouring lanes take its items, such as bags or rows, in turn. No kernel uses
// shared memory or waits for another warp.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

#include <algorithm>
#include <string>

#include "cc/core/inline.h"
#include "cc/cuda/stream.h"

namespace embag::gpu {

constexpr int kWarp = 32;
constexpr int kBlock = 128;
constexpr int kQuad = 4;  // columns for each lane: 16 bytes of float32, the widest load

// The smallest team that covers a row, or a warp. A wider row takes it several rounds.
EMBAG_INLINE int LanesFor(int64_t width) {
  int lanes = 1;
  while (lanes < kWarp && lanes * kQuad < width) lanes *= 2;
  return lanes;
}

class Team {
 public:
  __device__ explicit Team(int lanes) : lanes_(lanes), lane_(threadIdx.x & (lanes - 1)) {}

  __device__ int lanes() const { return lanes_; }
  __device__ int lane() const { return lane_; }
  __device__ int64_t first_item() const { return (blockIdx.x * kBlock + threadIdx.x) / lanes_; }
  __device__ int item_step() const { return gridDim.x * kBlock / lanes_; }
  __device__ int first_column() const { return lane_ * kQuad; }
  __device__ int column_step() const { return lanes_ * kQuad; }

  // Every lane of the team must make these calls, and all get the same bits.
  template <typename T>
  __device__ T Sum(T value) const {
    for (int gap = lanes_ / 2; gap > 0; gap /= 2) value += __shfl_xor_sync(mask(), value, gap);
    return value;
  }

  __device__ float Max(float value) const {
    for (int gap = lanes_ / 2; gap > 0; gap /= 2) {
      value = fmaxf(value, __shfl_xor_sync(mask(), value, gap));
    }
    return value;
  }

  __device__ bool Any(bool value) const { return __any_sync(mask(), value); }
  __device__ float FromFirstLane(float value) const {
    return __shfl_sync(mask(), value, 0, lanes_);
  }

 private:
  __device__ unsigned mask() const {
    return (0xffffffffu >> (kWarp - lanes_)) << (threadIdx.x % kWarp - lane_);
  }

  int lanes_, lane_;
};

inline void Check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw DeviceError(std::string("CUDA failed: ") + cudaGetErrorString(status) + ".");
}

inline cudaStream_t HandleOf(const Stream& stream) {
  return static_cast<cudaStream_t>(stream.handle());
}

// Jobs, and their copy on the device.
template <typename Job>
class Jobs {
 public:
  Jobs(std::vector<Job> jobs, const Stream& stream)
      : jobs_(std::move(jobs)), on_device_(stream.Upload(jobs_)), stream_(stream) {}

  // Runs kernel(jobs, arguments...). `threads(job)` is the most threads that a job could use.
  template <typename Threads, typename... Parameters, typename... Arguments>
  void Launch(void (*kernel)(const Job*, Parameters...), const Threads& threads,
              const Arguments&... arguments) const {
    // Several times what fits at once, so that uneven items even out. Teams loop over the rest.
    const int64_t most_blocks = 64 * stream_.multiprocessors();
    constexpr size_t kMostJobs = 65535;  // CUDA's limit on gridDim.y
    int64_t most_threads = 0;
    for (const Job& job : jobs_) most_threads = std::max<int64_t>(most_threads, threads(job));
    for (size_t first = 0; most_threads > 0 && first < jobs_.size(); first += kMostJobs) {
      cudaLaunchConfig_t config = {};
      config.gridDim = dim3(std::min((most_threads + kBlock - 1) / kBlock, most_blocks),
                            std::min(jobs_.size() - first, kMostJobs));
      config.blockDim = dim3(kBlock);
      config.stream = HandleOf(stream_);
      Check(cudaLaunchKernelEx(&config, kernel, on_device_ + first, arguments...));
    }
  }

 private:
  std::vector<Job> jobs_;
  const Job* on_device_;
  const Stream& stream_;
};

}  // namespace embag::gpu
