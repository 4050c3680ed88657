// The forward pass.
#pragma once

#include "cc/core/threads.h"
#include "cc/core/types.h"

namespace embag {

struct PoolOptions {
  bool strict_divisors = false;  // a zero divisor in a bag with ids is an error
  bool zeros = false;            // the values are zeros; the rest is what the backward pass needs
};

// Fills `outputs`, which has an entry for each feature. After an error they hold anything.
template <typename A>
Error Pool(const Batch<A>& batch, const std::vector<Pooled<A>>& outputs, PoolOptions options,
           const Threads& threads);

}  // namespace embag
