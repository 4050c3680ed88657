// Which key has which row: admission, eviction and removal, on memory that the caller owns.
//
// Only the map is here, so a row changes hands in steps, between which the caller writes values:
//   Reserve, draw the rows, Place;      Unlink, wipe the rows, Release.
// No reader finds a row in transit, so a snapshot between any two steps is a consistent one.
#pragma once

#include <vector>

#include "cc/core/key_counts.h"
#include "cc/core/key_index.h"
#include "cc/core/key_row_set.h"

namespace embag {

enum class Eviction { kNone, kLeastRecent, kLeastFrequent };

struct KeyHeader {
  static constexpr int kTrainers = 253;

  int64_t version;  // rises whenever rows change hands
  int64_t editing;  // between Unlink and Release
  int64_t step, held, admitted, evicted, removed, missed;
  // Workers that train a server's table overlap, so each has a running step of its own. This is 0
  // if it has none, or else 2 * (1 + the step at its first lookup), plus 1 if a gradient may come.
  int64_t running[kTrainers];
  int64_t closed;  // training counts, admits and evicts no key
  // The lookups for a gradient since the last EndStep, and how many are too many; 0 for the
  // default.
  int64_t lookups, most_lookups;
};

struct KeyMemory {
  // `control` holds the header, and then the sets of free rows, fresh rows and rows in transit.
  static int64_t ControlWords(int64_t rows) {
    return sizeof(KeyHeader) / 8 + 3 * RowSet::WordsFor(rows);
  }

  int64_t rows = 0;
  KeyEntry* entries = nullptr;   // [rows]
  uint32_t* versions = nullptr;  // [rows]: the version at which each last changed hands
  int64_t* control = nullptr;
  KeyBucket* buckets = nullptr;
  int64_t bucket_count = 0;
  CountBlock* blocks = nullptr;
  int64_t block_count = 0;
};

struct Admission {
  Eviction eviction = Eviction::kLeastRecent;
  int64_t min_count = 1;
  int64_t table_blocks = 0;  // of WaitingCounts, over all shards
};

// A key without a row, and how often a call holds it.
struct Newcomer {
  int64_t key;
  uint32_t times;
  int64_t row = -1;
};

class KeyMap {
 public:
  explicit KeyMap(const KeyMemory& memory, Admission admission = {});

  KeyHeader& header() const { return *reinterpret_cast<KeyHeader*>(memory_.control); }
  KeyEntry* entries() const { return memory_.entries; }
  const KeyIndex& index() const { return index_; }
  const Admission& admission() const { return admission_; }

  // Whether the row has changed hands since the map had that version.
  bool ChangedSince(int64_t row, int64_t version) const {
    return uint32_t(memory_.versions[row] - version - 1) < uint32_t(header().version - version);
  }

  // Until the trainer's EndStep, no key that is looked up can be evicted.
  void BeginStep(int trainer, bool with_gradient);

  // Counts a lookup for a gradient. Returns 0, or their number once that shows that no step ends.
  int64_t CountLookup();

  // Counts the newcomers, and sets aside a row for each that is due one, for as long as rows can be
  // had. Their entries are filled in, but for the state.
  void Reserve(std::vector<Newcomer>& newcomers);

  // Gives each row its entry's key, unless another key has the row or another row has the key.
  void Place(const int64_t* rows, const KeyEntry* entries, int64_t count);

  // Takes their rows from the keys, or from those unused in the last `steps` steps.
  std::vector<int64_t> Unlink(const int64_t* keys, int64_t count);
  std::vector<int64_t> UnlinkIdle(int64_t steps);

  // Frees the rows in transit that no gradient can reach. The others wait for an EndStep.
  void Release(const int64_t* rows, int64_t count);

  // The rows whose optimizer state must be reset before an update.
  std::vector<int64_t> FreshRows() const { return fresh_.Lowest(); }

  // The rows in transit that only this trainer can still write, to be wiped after its update.
  std::vector<int64_t> AbandonedRows(int trainer) const;

  // `version` is the map's at the time of FreshRows and AbandonedRows.
  void EndStep(int trainer, int64_t version, const int64_t* abandoned, int64_t count);

 private:
  uint32_t Age(const KeyEntry& entry) const { return header().step - entry.last_step; }
  // The greatest age of a key in a running step, or -1 if none runs.
  int64_t OldestRunning(int except_trainer = -1, bool with_gradient = false) const;
  bool IsInTransit(int64_t row) const;
  std::vector<int64_t> ChooseVictims(size_t wanted, uint64_t seed);
  void SetInTransit(const std::vector<int64_t>& rows);
  std::vector<int64_t> Removed(std::vector<int64_t> rows);
  void Set(int64_t row, const KeyEntry& entry);

  KeyMemory memory_;
  Admission admission_;
  KeyIndex index_;
  WaitingCounts waiting_;
  RowSet free_, fresh_, in_transit_;
};

}  // namespace embag
