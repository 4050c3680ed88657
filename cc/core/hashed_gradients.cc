#include "cc/core/hashed_gradients.h"

#include <algorithm>
#include <atomic>

#include "cc/core/divisors.h"
#include "cc/core/kernels.h"
#include "cc/core/memory.h"
#include "cc/core/plan.h"

namespace embag {
namespace {

constexpr int64_t kMostRowBytes = 256;      // beyond that, moving the rows hides the sort
constexpr int64_t kMostUses = 1 << 15;      // so that a Use can number them
constexpr int64_t kMostSumBytes = 1 << 20;  // about a second-level cache
constexpr int64_t kBytesForAnId = 128;      // what an id is worth in memory traffic

// Numbers a table's rows in the order of their first use. As in a Plan, a row's uses are summed in
// pieces of kTaskSize, so each further piece gets a number too.
class RowNumbers {
 public:
  struct Piece {
    int64_t full, next;  // the numbers of a piece and of the one that continues it
  };

  explicit RowNumbers(int64_t most_uses) : cells_(int64_t{1} << BitsFor(most_uses)) {}

  void Reset(int64_t uses, uint32_t largest_row) {
    const int bits = BitsFor(uses);
    const bool all_fit = largest_row >> bits == 0;
    factor_ = all_fit ? 1 : 0x9e3779b1, shift_ = all_fit ? 0 : 32 - bits;
    mask_ = (1u << bits) - 1;
    std::fill_n(cells_.get(), int64_t{all_fit ? largest_row : mask_} + 1, 0);
    count = piece_count = 0;
  }

  // Sets each use's `sum`.
  void Number(const uint32_t* __restrict rows, int64_t size, Use* __restrict uses) {
    uint64_t* __restrict const cells = cells_.get();
    const uint32_t factor = factor_, shift = shift_, mask = mask_;
    uint64_t next = count;
    for (int64_t i = 0; i < size; ++i) {
      const uint64_t row = rows[i];
      uint32_t at = rows[i] * factor >> shift;
      uint64_t cell = cells[at];
      // Only rare cases branch, since whether a row is new cannot be predicted.
      while (std::min(cell >> 32 ^ row, cell)) cell = cells[at = (at + 1) & mask];
      if (uint16_t(cell) == kTaskSize) {
        pieces[piece_count++] = {uint16_t(cell >> 16), int64_t(next)};
        cell = 0;
      }
      const uint64_t is_new = cell == 0;
      cell |= -is_new & (row << 32 | next << 16);
      next += is_new;
      cells[at] = cell + 1;
      uses[i].sum = cell >> 16;
    }
    count = next;
  }

  int64_t count = 0;
  Piece pieces[kMostUses / kTaskSize];
  int64_t piece_count = 0;

 private:
  // At most half of the cells are taken.
  static int BitsFor(int64_t uses) { return 65 - __builtin_clzll(std::max<int64_t>(uses - 1, 1)); }

  Buffer<uint64_t> cells_;  // a row, its number and its count of uses; 0 if free
  uint32_t factor_ = 1, shift_ = 0, mask_ = 0;
};

// What a table's features ask for.
struct Load {
  std::vector<int> features;
  int64_t ids = 0, bags = 0;
  bool has_max = false;
};

template <typename A>
std::vector<Load> LoadsOf(const Batch<A>& batch) {
  std::vector<Load> loads(batch.tables.size());
  for (size_t f = 0; f < batch.features.size(); ++f) {
    const Feature<A>& feature = batch.features[f];
    Load& load = loads[feature.table];
    load.features.push_back(f);
    load.ids += feature.ids.size, load.bags += feature.bags;
    load.has_max |= feature.combiner == Combiner::kMax;
  }
  return loads;
}

// The most sums that a table can need: one for each row, for the left-out ids, and for each piece.
int64_t MostSums(const Table& table, const Load& load) {
  return std::min(load.ids, table.rows + 1 + load.ids / kTaskSize);
}

template <typename A>
bool HasBadId(const Table& table, const Feature<A>& feature) {
  const auto* const wide = static_cast<const int64_t*>(feature.ids.data);
  if (table.skip_out_of_range) return false;
  if (feature.ids.wide && ActiveKernels<A>().all_kept(wide, feature.ids.size, table.rows, -1)) {
    return false;
  }
  bool bad = false;
  feature.ids.Visit([&](const auto* ids) {
    for (int64_t i = 0; i < feature.ids.size; ++i) {
      bad |= (uint64_t(int64_t{ids[i]}) >= uint64_t(table.rows)) & (ids[i] != kNoId);
    }
  });
  return bad;
}

// The most that any of the tables needs.
struct Sizes {
  int64_t ids = 0, sum_values = 0, bag_values = 0, width = 0;
};

// One worker's memory, and its work on one table at a time.
template <typename A>
class alignas(64) TableSums {
 public:
  explicit TableSums(Sizes most)
      : rows(most.ids),
        sums(most.sum_values),
        spare(most.width),
        numbers_(most.ids),
        used_rows_(most.ids),
        uses_(most.ids + 1),
        divided_(most.bag_values) {}

