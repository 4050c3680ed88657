// Turns bags of rows into rows of bags, which is what the backward pass sums over. One stable sort
// serves all the tables of a call.
#pragma once

#include "cc/cuda/faults.cuh"

namespace embag::gpu {

// One id, as the gradient of its row needs it.
struct alignas(16) Use {
  int32_t feature, bag, position;
  float weight;
};

// One table's touched rows. Row rows[r] has the uses uses[order[i]] for each i in splits()[r], in
// the order of the ids.
struct Groups {
  __device__ Splits splits() const { return {starts, *count}; }

  int64_t ids, most_rows;  // bounds that the host knows
  int64_t* count;          // 0 if the batch has bad data, so that later kernels do nothing
  int64_t* rows;           // [count], ascending
  int64_t* starts;         // [count + 1]
  const int32_t* order;
  const Use* uses;
};

struct Grouped {
  std::vector<Groups> tables;
  const Faults* faults;
};

// Checks the batch's sizes at once, and leaves its data's faults in `grouped`.
Error GroupByRow(const Batch<float>& batch, const Stream& stream, Grouped* grouped);

}  // namespace embag::gpu
