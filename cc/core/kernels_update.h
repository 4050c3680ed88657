// An optimizer's step on one row. Only for kernels.cc.
#pragma once

#include "cc/core/kernels.h"
#include "cc/core/kernels_rows.h"

namespace embag {
namespace {

template <typename A>
EMBAG_INLINE bool AllZero(const A* gradient, int64_t width) {
  for (int64_t c = 0; c < width; ++c) {  // nearly always ends at the first
    if (gradient[c] != 0) return false;
  }
  return true;
}

template <Rule kRule, typename A>
EMBAG_INLINE void Move(const UpdateJob<A>& job, int64_t row, A* __restrict w,
                       const A* __restrict g) {
  constexpr int kSlots = kRules[static_cast<int>(kRule)].slots;
  const Settings<A> settings = job.settings;
  const int64_t width = job.width;
  if (settings.decay != 0) {
    for (int64_t c = 0; c < width; ++c) w[c] = Decayed(settings, w[c]);
  }
  A mean_square = 0;
  if constexpr (kRule == Rule::kRowwiseAdagrad) {
    mean_square = Dot(g, g, width) / width;
    if (job.slot_width == 1) {
      const A rate = RowwiseRate(settings, job.slots[0][row] += mean_square);
      for (int64_t c = 0; c < width; ++c) w[c] -= rate * g[c];
      return;
    }
  }
  A* slots[kMaxSlots] = {};
  for (int s = 0; s < kSlots; ++s) slots[s] = job.slots[s] + row * width;
#pragma GCC ivdep
  for (int64_t c = 0; c < width; ++c) {
    A state[kMaxSlots] = {};
    for (int s = 0; s < kSlots; ++s) state[s] = slots[s][c];
    w[c] = ApplyRule<kRule>(settings, w[c], g[c], state, mean_square);
    for (int s = 0; s < kSlots; ++s) slots[s][c] = state[s];
  }
}

template <typename T, Rule kRule, typename A>
void UpdateRow(const UpdateJob<A>& job, int64_t row, A* __restrict gradient, A* __restrict spare) {
  const int64_t width = job.width;
  T* const stored = reinterpret_cast<T*>(job.table) + row * width;
  if constexpr (std::is_same_v<T, A>) {
    if (!AllZero(gradient, width)) Move<kRule>(job, row, stored, gradient);
  } else {
    if (job.round_sums) {  // adding 0 turns -0 into 0, as summing the rounded slice would
      for (int64_t c = 0; c < width; ++c) gradient[c] = Widen(Narrow<T>(gradient[c])) + 0.0f;
    }
    if (AllZero(gradient, width)) return;
    for (int64_t c = 0; c < width; ++c) spare[c] = Widen(stored[c]);
    Move<kRule>(job, row, spare, gradient);
    const uint32_t key = RowKey(job.seed, job.step, job.first_row + row);
    const int32_t columns = width;
    for (int32_t c = 0; c < columns; ++c) stored[c] = NarrowStochastically<T>(spare[c], key, c);
  }
}

template <typename T, typename A, int kRule = 0>
typename Kernels<A>::UpdateRow UpdateRowOf(Rule rule) {
  if constexpr (kRule + 1 < sizeof kRules / sizeof kRules[0]) {
    if (static_cast<int>(rule) != kRule) return UpdateRowOf<T, A, kRule + 1>(rule);
  }
  return UpdateRow<T, static_cast<Rule>(kRule), A>;
}

template <typename A>
typename Kernels<A>::UpdateRow UpdateRowFor(Storage storage, Rule rule) {
  if constexpr (std::is_same_v<A, float>) {
    if (storage == Storage::kFloat16) return UpdateRowOf<Float16, A>(rule);
    if (storage == Storage::kBfloat16) return UpdateRowOf<Bfloat16, A>(rule);
  }
  return UpdateRowOf<A, A>(rule);
}

}  // namespace
}  // namespace embag
