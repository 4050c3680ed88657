// Plain loops over rows. Only for kernels.cc.
#pragma once

#include "cc/core/kernels.h"
#include "cc/core/kernels_lanes.h"

namespace embag {
namespace {

bool AllKept(const int64_t* ids, int64_t count, int64_t rows, int64_t padding) {
  // An id is in the table if neither it nor its distance from the last row is negative.
  uint64_t signs = 0, paddings = 0;
  for (int64_t i = 0; i < count; ++i) signs |= ids[i] | (uint64_t(rows - 1) - ids[i]);
  for (int64_t i = 0; padding >= 0 && i < count; ++i) paddings |= ids[i] == padding;
  return !(signs >> 63) && !paddings;
}

// The lanes are the same on every instruction set, and so is the order of the additions.
template <typename A>
constexpr int kDotLanes = 32 / sizeof(A);

// Writes the lanes' sums of products, and returns the sum of the columns that fill no vector.
template <typename A>
EMBAG_INLINE A DotInLanes(const A* a, const A* b, int64_t width, A* lanes) {
  constexpr int kLanes = kDotLanes<A>;
  using V = Vector<A, kLanes>;
  V sums = {};
  int64_t c = 0;
  for (; c + kLanes <= width; c += kLanes) sums += LoadBytes<V>(a + c) * LoadBytes<V>(b + c);
  memcpy(lanes, &sums, sizeof sums);
  A rest = 0;
  for (; c < width; ++c) rest += a[c] * b[c];
  return rest;
}

template <typename A>
EMBAG_INLINE A SumOfLanes(const A* lanes) {
  A sum = (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
  if constexpr (kDotLanes<A> == 8) sum += (lanes[4] + lanes[5]) + (lanes[6] + lanes[7]);
  return sum;
}

template <typename A>
A Dot(const A* a, const A* b, int64_t width) {
  A lanes[kDotLanes<A>];
  const A rest = DotInLanes(a, b, width, lanes);
  return SumOfLanes(lanes) + rest;
}

template <typename A>
void Add(A* __restrict sum, const A* __restrict row, A weight, int64_t width) {
  for (int64_t c = 0; c < width; ++c) sum[c] += row[c] * weight;
}

template <typename A>
void Divide(const DivideJob<A>& job) {
  constexpr int kLanes = (kVectorBytes < 32 ? kVectorBytes : 32) / sizeof(A);
  constexpr int64_t kRowsAhead = 16;  // a concatenated tensor has a row far from the next one
  using V = Vector<A, kLanes>;
  const auto [outs, rows, divisors, width, count, out_stride, stride] = job;
  for (int64_t k = 0; k < count; ++k) {
    const A* const row = rows + k * stride;
    A* const out = outs + k * out_stride;
    if (k + kRowsAhead < count) __builtin_prefetch(row + kRowsAhead * stride);
    const V divisor = V{} + divisors[k];
    int64_t c = 0;
    for (; c + kLanes <= width; c += kLanes) {
      // Selects without a branch, since empty bags cannot be predicted.
      const V quotient = LoadBytes<V>(row + c) / divisor, result = divisor == 0 ? V{} : quotient;
      memcpy(out + c, &result, sizeof result);
    }
    for (; c < width; ++c) out[c] = DivideOrZero(row[c], divisors[k]);
  }
}

template <typename A>
void KeepLargest(A* __restrict best, int32_t* __restrict winners, const A* __restrict row, A weight,
                 int32_t position, int64_t width) {
  for (int64_t c = 0; c < width; ++c) {
    const A value = row[c] * weight, old = best[c];
    const int32_t winner = winners[c];
    const bool wins = (winner < 0) | Beats(value, old);
    best[c] = wins ? value : old;
    winners[c] = wins ? position : winner;
  }
}

template <typename A>
void AddIfWon(A* __restrict sum, const A* __restrict row, A weight, const int32_t* winners,
              int32_t position, int64_t width) {
  for (int64_t c = 0; c < width; ++c) {
    const A term = row[c] * weight;
    sum[c] += winners[c] == position ? term : A(0);
  }
}

template <typename Half>
void StoreAs(Half* __restrict out, const float* __restrict row, int64_t width) {
  for (int64_t c = 0; c < width; ++c) out[c] = Narrow<Half>(row[c]);
}

template <typename A>
void Store(Storage storage, void* out, const A* row, int64_t width) {
  if constexpr (std::is_same_v<A, float>) {
    if (storage == Storage::kFloat16) return StoreAs(static_cast<Float16*>(out), row, width);
    if (storage == Storage::kBfloat16) return StoreAs(static_cast<Bfloat16*>(out), row, width);
  }
  memcpy(out, row, width * sizeof(A));
}

}  // namespace
}  // namespace embag
