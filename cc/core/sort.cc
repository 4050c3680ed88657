#include "cc/core/sort.h"

#include <algorithm>
#include <utility>

#include "cc/core/prefetch.h"

namespace embag {
namespace {

constexpr int64_t kChunkSize = 8192;  // with its copy, a quarter of a second-level cache
constexpr int64_t kPartSize = 2048;   // with its copy, about a first-level cache
constexpr int kMostBucketBits = 8;
constexpr int kMostDigitBits = 10;

int BitWidth(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

// Calls `body` on blocks of entries that are already in registers. That halves the time of a
// scatter on an EPYC virtual machine, where loads appear to wait for earlier stores' addresses.
template <typename Body>
void InBlocks(const Entry* entries, int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + 6 <= size; i += 6) {
    const Entry* const e = entries + i;
    body(e[0], e[1], e[2], e[3], e[4], e[5]);
  }
  for (; i < size; ++i) body(entries[i]);
}

// One pass of a counting sort. Afterwards `ends[d]` is where the entries of digit d end.
template <typename Digit>
void Scatter(const Entry* from, int64_t size, Digit digit, int64_t digits, uint32_t* ends,
             Entry* to) {
  std::fill_n(ends, digits, 0);
  InBlocks(from, size, [=](auto... entry) { (++ends[digit(entry)], ...); });
  for (uint32_t d = 0, start = 0; d < digits; ++d) start += std::exchange(ends[d], start);
  InBlocks(from, size, [=](auto... entry) {
    const uint32_t places[] = {ends[digit(entry)]++...};
    const uint32_t* place = places;
    ((to[*place++] = entry), ...);
  });
}

// One list between the phases: each of its chunks is in the order of the buckets.
class Dealt {
 public:
  explicit Dealt(const EntryList& list)
      : shift_(std::max(BitWidth(list.largest_key) -
                            std::min(BitWidth(4 * list.size / kPartSize), kMostBucketBits),
                        0)),
        buckets_((uint64_t{list.largest_key} >> shift_) + 1),
        chunks_((list.size + kChunkSize - 1) / kChunkSize),
        entries_(list.size),
        starts_(chunks_ * (buckets_ + 1)) {}

  int64_t buckets() const { return buckets_; }

  void Deal(Chunk chunk, const Entry* from) const {
    uint32_t* const starts = StartsOf(chunk.begin / kChunkSize);
    const auto bucket = [shift = shift_](Entry entry) { return uint64_t{entry.key} >> shift; };
    starts[0] = 0;
    Prefetch(&entries_[chunk.begin], (chunk.end - chunk.begin) * sizeof(Entry));
    Scatter(from, chunk.end - chunk.begin, bucket, buckets_, starts + 1, &entries_[chunk.begin]);
  }

  int64_t SizeOf(int64_t bucket) const {
    int64_t size = 0;
    for (int64_t c = 0; c < chunks_; ++c) size += StartsOf(c)[bucket + 1] - StartsOf(c)[bucket];
    return size;
  }

  // Sorts the `size` entries of some buckets into `out`, least significant digit first.
  void Sort(int64_t bucket, int64_t end_bucket, int64_t size, Entry* out, Entry* spare) const {
    const uint32_t lowest = bucket << shift_;
    const int key_bits = BitWidth(((end_bucket - bucket) << shift_) - 1);
    const int passes = (key_bits + kMostDigitBits - 1) / kMostDigitBits;
    const int bits = passes ? (key_bits + passes - 1) / passes : 0;
    const uint32_t mask = (1u << bits) - 1;
    Entry *from = passes % 2 ? spare : out, *to = passes % 2 ? out : spare;
    Entry* end = from;
    for (int64_t c = 0; c < chunks_; ++c) {
      const Entry* const chunk = &entries_[c * kChunkSize];
      end = std::copy(chunk + StartsOf(c)[bucket], chunk + StartsOf(c)[end_bucket], end);
    }
    uint32_t ends[1 << kMostDigitBits];
    for (int shift = 0; shift < passes * bits; shift += bits, std::swap(from, to)) {
      const auto digit = [=](Entry entry) { return (entry.key - lowest) >> shift & mask; };
      Scatter(from, size, digit, mask + 1, ends, to);
    }
  }

 private:
  uint32_t* StartsOf(int64_t chunk) const { return &starts_[chunk * (buckets_ + 1)]; }

  int shift_;
  int64_t buckets_, chunks_;
  Buffer<Entry> entries_;
  Buffer<uint32_t> starts_;
};

}  // namespace

std::vector<SortedPart> SortByKey(std::vector<EntryList>& lists, const Fill& fill,
                                  const Threads& threads, int workers) {
  std::vector<Dealt> dealt;
  std::vector<Chunk> chunks;
  for (EntryList& list : lists) {
    for (int64_t begin = 0; begin < list.size; begin += kChunkSize) {
      chunks.push_back({int(dealt.size()), begin, std::min(begin + kChunkSize, list.size)});
    }
    dealt.emplace_back(list);
    list.sorted = Buffer<Entry>(list.size);
  }
  const PerWorker<Entry> filled(workers, kChunkSize);
  threads.Run(chunks.size(), workers, [&](int64_t c, int worker) {
    fill(chunks[c], filled[worker]);
    dealt[chunks[c].list].Deal(chunks[c], filled[worker]);
  });

  struct Range {
    int64_t bucket, end_bucket;
    Buffer<Entry> own_spare;  // for a part too large for a worker's
  };
  std::vector<SortedPart> parts;
  std::vector<Range> ranges;
  for (int list = 0; list < int(lists.size()); ++list) {
    for (int64_t begin = 0, bucket = 0; begin < lists[list].size;) {
      Range& range = ranges.emplace_back(Range{bucket, bucket, {}});
      int64_t size = 0;
      while (size < kPartSize && bucket < dealt[list].buckets())
        size += dealt[list].SizeOf(bucket++);
      range.end_bucket = bucket;
      if (size > kChunkSize) range.own_spare = Buffer<Entry>(size);
      parts.push_back({{list, begin, begin + size}, 0});
      begin += size;
    }
  }
  threads.Run(parts.size(), workers, [&](int64_t p, int worker) {
    SortedPart& part = parts[p];
    const Range& range = ranges[p];
    const int64_t size = part.end - part.begin;
    Entry* const out = &lists[part.list].sorted[part.begin];
    Entry* const spare = range.own_spare.get() ? range.own_spare.get() : filled[worker];
    dealt[part.list].Sort(range.bucket, range.end_bucket, size, out, spare);
    int64_t keys = 1;
    for (int64_t i = 1; i < size; ++i) keys += out[i].key != out[i - 1].key;
    part.distinct_keys = keys;
  });
  return parts;
}

}  // namespace embag
