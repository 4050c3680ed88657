#include "cc/core/group.h"

#include <algorithm>
#include <atomic>

#include "cc/core/checks.h"
#include "cc/core/sort.h"

namespace embag {
namespace {

constexpr int64_t kBytesForAnId = 32;  // what one pass over an id is worth in memory traffic

// A table's features, laid end to end.
template <typename A>
struct Uses {
  std::vector<const Feature<A>*> features;
  bool weighted = false;
  // An entry's value is its bag. Where the sums need more, it is its position in these instead.
  Buffer<int32_t> bag_at;
  Buffer<A> weight_at;
};

// Keys are rows. Ids that are left out get the key past the last row, and so are sorted to the end.
template <typename A>
bool FillEntries(const Table& table, const Uses<A>& uses, Chunk chunk, Entry* entries) {
  const int64_t rows = table.rows, padding = table.padding;
  const bool skip = table.skip_out_of_range;
  int32_t* const bag_at = uses.bag_at.get();
  bool bad = false;
  int64_t first_id = 0, first_bag = 0;
  for (const Feature<A>* feature : uses.features) {
    const Ids ids = feature->ids;
    const int64_t* const splits = feature->splits;
    const int64_t begin = std::max<int64_t>(chunk.begin - first_id, 0);
    const int64_t end = std::min(chunk.end - first_id, ids.size);
    int64_t bag = std::upper_bound(splits, splits + feature->bags + 1, begin) - splits - 1;
    for (int64_t i = begin; i < end; ++bag) {
      for (const int64_t stop = std::min(splits[bag + 1], end); i < stop; ++i) {
        const IdKind kind = KindOf(ids[i], rows, padding, skip);
        bad |= kind == IdKind::kBad;
        entries[first_id + i] = {static_cast<uint32_t>(kind == IdKind::kKept ? ids[i] : rows),
                                 static_cast<uint32_t>(bag_at ? first_id + i : first_bag + bag)};
        if (bag_at) bag_at[first_id + i] = first_bag + bag;
      }
    }
    for (int64_t i = begin; uses.weighted && i < end; ++i) {
      uses.weight_at[first_id + i] = feature->weights ? feature->weights[i] : 1;
    }
    first_id += ids.size;
    first_bag += feature->bags;
  }
  return !bad;
}

int64_t CountRuns(const Entry* entries, Chunk chunk) {
  int64_t runs = chunk.begin == 0 && chunk.end > 0;
  for (int64_t i = std::max<int64_t>(chunk.begin, 1); i < chunk.end; ++i) {
    runs += entries[i].key != entries[i - 1].key;
  }
  return runs;
}

// Writes the chunk's uses, and the runs from `run` to `end_run`, which start in it.
template <typename A>
void WriteGroups(const Entry* entries, const Uses<A>& uses, Chunk chunk, int64_t run,
                 int64_t end_run, const Groups<A>& groups) {
  int64_t* const rows = groups.rows.get();
  int64_t* const splits = groups.splits.get();
  int64_t* const bags = groups.bags.get();
  int64_t previous = chunk.begin > 0 ? int64_t{entries[chunk.begin - 1].key} : -1;
  for (int64_t i = chunk.begin; run < end_run; ++i) {  // no branch: runs end unpredictably
    const int64_t row = rows[run] = entries[i].key;
    splits[run] = i;
    run += row != previous;
    previous = row;
  }
  if (!uses.bag_at.get()) {
    for (int64_t i = chunk.begin; i < chunk.end; ++i) bags[i] = entries[i].value;
    return;
  }
  for (int64_t i = chunk.begin; i < chunk.end; ++i) {
    const int32_t position = entries[i].value;
    bags[i] = uses.bag_at[position];
    if (groups.weights.get()) groups.weights[i] = uses.weight_at[position];
    if (groups.positions.get()) groups.positions[i] = position;
  }
}

}  // namespace

template <typename A>
Error GroupByRow(const Batch<A>& batch, const Threads& threads, std::vector<Groups<A>>* groups) {
  if (Error error = CheckLayout(batch)) return error;
  const size_t tables = batch.tables.size();
  std::vector<Uses<A>> uses(tables);
  std::vector<EntryList> lists(tables);
  int64_t all_ids = 0;
  for (const Feature<A>& feature : batch.features) {
    uses[feature.table].features.push_back(&feature);
    uses[feature.table].weighted |= feature.weights != nullptr;
    lists[feature.table].size += feature.ids.size;
    all_ids += feature.ids.size;
  }
  groups->resize(tables);
  for (size_t t = 0; t < tables; ++t) {
    const int64_t size = lists[t].size;
    const bool is_max = batch.tables[t].combiner == Combiner::kMax;
    lists[t].entries = Buffer<Entry>(size);
    lists[t].largest_key = batch.tables[t].rows;
    Groups<A>& group = (*groups)[t];
    group.bags = Buffer<int64_t>(size);
    if (is_max) group.positions = Buffer<int32_t>(size);
    if (uses[t].weighted) group.weights = Buffer<A>(size), uses[t].weight_at = Buffer<A>(size);
    if (is_max || uses[t].weighted) uses[t].bag_at = Buffer<int32_t>(size);
  }

  const int workers = threads.WorkersFor(all_ids * kBytesForAnId);
  const std::vector<Chunk> chunks = Divide(lists, workers);
  std::atomic<bool> good{true};
  threads.Run(chunks.size(), workers, [&](int64_t c, int) {
    const int t = chunks[c].list;
    if (!FillEntries(batch.tables[t], uses[t], chunks[c], lists[t].entries.get())) good = false;
  });
  if (!good) return FindBadId(batch);
  SortByKey(lists, chunks, threads, workers);

  std::vector<int64_t> runs(chunks.size()), first_run(chunks.size());
  threads.Run(chunks.size(), workers, [&](int64_t c, int) {
    runs[c] = CountRuns(lists[chunks[c].list].entries.get(), chunks[c]);
  });
  for (size_t c = 0; c < chunks.size(); ++c) {
    first_run[c] = (*groups)[chunks[c].list].count;
    (*groups)[chunks[c].list].count += runs[c];
  }
  for (Groups<A>& group : *groups) {
    group.rows = Buffer<int64_t>(group.count);
    group.splits = Buffer<int64_t>(group.count + 1);
  }
  threads.Run(chunks.size(), workers, [&](int64_t c, int) {
    const int t = chunks[c].list;
    WriteGroups(lists[t].entries.get(), uses[t], chunks[c], first_run[c], first_run[c] + runs[c],
                (*groups)[t]);
  });
  for (size_t t = 0; t < tables; ++t) {
    Groups<A>& group = (*groups)[t];
    group.splits[group.count] = lists[t].size;
    if (group.count > 0 && group.rows[group.count - 1] == batch.tables[t].rows) --group.count;
  }
  return {};
}

template Error GroupByRow(const Batch<float>&, const Threads&, std::vector<Groups<float>>*);
template Error GroupByRow(const Batch<double>&, const Threads&, std::vector<Groups<double>>*);

}  // namespace embag