  // Fills `rows` and `sums`, and returns how many there are.
  int64_t Sum(const Batch<A>& batch, const std::vector<Upstream<A>>& upstreams, const Table& table,
              const Load& load) {
    const int64_t width = table.width;
    numbers_.Reset(load.ids, table.rows);
    bool left_out = false;
    for (const int f : load.features) {
      left_out |= ReadRows(table, batch.features[f].ids);
      Add(width, batch.features[f], upstreams[f]);
    }
    for (int64_t p = 0; p < numbers_.piece_count; ++p) {
      const auto [full, next] = numbers_.pieces[p];
      kernels_.add(&sums[next * width], &sums[full * width], 1, width);
      std::fill_n(&sums[full * width], width, A(0));
    }
    int64_t count = numbers_.count;
    for (int64_t k = left_out ? count : 0; k-- > 0;) {
      if (rows[k] != table.rows || k == --count) continue;
      rows[k] = rows[count];
      std::copy_n(&sums[count * width], width, &sums[k * width]);
    }
    return count;
  }

  Buffer<int64_t> rows;
  Buffer<A> sums, spare;

 private:
  // Ids that are left out get the row past the last. Returns whether there are any.
  bool ReadRows(const Table& table, Ids ids) {
    const uint64_t end = table.rows, padding = table.padding;
    uint32_t* __restrict const out = used_rows_.get();
    const auto* const wide = static_cast<const int64_t*>(ids.data);
    if (ids.wide && kernels_.all_kept(wide, ids.size, end, padding)) {
      std::copy_n(wide, ids.size, out);
      return false;
    }
    ids.Visit([&](const auto* from) {
      for (int64_t i = 0; i < ids.size; ++i) {
        const uint64_t id = int64_t{from[i]};
        out[i] = std::min(id == padding ? end : id, end);
      }
    });
    return true;
  }

  void Add(int64_t width, const Feature<A>& feature, const Upstream<A>& upstream) {
    const int64_t size = feature.ids.size, known = numbers_.count;
    Use* __restrict const uses = uses_.get();
    // Each bag marks its first place, which spares a loop whose length cannot be predicted.
    std::fill_n(uses, size, Use{});
    for (int64_t bag = 0; bag < feature.bags; ++bag) uses[feature.splits[bag]].bag = bag;
    numbers_.Number(used_rows_.get(), size, uses);
    uint16_t bag = 0;
    for (int64_t i = 0; i < size; ++i) {
      uses[i].bag = bag = std::max(bag, uses[i].bag);
      rows[uses[i].sum] = used_rows_[i];
    }
    std::fill(sums.get() + known * width, sums.get() + numbers_.count * width, A(0));

    ScatterJob<A> job = {
        uses,  feature.weights, size, upstream.values, upstream.stride ? upstream.stride : width,
        width, sums.get()};
    if (NeedsDividing(feature, upstream)) {
      kernels_.divide({divided_.get(), job.gradients, upstream.divisors, width, feature.bags, width,
                       job.stride});
      job.gradients = divided_.get(), job.stride = width;
    }
    kernels_.scatter(job);
  }

