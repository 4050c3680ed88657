#include "cc/core/key_map.h"

#include <numeric>
#include <utility>

namespace embag {
namespace {

// Enough misses in flight to cover the latency of memory, in loops that take 20 ns a turn.
constexpr size_t kAhead = 16;

// Victims are the best of a sample, which is the whole of a small table.
constexpr size_t kSampledPerVictim = 8;
constexpr size_t kSmallestSample = 4096;
constexpr int64_t kGroupRows = 64 / sizeof(KeyEntry);

// A worker whose step has outlasted this many steps of the others is taken to have died.
constexpr int64_t kLongestStep = 4096;

// For a table that no row optimizer has been built for. One may be, at the end of the first step.
constexpr int64_t kMostLookups = 100;

// Visits every group once a round. Neighbouring rows were admitted together and are alike, so the
// golden ratio spreads any stretch of the round evenly over the table.
int64_t StrideFor(int64_t groups) {
  int64_t stride = groups * 0.6180339887;
  while (std::gcd(stride, groups) != 1) ++stride;
  return stride;
}

}  // namespace

KeyMap::KeyMap(const KeyMemory& memory, Admission admission)
    : memory_(memory),
      admission_(admission),
      index_(memory.buckets, memory.bucket_count, memory.entries, memory.rows),
      waiting_(memory.blocks, memory.block_count, admission.table_blocks) {
  uint64_t* words = reinterpret_cast<uint64_t*>(&header() + 1);
  for (RowSet* set : {&free_, &fresh_, &in_transit_}) {
    *set = RowSet(words, memory.rows);
    words += RowSet::WordsFor(memory.rows);
  }
}

void KeyMap::BeginStep(int trainer, bool with_gradient) {
  int64_t& running = header().running[trainer];
  if (!running || header().step - running / 2 >= kLongestStep) running = 2 * (header().step + 1);
  running |= with_gradient;
}

int64_t KeyMap::CountLookup() {
  const int64_t most = header().most_lookups ? header().most_lookups : kMostLookups;
  return ++header().lookups > most ? std::exchange(header().lookups, 0) : 0;
}

void KeyMap::Reserve(std::vector<Newcomer>& newcomers) {
  std::vector<std::pair<Newcomer*, uint32_t>> due;  // each with its count
  const bool counts = admission_.min_count > 1;
  for (size_t i = 0; i < newcomers.size() && !header().closed; ++i) {
    if (counts && i + kAhead < newcomers.size()) waiting_.PrefetchBlock(newcomers[i + kAhead].key);
    Newcomer& one = newcomers[i];
    const uint32_t count = counts ? waiting_.Add(one.key, one.times) : one.times;
    if (count >= admission_.min_count) due.emplace_back(&one, count);
  }
  std::vector<int64_t> rows = free_.Lowest(due.size());
  const uint64_t seed = due.empty() ? 0 : Mix(header().step) ^ due.back().first->key;
  const std::vector<int64_t> victims = ChooseVictims(due.size() - rows.size(), seed);
  rows.insert(rows.end(), victims.begin(), victims.end());
  SetInTransit(rows);
  header().evicted += victims.size();
  for (size_t i = 0; i < rows.size(); ++i) {
    const auto [one, count] = due[i];
    one->row = rows[i];
    memory_.entries[rows[i]] = KeyEntry{one->key, uint32_t(header().step), RowState::kInTransit,
                                        std::min(count, KeyEntry::kMostCounted)};
  }
  for (const Newcomer& one : newcomers) header().missed += one.row < 0 ? one.times : 0;
}

void KeyMap::Place(const int64_t* rows, const KeyEntry* entries, int64_t count) {
  if (count) ++header().version;
  for (int64_t i = 0; i < count; ++i) {
    if (i + int64_t{kAhead} < count) {
      index_.PrefetchBucket(Mix(entries[i + kAhead].key));
      Prefetch(&memory_.entries[rows[i + kAhead]], 1);
      Prefetch(&memory_.versions[rows[i + kAhead]], 1);
    }
    if (!entries[i].has_key()) continue;
    const int64_t row = rows[i];
    const uint64_t hash = Mix(entries[i].key);
    const int64_t present = index_.Find(entries[i].key, hash);
    if (present < 0 && !memory_.entries[row].has_key()) {
      index_.Insert(hash, row);
      memory_.versions[row] = header().version;
      ++header().held, ++header().admitted;
    } else if (present != row) {
      continue;
    }
    Set(row, entries[i]);
  }
}

std::vector<int64_t> KeyMap::Unlink(const int64_t* keys, int64_t count) {
  std::vector<int64_t> rows;
  for (int64_t i = 0; i < count; ++i) {
    if (i + int64_t{kAhead} < count) index_.PrefetchBucket(Mix(keys[i + kAhead]));
    if (const int64_t row = index_.Find(keys[i], Mix(keys[i])); row >= 0) rows.push_back(row);
  }
  std::sort(rows.begin(), rows.end());
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  return Removed(std::move(rows));
}

std::vector<int64_t> KeyMap::UnlinkIdle(int64_t steps) {
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < memory_.rows; ++row) {
    if (memory_.entries[row].has_key() && Age(memory_.entries[row]) > steps) rows.push_back(row);
  }
  return Removed(std::move(rows));
}

