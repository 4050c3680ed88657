// The core's four calls for an NVIDIA GPU. They take the core's views, whose data pointers are now
// the device's, and do their arithmetic in float32: no table is float64.
//
// Each call waits once for its stream, to learn whether the data was good. No kernel adds floats
// atomically, so a call gives the same bits every time. All of them may throw DeviceError.
#pragma once

#include "cc/core/pool.h"
#include "cc/core/update.h"
#include "cc/cuda/stream.h"

namespace embag::gpu {

// Fills `outputs`, which has an entry for each feature. After an error they hold anything.
Error Pool(const Batch<float>& batch, const std::vector<Pooled<float>>& outputs,
           PoolOptions options, const Stream& stream);

struct Slices {
  int64_t* rows;  // [count], ascending
  void* sums;     // [count, width]
};

// The gradient of a batch's one table, with sums of `storage`. Once the touched rows are counted,
// `allocate` gives the memory for them.
Error TableGradient(const Batch<float>& batch, const std::vector<Upstream<float>>& upstreams,
                    Storage storage, const std::function<Slices(int64_t count)>& allocate,
                    const Stream& stream);

// For a batch of one feature with weights. Writes one value for each id.
Error WeightGradients(const Batch<float>& batch, const Upstream<float>& upstream, float* gradients,
                      const Stream& stream);

// Moves the rows whose gradient is not all zero. After an error, nothing has been written.
Error Update(const Batch<float>& batch, const std::vector<Upstream<float>>& upstreams,
             const std::vector<TableState<float>>& states, const Step<float>& step,
             const Stream& stream);

}  // namespace embag::gpu