  const Kernels<A>& kernels_ = ActiveKernels<A>();
  RowNumbers numbers_;
  Buffer<uint32_t> used_rows_;
  Buffer<Use> uses_;
  Buffer<A> divided_;
};

}  // namespace

template <typename A>
std::vector<int> TablesToHash(const Batch<A>& batch, const Threads& threads) {
  const std::vector<Load> loads = LoadsOf(batch);
  std::vector<int> tables;
  int64_t ids = 0;
  for (size_t t = 0; t < loads.size(); ++t) {
    const Table& table = batch.tables[t];
    const int64_t row_bytes = table.width * sizeof(A);
    if (loads[t].has_max || table.scale_by_frequency || row_bytes > kMostRowBytes ||
        std::max(loads[t].ids, loads[t].bags) > kMostUses ||
        MostSums(table, loads[t]) * row_bytes > kMostSumBytes) {
      continue;
    }
    tables.push_back(t);
    ids += loads[t].ids;
  }
  // Hashing is about twice as fast as sorting, which can share a table among the threads.
  const int workers = threads.WorkersFor(ids * kBytesForAnId);
  const auto holds_up_the_rest = [&](int t) { return loads[t].ids * workers > 2 * ids; };
  tables.erase(std::remove_if(tables.begin(), tables.end(), holds_up_the_rest), tables.end());
  // The short ones come last, so that the threads finish together.
  std::stable_sort(tables.begin(), tables.end(), [&](int a, int b) {
    return loads[a].ids + MostSums(batch.tables[a], loads[a]) >
           loads[b].ids + MostSums(batch.tables[b], loads[b]);
  });
  return tables;
}

template <typename A>
bool SumByHashing(const Batch<A>& batch, const std::vector<Upstream<A>>& upstreams,
                  const std::vector<int>& tables, const Threads& threads,
                  const VisitSums<A>& visit) {
  const std::vector<Load> loads = LoadsOf(batch);
  Sizes most;
  int64_t ids = 0;
  for (const int t : tables) {
    const int64_t width = batch.tables[t].width;
    ids += loads[t].ids;
    most.ids = std::max(most.ids, loads[t].ids), most.width = std::max(most.width, width);
    most.sum_values = std::max(most.sum_values, MostSums(batch.tables[t], loads[t]) * width);
    for (const int f : loads[t].features) {
      if (!Divides(batch.features[f].combiner)) continue;
      most.bag_values = std::max(most.bag_values, batch.features[f].bags * width);
    }
  }
  std::atomic<bool> good{true};
  threads.Run(tables.size(), threads.WorkersFor(ids * sizeof(int64_t)), [&](int64_t k, int) {
    for (const int f : loads[tables[k]].features) {
      if (HasBadId(batch.tables[tables[k]], batch.features[f])) good = false;
    }
  });
  if (!good) return false;

  const int workers = std::min<int64_t>(threads.WorkersFor(ids * kBytesForAnId), tables.size());
  std::vector<TableSums<A>> memories;
  memories.reserve(workers);
  for (int worker = 0; worker < workers; ++worker) memories.emplace_back(most);
  threads.Run(tables.size(), workers, [&](int64_t k, int worker) {
    TableSums<A>& own = memories[worker];
    const int t = tables[k];
    const int64_t count = own.Sum(batch, upstreams, batch.tables[t], loads[t]);
    visit(t, own.rows.get(), count, own.sums.get(), own.spare.get());
  });
  return true;
}

template std::vector<int> TablesToHash(const Batch<float>&, const Threads&);
template std::vector<int> TablesToHash(const Batch<double>&, const Threads&);
template bool SumByHashing(const Batch<float>&, const std::vector<Upstream<float>>&,
                           const std::vector<int>&, const Threads&, const VisitSums<float>&);
template bool SumByHashing(const Batch<double>&, const std::vector<Upstream<double>>&,
                           const std::vector<int>&, const Threads&, const VisitSums<double>&);

}  // namespace embag
