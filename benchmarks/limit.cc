// The memory traffic that a lookup and an update cannot avoid. Built by race.py with -DWIDTH=n.
#include <cstdint>

namespace {

using Lanes = float __attribute__((vector_size(32), aligned(4)));
constexpr int kLine = 16;   // floats in a cache line
constexpr int kAhead = 32;  // rows in flight; 24 to 96 measure alike

// Into the second-level cache, as the kernels do.
inline void Prefetch(const float* row) {
  for (int c = 0; c < WIDTH; c += kLine) __builtin_prefetch(row + c, 0, 1);
  if (WIDTH % kLine) __builtin_prefetch(row + WIDTH - 1, 0, 1);
}

inline void Bump(float* row) {
  for (int c = 0; c + 8 <= WIDTH; c += kLine) *reinterpret_cast<Lanes*>(row + c) += 1.0f;
}

}  // namespace

// Loads from each cache line of each id's row.
extern "C" float read_rows(const float* table, const int64_t* ids, int64_t count) {
  float total = 0;
#pragma omp parallel reduction(+ : total)
  {
    Lanes sums[WIDTH / kLine + 1] = {};
#pragma omp for schedule(dynamic, 4096)
    for (int64_t i = 0; i < count; ++i) {
      if (i + kAhead < count) Prefetch(table + ids[i + kAhead] * WIDTH);
      const float* row = table + ids[i] * WIDTH;
      for (int c = 0; c + 8 <= WIDTH; c += kLine)
        sums[c / kLine] += *reinterpret_cast<const Lanes*>(row + c);
    }
    for (const Lanes& sum : sums) total += sum[0];
  }
  return total;
}

// Stores to each cache line of each row, in the table and in the optimizer's state if there is one.
extern "C" void write_rows(float* table, float* state, const int64_t* rows, int64_t count) {
#pragma omp parallel for schedule(dynamic, 4096)
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) {
      Prefetch(table + rows[i + kAhead] * WIDTH);
      if (state) Prefetch(state + rows[i + kAhead] * WIDTH);
    }
    Bump(table + rows[i] * WIDTH);
    if (state) Bump(state + rows[i] * WIDTH);
  }
}
