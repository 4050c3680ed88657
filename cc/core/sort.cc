#include "cc/core/sort.h"

#include <algorithm>
#include <utility>

namespace embag {
namespace {

// 2,048 counters fit the first-level cache, and two passes then cover four million rows.
constexpr int kMostDigitBits = 11;
constexpr int64_t kMostDigits = 1 << kMostDigitBits;
constexpr int64_t kSmallestChunk = 8 * kMostDigits;  // or the counters cost more than the entries

struct Digits {
  int passes, bits;

  explicit Digits(const EntryList& list) {
    const int key_bits = 32 - __builtin_clz(list.largest_key | 1);
    passes = (key_bits + kMostDigitBits - 1) / kMostDigitBits;
    bits = (key_bits + passes - 1) / passes;
  }
};

// Turns the counts of one list's chunks into where each chunk writes each digit.
void CountsToStarts(uint32_t* counts, int64_t chunks, int64_t digits) {
  uint32_t start = 0;
  for (int64_t digit = 0; digit < digits; ++digit) {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      start += std::exchange(counts[chunk * kMostDigits + digit], start);
    }
  }
}

}  // namespace

std::vector<Chunk> Divide(const std::vector<EntryList>& lists, int workers) {
  std::vector<Chunk> chunks;
  for (size_t list = 0; list < lists.size(); ++list) {
    const int64_t size = lists[list].size;
    const int64_t count = std::clamp<int64_t>(size / kSmallestChunk, 1, 2 * workers);
    for (int64_t i = 0; i < count; ++i) {
      chunks.push_back({static_cast<int>(list), size * i / count, size * (i + 1) / count});
    }
  }
  return chunks;
}

void SortByKey(std::vector<EntryList>& lists, const std::vector<Chunk>& chunks,
               const Threads& threads, int workers) {
  std::vector<Digits> digits;
  std::vector<Buffer<Entry>> spares;
  int passes = 0;
  for (const EntryList& list : lists) {
    passes = std::max(passes, digits.emplace_back(list).passes);
    spares.emplace_back(list.size);
  }
  const Buffer<uint32_t> all_counts(chunks.size() * kMostDigits);

  for (int pass = 0; pass < passes; ++pass) {
    const auto for_each_chunk = [&](const auto& body) {
      threads.Run(chunks.size(), workers, [&](int64_t c, int) {
        const Chunk chunk = chunks[c];
        if (pass >= digits[chunk.list].passes) return;
        const int bits = digits[chunk.list].bits;
        body(chunk, lists[chunk.list].entries.get(), &all_counts[c * kMostDigits], pass * bits,
             (1u << bits) - 1);
      });
    };
    for_each_chunk([](Chunk chunk, const Entry* from, uint32_t* counts, int shift, uint32_t mask) {
      std::fill_n(counts, mask + 1, 0);
      for (int64_t i = chunk.begin; i < chunk.end; ++i) ++counts[from[i].key >> shift & mask];
    });
    for (size_t first = 0, end; first < chunks.size(); first = end) {
      const int list = chunks[first].list;
      for (end = first; end < chunks.size() && chunks[end].list == list;) ++end;
      if (pass >= digits[list].passes) continue;
      CountsToStarts(&all_counts[first * kMostDigits], end - first, 1 << digits[list].bits);
    }
    for_each_chunk([&](Chunk chunk, const Entry* from, uint32_t* starts, int shift, uint32_t mask) {
      Entry* const to = spares[chunk.list].get();
      for (int64_t i = chunk.begin; i < chunk.end; ++i) {
        const Entry entry = from[i];
        to[starts[entry.key >> shift & mask]++] = entry;
      }
    });
    for (size_t list = 0; list < lists.size(); ++list) {
      if (pass < digits[list].passes) std::swap(lists[list].entries, spares[list]);
    }
  }
}

}  // namespace embag
