#include "cc/core/key_lookup.h"

#include <atomic>
#include <new>

#include "cc/core/memory.h"

namespace embag {
namespace {

constexpr int64_t kTaskKeys = 4096;
// A key waits this many turns for its bucket to arrive, and as many again for its entry.
constexpr int64_t kAhead = 32;
// Each stage takes this many keys in a row. Many more would leave memory idle between the stages.
constexpr int64_t kGroup = 8;
constexpr int64_t kBytesPerKey = 128;  // those two cache lines

struct Task {
  const KeyList* list;
  int64_t begin, end;
  uint16_t* misses = nullptr;  // where the keys without a row are, counted from `begin`
  int64_t miss_count = 0;
};

int64_t& RowOf(const KeyList& list, int64_t i) {
  return list.rows[list.positions ? list.positions[i] : i];
}

bool IsLeftOut(const KeyedTable& table, int64_t key) {
  return key == kNoId || key == table.padding;
}

// The row that a key without one of its own is hashed to. A 64-bit division takes up to 90 cycles
// on Intel's cores, so the remainder comes from a reciprocal, whose quotient is at most 1 too
// small.
class HashedRows {
 public:
  HashedRows(uint64_t rows, int64_t missing)
      : rows_(rows), reciprocal_(rows ? UINT64_MAX / rows : 0), missing_(missing) {}

  int64_t Of(uint64_t hash) const {
    if (!rows_) return missing_;
    const uint64_t number = hash >> 1;
    const uint64_t quotient = static_cast<unsigned __int128>(number) * reciprocal_ >> 64;
    const uint64_t rest = number - quotient * rows_;
    return rest < rows_ ? rest : rest - rows_;
  }

 private:
  uint64_t rows_, reciprocal_;
  int64_t missing_;
};

void HashKeys(const KeyedTable& table, const Task& task) {
  const HashedRows hashed(table.hashed_rows, task.list->missing);
  for (int64_t i = task.begin; i < task.end; ++i) {
    const int64_t key = task.list->keys[i];
    RowOf(*task.list, i) = IsLeftOut(table, key) ? kNoId : hashed.Of(Mix(key));
  }
}

// Threads may write one entry at once, but all write the same value. A hot key is written once, so
// that they do not fight over it. No branch could predict which keys those are.
void MarkUsed(KeyEntry& entry, uint32_t step, uint32_t* elsewhere) {
  uint32_t* const targets[] = {&entry.last_step, elsewhere};
  const bool marked = __atomic_load_n(&entry.last_step, __ATOMIC_RELAXED) == step;
  __atomic_store_n(targets[marked], step, __ATOMIC_RELAXED);
}

// The arguments are copies, which the compiler need not read again after each write.
template <bool kTrains, typename Key>
void SearchKeys(const KeyedTable table, const KeyList list, const Key* keys, Task& task) {
  const KeyMap& map = *table.map;
  const KeyIndex index = map.index();
  const HashedRows hashed(table.hashed_rows, list.missing);
  KeyEntry* const entries = map.entries();
  const uint32_t step = map.header().step;
  const int64_t begin = task.begin, count = task.end - begin;
  uint64_t hashes[kTaskKeys];
  int64_t guesses[kTaskKeys];
  uint32_t unread;
  const auto fetch = [&](int64_t i) { index.PrefetchBucket(hashes[i] = Mix(keys[i])); };
  const auto guess = [&](int64_t i) { guesses[i] = index.Guess(hashes[i]); };
  const auto row_of = [&](int64_t i) -> int64_t {
    const int64_t key = keys[i];
    if (IsLeftOut(table, key)) return kNoId;
    int64_t row = guesses[i];
    const bool guessed = row >= 0 && entries[row].key == key && entries[row].has_key();
    if (__builtin_expect(!guessed, false)) row = index.Find(key, hashes[i]);
    if (!kTrains && row >= 0 && table.as_of && map.ChangedSince(row, *table.as_of)) row = -1;
    if (kTrains && row >= 0) MarkUsed(entries[row], step, &unread);
    if (kTrains && row < 0) task.misses[task.miss_count++] = i;
    return row < 0 ? hashed.Of(hashes[i]) : row;
  };
  for (int64_t first = 0; first < count + 2 * kAhead; first += kGroup) {
    const auto each = [&](int64_t lag, const auto& body) {
      const int64_t end = std::min(first - lag + kGroup, count);
      for (int64_t i = std::max<int64_t>(first - lag, 0); i < end; ++i) body(i);
    };
    each(0, fetch);
    each(kAhead, guess);
    each(2 * kAhead, [&](int64_t i) { RowOf(list, begin + i) = row_of(i); });
  }
}

std::vector<Task> TasksOf(const std::vector<KeyList>& lists) {
  std::vector<Task> tasks;
  for (const KeyList& list : lists) {
    for (int64_t begin = 0; begin < list.keys.size; begin += kTaskKeys) {
      tasks.push_back({&list, begin, std::min(begin + kTaskKeys, list.keys.size)});
    }
  }
  return tasks;
}

int64_t KeysIn(const std::vector<Task>& tasks) {
  int64_t keys = 0;
  for (const Task& task : tasks) keys += task.end - task.begin;
  return keys;
}

template <bool kTrains>
void Search(const std::vector<KeyedTable>& tables, std::vector<Task>& tasks,
            const Threads& threads) {
  threads.Run(tasks.size(), threads.WorkersFor(KeysIn(tasks) * kBytesPerKey), [&](int64_t t, int) {
    const KeyedTable& table = tables[tasks[t].list->table];
    Task& task = tasks[t];
    if (!table.map) return HashKeys(table, task);
    task.list->keys.Visit(
        [&](const auto* keys) { SearchKeys<kTrains>(table, *task.list, keys + task.begin, task); });
  });
}

// On one thread for each table, since threads would fight over the entries of hot keys.
void CountUses(const KeyedTable& table, const Task& task) {
  KeyEntry* const entries = table.map->entries();
  for (int64_t i = task.begin; i < task.end; ++i) {
    if (i + kAhead < task.end) {
      PrefetchLine(uintptr_t(entries) + RowOf(*task.list, i + kAhead) * sizeof(KeyEntry));
    }
    const int64_t row = RowOf(*task.list, i);
    if (row >= 0 && entries[row].has_key()) {
      entries[row].count += entries[row].count < KeyEntry::kMostCounted;
    }
  }
}

// Numbers distinct keys in the order in which they come.
class Newcomers {
 public:
  explicit Newcomers(int64_t most) : size_(2 * most), numbers_(size_) {
    std::fill_n(numbers_.get(), size_, kNone);
    all.reserve(most);
  }

