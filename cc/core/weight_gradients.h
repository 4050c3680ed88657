// The gradient of a feature's weights.
#pragma once

#include "cc/core/threads.h"
#include "cc/core/types.h"

namespace embag {

// For a batch of one feature with weights. Writes one value for each id.
template <typename A>
Error WeightGradients(const Batch<A>& batch, const Upstream<A>& upstream, A* gradients,
                      const Threads& threads);

}  // namespace embag
