// Bad data. Kernels only notice it; the host then fetches the ids and lets the core word the error.
#pragma once

#include "cc/cuda/feature.cuh"

namespace embag::gpu {

// No kernel reads a field that it also writes, so all its lanes take the same way.
struct Faults {
  static constexpr unsigned long long kNowhere = ~0ull;

  int bad_splits = 0;
  int bad_id = 0;
  unsigned long long zero_divisor = kNowhere;  // the first, as its feature << 32 | its bag
};

template <typename Job>
__global__ void __launch_bounds__(kBlock) FindBadSplits(const Job* jobs, Faults* faults) {
  const FeatureView& feature = jobs[blockIdx.y].feature;
  const Splits splits = feature.splits;
  const Team team(1);
  for (int64_t i = team.first_item(); i <= splits.bags; i += team.item_step()) {
    const bool follows = i == 0 ? splits.at[0] == 0 : splits.at[i] >= splits.at[i - 1];
    if (!follows || (i == splits.bags && splits.at[i] != feature.ids.size)) faults->bad_splits = 1;
  }
}

// A call's first step. Later kernels must not use any splits if `bad_splits` is set.
template <typename Job>
Faults* CheckSplits(const Jobs<Job>& jobs, const Stream& stream) {
  Faults* const faults = stream.Upload(std::vector<Faults>(1));
  const auto threads = [](const Job& job) { return job.feature.splits.bags + 1; };
  jobs.Launch(FindBadSplits<Job>, threads, faults);
  return faults;
}

// Waits for the stream, and gives the error that the CPU would.
Error Explain(const Faults* faults, const Batch<float>& batch, const Stream& stream);

}  // namespace embag::gpu
