// Which ids count, and what each combiner does with them. Shared by the CPU and the GPU.
#pragma once

#include <math.h>

#include <cstdint>

#include "cc/core/inline.h"

namespace embag {

constexpr int64_t kNoId = -(int64_t{1} << 31);

enum class IdKind { kKept, kLeftOut, kBad };

EMBAG_INLINE IdKind KindOf(int64_t id, int64_t rows, int64_t padding, bool skip_out_of_range) {
  if (static_cast<uint64_t>(id) < static_cast<uint64_t>(rows)) {
    return id == padding ? IdKind::kLeftOut : IdKind::kKept;
  }
  return skip_out_of_range || id == kNoId ? IdKind::kLeftOut : IdKind::kBad;
}

enum class Combiner { kSum, kMean, kSqrtn, kMax };

EMBAG_INLINE bool Divides(Combiner combiner) {
  return combiner == Combiner::kMean || combiner == Combiner::kSqrtn;
}

// A bag's divisor is Divisor(the sum of DivisorTerm over its weights).
template <typename W>
EMBAG_INLINE W DivisorTerm(Combiner combiner, W weight) {
  return combiner == Combiner::kSqrtn ? weight * weight : weight;
}

template <typename W>
EMBAG_INLINE W Divisor(Combiner combiner, W terms) {
  return combiner == Combiner::kSqrtn ? sqrt(terms) : combiner == Combiner::kMean ? terms : W(1);
}

template <typename A>
EMBAG_INLINE A DivideOrZero(A value, A divisor) {
  return divisor == 0 ? A(0) : value / divisor;
}

// The gradient of one weight. `dot` is the upstream times the id's row, and `bag_dot` is the sum of
// weight * dot over the bag.
template <typename A>
EMBAG_INLINE A WeightGradient(Combiner combiner, A weight, A dot, A bag_dot, A divisor) {
  if (!Divides(combiner)) return dot;
  if (divisor == 0) return 0;
  const A slope = combiner == Combiner::kSqrtn ? weight / divisor : A(1);
  return (dot - slope * (bag_dot / divisor)) / divisor;
}

// For "max": whether a later value replaces the best so far. The first NaN wins, and ties stay.
template <typename A>
EMBAG_INLINE bool Beats(A value, A best) {
  return !(value <= best) & (best == best);
}

}  // namespace embag