void KeyMap::Release(const int64_t* rows, int64_t count) {
  const int64_t oldest = OldestRunning(-1, true);
  for (int64_t i = 0; i < count; ++i) {
    if (IsInTransit(rows[i]) && Age(memory_.entries[rows[i]]) > oldest) Set(rows[i], {});
  }
  header().editing = false;
}

std::vector<int64_t> KeyMap::AbandonedRows(int trainer) const {
  if (header().editing) return {};
  std::vector<int64_t> rows = in_transit_.Lowest();
  const int64_t oldest = OldestRunning(trainer);
  const auto in_use = [&](int64_t row) { return Age(memory_.entries[row]) <= oldest; };
  rows.erase(std::remove_if(rows.begin(), rows.end(), in_use), rows.end());
  return rows;
}

void KeyMap::EndStep(int trainer, int64_t version, const int64_t* abandoned, int64_t count) {
  const bool unchanged = version == header().version;
  for (const int64_t row : FreshRows()) {
    if (!unchanged && ChangedSince(row, version)) continue;
    memory_.entries[row].state = RowState::kHeld;
    fresh_.Drop(row);
  }
  for (int64_t i = 0; i < count; ++i) {
    if (IsInTransit(abandoned[i]) && !ChangedSince(abandoned[i], version)) Set(abandoned[i], {});
  }
  header().running[trainer] = header().lookups = 0;
  ++header().step;
}

int64_t KeyMap::OldestRunning(int except_trainer, bool with_gradient) const {
  int64_t oldest = -1;
  for (int trainer = 0; trainer < KeyHeader::kTrainers; ++trainer) {
    const int64_t running = header().running[trainer];
    if (!running || trainer == except_trainer || (with_gradient && running % 2 == 0)) continue;
    const int64_t age = header().step + 1 - running / 2;
    if (age <= kLongestStep) oldest = std::max(oldest, age);
  }
  return oldest;
}

bool KeyMap::IsInTransit(int64_t row) const {
  return memory_.entries[row].state == RowState::kInTransit;
}

std::vector<int64_t> KeyMap::ChooseVictims(size_t wanted, uint64_t seed) {
  if (!wanted || admission_.eviction == Eviction::kNone) return {};
  const bool by_count = admission_.eviction == Eviction::kLeastFrequent;
  const int64_t oldest = OldestRunning();
  const int64_t groups = (memory_.rows + kGroupRows - 1) / kGroupRows;
  const int64_t stride = StrideFor(groups);
  const auto next = [=](int64_t group) {
    return group + stride - (group + stride >= groups) * groups;
  };
  int64_t group = Mix(seed) % groups, ahead = (group + 2 * kAhead * stride) % groups;

  const size_t enough = std::max(kSmallestSample, wanted * kSampledPerVictim);
  std::vector<std::pair<uint64_t, int64_t>> sample;  // the worth of a row's key, and the row
  sample.reserve(std::min<size_t>(enough + kGroupRows, memory_.rows));
  for (int64_t left = groups; left > 0 && sample.size() < enough; --left) {
    Prefetch(&memory_.entries[ahead * kGroupRows], 1);
    const int64_t end = std::min((group + 1) * kGroupRows, memory_.rows);
    for (int64_t row = group * kGroupRows; row < end; ++row) {
      const KeyEntry& entry = memory_.entries[row];
      if (!entry.has_key() || Age(entry) <= oldest) continue;
      sample.emplace_back((by_count ? uint64_t{entry.count} << 32 : 0) | ~Age(entry), row);
    }
    group = next(group), ahead = next(ahead);
  }

  wanted = std::min(wanted, sample.size());
  std::nth_element(sample.begin(), sample.begin() + wanted, sample.end());
  std::vector<int64_t> victims(wanted);
  for (size_t i = 0; i < wanted; ++i) victims[i] = sample[i].second;
  std::sort(victims.begin(), victims.end());  // nth_element's order differs between libraries
  return victims;
}

void KeyMap::SetInTransit(const std::vector<int64_t>& rows) {
  if (!rows.empty()) ++header().version;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i + 2 * kAhead < rows.size()) {
      Prefetch(&memory_.entries[rows[i + 2 * kAhead]], 1);
      Prefetch(&memory_.versions[rows[i + kAhead]], 1);
      index_.PrefetchBucket(Mix(memory_.entries[rows[i + kAhead]].key));
    }
    const KeyEntry old = memory_.entries[rows[i]];
    if (old.has_key()) {
      index_.Erase(Mix(old.key), rows[i]);
      --header().held;
    }
    Set(rows[i], KeyEntry{0, old.last_step, RowState::kInTransit, 0});
    memory_.versions[rows[i]] = header().version;
  }
}

std::vector<int64_t> KeyMap::Removed(std::vector<int64_t> rows) {
  SetInTransit(rows);
  header().removed += rows.size();
  header().editing = true;
  return rows;
}

void KeyMap::Set(int64_t row, const KeyEntry& entry) {
  RowSet* const sets[] = {&free_, nullptr, &fresh_, &in_transit_};
  if (RowSet* const old = sets[int(memory_.entries[row].state)]) old->Drop(row);
  if (RowSet* const set = sets[int(entry.state)]) set->Add(row);
  memory_.entries[row] = entry;
}

}  // namespace embag
