// A stable radix sort of many lists at once. Threads share each list by position, so a hot key
// unbalances nothing.
#pragma once

#include <cstdint>
#include <vector>

#include "cc/core/memory.h"
#include "cc/core/threads.h"

namespace embag {

struct Entry {
  uint32_t key;
  uint32_t value;
};

struct EntryList {
  Buffer<Entry> entries;
  int64_t size = 0;
  uint32_t largest_key = 0;
};

// A stretch of one list, which is one thread's task.
struct Chunk {
  int list;
  int64_t begin, end;
};

// Chunks that cover the lists in order.
std::vector<Chunk> Divide(const std::vector<EntryList>& lists, int workers);

void SortByKey(std::vector<EntryList>& lists, const std::vector<Chunk>& chunks,
               const Threads& threads, int workers);

}  // namespace embag
