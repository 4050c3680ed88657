// A stable radix sort of many lists at once, in two parallel phases. First each chunk of a list is
// dealt into buckets by its keys' top bits, then each range of buckets is sorted. Both work within
// one core's cache, and an entry crosses between cores only once, in a sequential read.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "cc/core/memory.h"
#include "cc/core/threads.h"

namespace embag {

struct Entry {
  uint32_t key;
  uint32_t value;
};

struct EntryList {
  int64_t size = 0;
  uint32_t largest_key = 0;
  Buffer<Entry> sorted;
};

struct Chunk {
  int list;
  int64_t begin, end;
};

// A stretch of a sorted list that shares no key with another.
struct SortedPart : Chunk {
  int64_t distinct_keys;
};

// Makes a chunk's entries, from `entries[0]` on.
using Fill = std::function<void(Chunk chunk, Entry* entries)>;

// Gives each list its `sorted` entries, and returns parts that cover them in order.
std::vector<SortedPart> SortByKey(std::vector<EntryList>& lists, const Fill& fill,
                                  const Threads& threads, int workers);

}  // namespace embag
