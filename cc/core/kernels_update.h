// An optimizer's step on a block of rows. Only for kernels.cc.
#pragma once

#include "cc/core/kernels.h"
#include "cc/core/kernels_rows.h"
#include "cc/core/prefetch.h"

namespace embag {
namespace {

template <Rule kRule>
constexpr int kSlotsOf = kRules[static_cast<int>(kRule)].slots;

template <typename A>
EMBAG_INLINE bool AllZero(const A* gradient, int64_t width) {
  for (int64_t c = 0; c < width; ++c) {  // nearly always ends at the first
    if (gradient[c] != 0) return false;
  }
  return true;
}

template <typename T, Rule kRule, typename A>
EMBAG_INLINE void PrefetchRow(const UpdateJob<A>& job, int64_t row) {
  Prefetch(reinterpret_cast<T*>(job.table) + row * job.width, job.width * sizeof(T));
  for (int s = 0; s < kSlotsOf<kRule>; ++s) {
    Prefetch(job.slots[s] + row * job.slot_width, job.slot_width * sizeof(A));
  }
}

// Whether the row is touched. Only then does its gradient take that of row_l2.
template <typename T, typename A>
EMBAG_INLINE bool Touch(const UpdateJob<A>& job, int64_t row, A* __restrict gradient) {
  if (AllZero(gradient, job.width) && !job.every_row) return false;
  if (job.settings.penalty == 0) return true;
  const T* __restrict const w = reinterpret_cast<T*>(job.table) + row * job.width;
  for (int64_t c = 0; c < job.width; ++c) {
    if constexpr (std::is_same_v<T, A>) {
      gradient[c] = Penalized(job.settings, w[c], gradient[c]);
    } else {
      gradient[c] = Penalized(job.settings, Widen(w[c]), gradient[c]);
    }
  }
  return true;
}

template <Rule kRule, typename A>
EMBAG_INLINE void Move(const UpdateJob<A>& job, int64_t row, A* __restrict w, const A* __restrict g,
                       A mean_square, A rate) {
  constexpr int kSlots = kSlotsOf<kRule>;
  const Settings<A> settings = job.settings;
  const int64_t width = job.width;
  if (settings.decay != 0) {
    for (int64_t c = 0; c < width; ++c) w[c] = Decayed(settings, w[c]);
  }
  if (kRule == Rule::kRowwiseAdagrad && job.slot_width == 1) {
    job.slots[0][row] += mean_square;
    for (int64_t c = 0; c < width; ++c) w[c] -= rate * g[c];
    return;
  }
  A* slots[kMaxSlots] = {};
  for (int s = 0; s < kSlots; ++s) slots[s] = job.slots[s] + row * width;
  // Unrolled first, as a known width would be, GCC leaves this loop scalar.
#pragma GCC ivdep
#pragma GCC unroll 1
  for (int64_t c = 0; c < width; ++c) {
    A state[kMaxSlots] = {};
    for (int s = 0; s < kSlots; ++s) state[s] = slots[s][c];
    w[c] = ApplyRule<kRule>(settings, w[c], g[c], state, mean_square);
    for (int s = 0; s < kSlots; ++s) slots[s][c] = state[s];
  }
}

// A kWidth other than 0 is the width of the table and of its slots, which unrolls the loops.
template <typename T, Rule kRule, int kWidth, typename A>
void UpdateRows(const UpdateJob<A>& given, const int64_t* rows, Block block,
                A* __restrict gradients, A* __restrict spare) {
  UpdateJob<A> job = given;  // a copy, which no store to a row can change
  if (kWidth) job.width = kWidth;
  if (kWidth && kRule != Rule::kRowwiseAdagrad) job.slot_width = kWidth;
  const int64_t width = job.width, first = block.first, count = block.count;
  const auto prefetch = [&](int64_t index) __attribute__((always_inline)) {
    if (index < block.task_end) PrefetchRow<T, kRule>(job, rows[index]);
  };
  for (int64_t k = 0; first == block.task_begin && k < job.rows_ahead; ++k) prefetch(first + k);
  if constexpr (!std::is_same_v<T, A>) {
    // Adding 0 turns -0 into 0, as summing the rounded slice would.
    for (int64_t c = 0; job.round_sums && c < count * width; ++c) {
      gradients[c] = Widen(Narrow<T>(gradients[c])) + 0.0f;
    }
  }
  A mean_squares[kBlockRows] = {}, rates[kBlockRows] = {};
  bool touched[kBlockRows];
  if constexpr (kRule == Rule::kRowwiseAdagrad) {  // the block's roots and divisions, as vectors
    A lanes[kBlockRows][kDotLanes<A>] = {}, rests[kBlockRows] = {}, accumulated[kBlockRows] = {};
    for (int64_t k = 0; k < count; ++k) {
      prefetch(first + k + job.rows_ahead);
      touched[k] = Touch<T>(job, rows[first + k], gradients + k * width);
      rests[k] = DotInLanes(gradients + k * width, gradients + k * width, width, lanes[k]);
      accumulated[k] = job.slots[0][rows[first + k] * job.slot_width];
    }
#pragma GCC unroll 1
    for (int k = 0; k < kBlockRows; ++k) {
      mean_squares[k] = (SumOfLanes(lanes[k]) + rests[k]) / width;
      rates[k] = RowwiseRate(job.settings, accumulated[k] + mean_squares[k]);
    }
  }
  for (int64_t k = 0; k < count; ++k) {
    if (kRule != Rule::kRowwiseAdagrad) prefetch(first + k + job.rows_ahead);
    A* const gradient = gradients + k * width;
    const int64_t row = rows[first + k];
    if (!(kRule == Rule::kRowwiseAdagrad ? touched[k] : Touch<T>(job, row, gradient))) continue;
    T* const stored = reinterpret_cast<T*>(job.table) + row * width;
    if constexpr (std::is_same_v<T, A>) {
      Move<kRule>(job, row, stored, gradient, mean_squares[k], rates[k]);
    } else {
      for (int64_t c = 0; c < width; ++c) spare[c] = Widen(stored[c]);
      Move<kRule>(job, row, spare, gradient, mean_squares[k], rates[k]);
      const uint32_t key = RowKey(job.seed, job.step, job.first_row + row);
      const int32_t columns = width;
      for (int32_t c = 0; c < columns; ++c) stored[c] = NarrowStochastically<T>(spare[c], key, c);
    }
  }
}

template <typename T, typename A, int kWidth = 0, int kRule = 0>
typename Kernels<A>::UpdateRows UpdateRowsOf(Rule rule) {
  if constexpr (kRule + 1 < sizeof kRules / sizeof kRules[0]) {
    if (static_cast<int>(rule) != kRule) return UpdateRowsOf<T, A, kWidth, kRule + 1>(rule);
  }
  return UpdateRows<T, static_cast<Rule>(kRule), kWidth, A>;
}

template <typename A>
typename Kernels<A>::UpdateRows UpdateRowsFor(Storage storage, Rule rule, int64_t width) {
  if constexpr (std::is_same_v<A, float>) {
    if (storage == Storage::kFloat16) return UpdateRowsOf<Float16, A>(rule);
    if (storage == Storage::kBfloat16) return UpdateRowsOf<Bfloat16, A>(rule);
    if (width == 8) return UpdateRowsOf<A, A, 8>(rule);
    if (width == 16) return UpdateRowsOf<A, A, 16>(rule);
    if (width == 32) return UpdateRowsOf<A, A, 32>(rule);
  }
  return UpdateRowsOf<A, A>(rule);
}

}  // namespace
}  // namespace embag