  void PrefetchSlot(int64_t key) const { Prefetch(&numbers_[Home(key)], 1); }

  uint32_t Add(int64_t key) {
    int64_t at = Home(key);
    while (numbers_[at] != kNone && all[numbers_[at]].key != key) at = at + 1 < size_ ? at + 1 : 0;
    if (numbers_[at] == kNone) {
      numbers_[at] = all.size();
      all.push_back({key, 0});
    }
    ++all[numbers_[at]].times;
    return numbers_[at];
  }

  std::vector<Newcomer> all;

 private:
  static constexpr uint32_t kNone = UINT32_MAX;
  int64_t Home(int64_t key) const { return (Mix(key) >> 32) * size_ >> 32; }

  int64_t size_;
  Buffer<uint32_t> numbers_;
};

Reserved AdmitMisses(KeyedTable& table, const std::vector<const Task*>& tasks) {
  int64_t misses = 0;
  const bool by_count = table.map->admission().eviction == Eviction::kLeastFrequent;
  for (const Task* task : tasks) {
    if (by_count && !table.map->header().closed) CountUses(table, *task);
    misses += task->miss_count;
  }
  if (!misses) return {};
  Newcomers newcomers(misses);
  std::vector<std::pair<int64_t*, uint32_t>> waiting;  // a row to fill in, and its newcomer
  waiting.reserve(misses);
  for (const Task* task : tasks) {
    const auto key = [&](int64_t m) { return task->list->keys[task->begin + task->misses[m]]; };
    for (int64_t m = 0; m < task->miss_count; ++m) {
      if (m + kAhead < task->miss_count) newcomers.PrefetchSlot(key(m + kAhead));
      waiting.emplace_back(&RowOf(*task->list, task->begin + task->misses[m]),
                           newcomers.Add(key(m)));
    }
  }
  table.map->Reserve(newcomers.all);
  for (const auto& [row, number] : waiting) {
    if (newcomers.all[number].row >= 0) *row = newcomers.all[number].row;
  }
  Reserved reserved;
  for (const Newcomer& one : newcomers.all) {
    if (one.row < 0) continue;
    reserved.rows.push_back(one.row);
    reserved.entries.push_back(table.map->entries()[one.row]);
    reserved.entries.back().state = RowState::kFresh;
  }
  return reserved;
}

}  // namespace

void FindKeys(const std::vector<KeyedTable>& tables, const std::vector<KeyList>& lists,
              const Threads& threads) {
  std::vector<Task> tasks = TasksOf(lists);
  Search<false>(tables, tasks, threads);
}

std::vector<Reserved> AdmitKeys(std::vector<KeyedTable>& tables, const std::vector<KeyList>& lists,
                                int trainer, bool with_gradient, const Threads& threads) {
  std::vector<Task> tasks = TasksOf(lists);
  const Buffer<uint16_t> misses(KeysIn(tasks));
  std::vector<std::vector<const Task*>> tasks_of(tables.size());
  uint16_t* next = misses.get();
  for (Task& task : tasks) {
    task.misses = next;
    next += task.end - task.begin;
    tasks_of[task.list->table].push_back(&task);
  }
  for (KeyedTable& table : tables) {
    if (table.map) table.map->BeginStep(trainer, with_gradient);
  }
  Search<true>(tables, tasks, threads);

  int64_t miss_count = 0;
  for (const Task& task : tasks) miss_count += task.miss_count;
  std::vector<Reserved> reserved(tables.size());
  std::atomic<bool> out_of_memory{false};
  threads.Run(tables.size(), threads.WorkersFor(miss_count * 4 * kBytesPerKey),
              [&](int64_t t, int) {
                try {
                  if (tables[t].map) reserved[t] = AdmitMisses(tables[t], tasks_of[t]);
                } catch (const std::bad_alloc&) {
                  out_of_memory = true;
                }
              });
  if (out_of_memory) throw std::bad_alloc();
  return reserved;
}

}  // namespace embag
