// Spares the backward pass a division that would change nothing.
#pragma once

#include "cc/core/types.h"

namespace embag {

// Whether the gradient of a feature's bags must be divided before it goes to their rows. Without
// weights, a divisor of 0 belongs to a bag that has no rows.
template <typename A>
bool NeedsDividing(const Feature<A>& feature, const Upstream<A>& upstream) {
  if (!Divides(feature.combiner)) return false;
  const A harmless = feature.weights ? 1 : 0;
  int needed = 0;
  for (int64_t bag = 0; bag < feature.bags; ++bag) {
    needed |= (upstream.divisors[bag] != 1) & (upstream.divisors[bag] != harmless);
  }
  return needed;
}

}  // namespace embag
