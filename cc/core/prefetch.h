// Fetching rows before they are needed, which decides the speed of nearly every loop.
#pragma once

#include <cstdint>

#include "cc/core/inline.h"

namespace embag {

// About 200 cache lines cover the latency of memory and of a page walk. Twice as many measure
// alike.
EMBAG_INLINE int64_t RowsAhead(int64_t row_bytes) {
  const int64_t rows = 12288 / row_bytes;
  return rows < 4 ? 4 : rows > 64 ? 64 : rows;
}

// A table this small stays in the last-level cache, whose latency 16 rows cover. Going further
// ahead only costs each task a longer start, which was a fifth of an int8 lookup on Zen 3.
EMBAG_INLINE int64_t RowsAhead(int64_t row_bytes, int64_t table_bytes) {
  const int64_t rows = RowsAhead(row_bytes);
  return table_bytes <= (8 << 20) && rows > 16 ? 16 : rows;
}

// Into the second-level cache, which keeps more misses in flight than the first: on Zen 4, random
// rows arrive 1.6 times as fast. An address is a number, since it need not be a valid one.
EMBAG_INLINE void PrefetchLine(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 1);
}

EMBAG_INLINE void Prefetch(const void* memory, int64_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(memory);
  for (int64_t at = 0; at < bytes; at += 64) PrefetchLine(start + at);
  if (start % 64) PrefetchLine(start + bytes - 1);
  asm volatile("");  // or GCC finds that callers have no effect, and drops the calls
}

}  // namespace embag
