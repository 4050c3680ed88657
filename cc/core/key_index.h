// The hash table from a key to its row. tf_embag/keys/layout.py builds the same table, and
// the portable backend reads it.
//
// A bucket is one cache line of tags and rows; the keys themselves are in the rows' entries. A key
// whose bucket is full goes on to the next, and each bucket counts the keys that passed it, as in
// Folly's F14. Nothing ever moves and no tombstone is left, so endless eviction needs no rebuild.
#pragma once

#include <cstdint>

#include "cc/core/prefetch.h"

namespace embag {

// SplitMix64's finalizer. It is one-to-one, and leaves no pattern of the keys in any bits.
inline uint64_t Mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// A fresh row has a key, but still the optimizer state of its last owner. A row in transit has no
// key and is not free: its values are being written, or a gradient may still reach it.
enum class RowState : uint32_t { kFree, kHeld, kFresh, kInTransit };

// All that is known of a row. A free row's entry is zeros.
struct KeyEntry {
  static constexpr uint32_t kMostCounted = (1u << 30) - 1;

  int64_t key;
  uint32_t last_step;  // wraps around
  RowState state : 2;
  uint32_t count : 30;

  bool has_key() const { return state == RowState::kHeld || state == RowState::kFresh; }
};
static_assert(sizeof(KeyEntry) == 16);

struct KeyBucket {
  static constexpr int kSlots = 7;

  uint32_t tags[kSlots + 1];  // 0 for an empty slot; the last is always 0
  uint32_t rows[kSlots];
  uint32_t passed;
};
static_assert(sizeof(KeyBucket) == 64);

// A view. Any contents are safe to use, since they come from variables that users can write.
class KeyIndex {
 public:
  KeyIndex() = default;
  KeyIndex(KeyBucket* buckets, int64_t size, const KeyEntry* entries, int64_t rows)
      : buckets_(buckets), size_(size), entries_(entries), rows_(rows) {}

  void PrefetchBucket(uint64_t hash) const { Prefetch(&buckets_[Home(hash)], 1); }

  // Nearly always the row of a key that has one, and then its entry is prefetched; or else -1.
  int64_t Guess(uint64_t hash) const {
    using Lanes = uint32_t __attribute__((vector_size(16), aligned(4), may_alias));
    const KeyBucket& bucket = buckets_[Home(hash)];
    const Lanes* const lanes = reinterpret_cast<const Lanes*>(&bucket);
    const uint32_t tag = Tag(hash);
    // Without branches, which could not be predicted. One is added so that no match gives -1.
    const Lanes found = ((lanes[2] + 1) & Lanes(lanes[0] == tag)) |  //
                        ((lanes[3] + 1) & Lanes(lanes[1] == tag));
    const int64_t row = int64_t{found[0] | found[1] | found[2] | found[3]} - 1;
    if (row >= 0 && row < rows_) {
      Prefetch(&entries_[row], 1);
      return row;
    }
    if (bucket.passed) Prefetch(&buckets_[Next(Home(hash))], 1);
    return -1;
  }

  // The key's row, or -1.
  int64_t Find(int64_t key, uint64_t hash) const {
    for (int64_t at = Home(hash), left = size_; left > 0; at = Next(at), --left) {
      const KeyBucket& bucket = buckets_[at];
      for (int slot = 0; slot < KeyBucket::kSlots; ++slot) {
        const int64_t row = bucket.rows[slot];
        if (bucket.tags[slot] == Tag(hash) && row < rows_ && entries_[row].key == key) return row;
      }
      if (!bucket.passed) break;
    }
    return -1;
  }

  // The key must be absent. There are more slots than rows, so it finds one.
  void Insert(uint64_t hash, int64_t row) {
    for (int64_t at = Home(hash), left = size_; left > 0; at = Next(at), --left) {
      KeyBucket& bucket = buckets_[at];
      for (int slot = 0; slot < KeyBucket::kSlots; ++slot) {
        if (bucket.tags[slot]) continue;
        bucket.tags[slot] = Tag(hash);
        bucket.rows[slot] = row;
        return;
      }
      ++bucket.passed;
    }
  }

  // The key must be present.
  void Erase(uint64_t hash, int64_t row) {
    for (int64_t at = Home(hash), left = size_; left > 0; at = Next(at), --left) {
      KeyBucket& bucket = buckets_[at];
      for (int slot = 0; slot < KeyBucket::kSlots; ++slot) {
        if (bucket.tags[slot] != Tag(hash) || bucket.rows[slot] != row) continue;
        bucket.tags[slot] = bucket.rows[slot] = 0;
        return;
      }
      if (!bucket.passed) return;
      --bucket.passed;
    }
  }

 private:
  static uint32_t Tag(uint64_t hash) { return static_cast<uint32_t>(hash) | 1; }
  int64_t Home(uint64_t hash) const { return (hash >> 32) * size_ >> 32; }
  int64_t Next(int64_t at) const { return at + 1 == size_ ? 0 : at + 1; }

  KeyBucket* buckets_ = nullptr;
  int64_t size_ = 0;
  const KeyEntry* entries_ = nullptr;
  int64_t rows_ = 0;
};

}  // namespace embag
