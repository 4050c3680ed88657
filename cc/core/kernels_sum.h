// The loop that a lookup spends its time in: sums in registers, rows prefetched. Only for
// kernels.cc.
#pragma once

#include "cc/core/kernels.h"
#include "cc/core/kernels_lanes.h"
#include "cc/core/prefetch.h"

namespace embag {
namespace {

// AVX2 has 16 registers, which cover 128 floats. The baseline set is kept small to compile fast.
constexpr int kMostVectors = kVectorBytes == 16 ? 8 : 16;

// Ids come from memory too. Two tasks on are those that this core will probably check next.
constexpr uintptr_t kIdBytesAhead = 16 << 10;

// In a concatenated output, narrow rows lie too far apart for the processor to prefetch them.
constexpr int64_t kBagsAhead = 16;

// The last vector ends at the panel's end, and so may overlap the one before it: no masks needed.
template <Storage kStorage, bool kWeighted, int kLanes, int kVectors,
          typename A = typename Reader<kStorage>::A>
void SumPanel(const SumJob<A>& job, const Panel<A>& panel, int64_t first_bag, int64_t end_bag,
              A* out) {
  using Row = Reader<kStorage>;
  constexpr bool kScales = Row::template kScales<kLanes>;
  constexpr int kStep = kLanes * Row::kBits / 8;
  constexpr int kLines = (kVectors * kLanes * Row::kBits + 511) / 512;
  const int64_t ahead = panel.rows_ahead;
  const int64_t skipped = panel.column * Row::kBits / 8, row_bytes = job.row_bytes;
  const int64_t last_column = panel.columns - kLanes, last = last_column * Row::kBits / 8;
  const int64_t row_end = row_bytes - skipped, last_id = job.end - 1;
  const int64_t last_byte = (Row::kPacked ? row_end : last + kStep) - 1;
  const char* const table = job.table + skipped;
  const bool straddles = (reinterpret_cast<uintptr_t>(table) | row_bytes) % 64 || Row::kPacked;
  const int64_t* const rows = job.rows;
  const A* const weights = job.weights;

  const auto row_at = [&](int64_t i)
                          __attribute__((always_inline)) { return table + rows[i] * row_bytes; };
  const auto weighted = [&](auto values, int64_t i) __attribute__((always_inline)) {
    return kWeighted ? values * weights[i] : values;
  };
  const auto prefetch = [&](int64_t i) __attribute__((always_inline)) {
    const uintptr_t id = rows[i < last_id ? i : last_id];
    const uintptr_t row = reinterpret_cast<uintptr_t>(table) + id * row_bytes;
#pragma GCC unroll 16
    for (int line = 0; line < kLines; ++line) PrefetchLine(row + 64 * line);
    if (straddles) PrefetchLine(row + last_byte);
  };

  int64_t i = job.splits[first_bag];
  if (first_bag == 0) {
    for (int64_t k = i; k < i + ahead && k <= last_id; ++k) prefetch(k);
  }
  out += panel.column;
  for (int64_t bag = first_bag; bag < end_bag; ++bag, out += job.stride) {
    if (kLines <= 2) __builtin_prefetch(out + kBagsAhead * job.stride, 1);
    const int64_t end = job.splits[bag + 1];
    // The sums start at the first row's minimum, so that a single row is rounded only once.
    const A first_low = kScales && i < end ? weighted(Row(row_at(i) + row_end).low, i) : 0;
    A other_lows = -first_low;
    Vector<A, kLanes> sums[kVectors];
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) sums[v] = Vector<A, kLanes>{} + first_low;
    for (; i < end; ++i) {
      prefetch(i + ahead);
      PrefetchLine(reinterpret_cast<uintptr_t>(rows + i) + kIdBytesAhead);
      const char* const row = row_at(i);
      const Row reader(row + row_end);
      const A scale = weighted(reader.scale, i);
      if constexpr (kScales) other_lows += weighted(reader.low, i);
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        const char* const at = row + (v + 1 < kVectors ? v * kStep : last);
        if constexpr (kScales) {
          sums[v] = AddScaled<kLanes>(sums[v], Row::template LoadCodes<kLanes>(at), scale);
        } else {
          sums[v] += weighted(reader.template Load<kLanes>(at), i);
        }
      }
    }
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      const auto sum = Row::template InOrder<kLanes>(kScales ? sums[v] + other_lows : sums[v]);
      memcpy(out + (v + 1 < kVectors ? v * kLanes : last_column), &sum, sizeof sum);
    }
  }
}

// The panel of at most kVectors vectors that covers the most of `columns`; narrower lanes for less
// than one vector.
template <Storage kStorage, bool kWeighted, int kLanes, int kVectors,
          typename A = typename Reader<kStorage>::A>
Panel<A> WidestPanel(int64_t column, int64_t columns) {
  // An int4 vector must start on a byte, so an odd last column is left to a panel of its own.
  const int64_t usable = kStorage == Storage::kInt4 && kLanes > 1 ? columns / 2 * 2 : columns;
  if constexpr (kVectors > 1) {
    if (usable <= (kVectors - 1) * kLanes) {
      return WidestPanel<kStorage, kWeighted, kLanes, kVectors - 1>(column, columns);
    }
  } else if constexpr (kLanes > 1) {
    if (usable < kLanes) {
      return WidestPanel<kStorage, kWeighted, kLanes / 2, (kLanes > 2 ? 2 : 1)>(column, columns);
    }
  }
  return {SumPanel<kStorage, kWeighted, kLanes, kVectors>, column,
          usable < kVectors * kLanes ? usable : kVectors * kLanes, 0};
}

template <Storage kStorage, typename A = typename Reader<kStorage>::A>
Panel<A> PanelOf(bool weighted, int64_t column, int64_t width) {
  constexpr int kLanes = kVectorBytes / sizeof(A);
  return weighted ? WidestPanel<kStorage, true, kLanes, kMostVectors>(column, width - column)
                  : WidestPanel<kStorage, false, kLanes, kMostVectors>(column, width - column);
}

template <typename A>
Panel<A> PanelAt(Storage storage, bool weighted, int64_t column, int64_t width) {
  if constexpr (std::is_same_v<A, double>) {
    return PanelOf<Storage::kFloat64>(weighted, column, width);
  } else {
    switch (storage) {
      case Storage::kFloat16:
        return PanelOf<Storage::kFloat16>(weighted, column, width);
      case Storage::kBfloat16:
        return PanelOf<Storage::kBfloat16>(weighted, column, width);
      case Storage::kInt8:
        return PanelOf<Storage::kInt8>(weighted, column, width);
      case Storage::kInt4:
        return PanelOf<Storage::kInt4>(weighted, column, width);
      default:
        return PanelOf<Storage::kFloat32>(weighted, column, width);
    }
  }
}

}  // namespace
}  // namespace embag
