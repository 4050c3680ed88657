#include "cc/core/pool.h"

#include <atomic>
#include <type_traits>

#include "cc/core/checks.h"
#include "cc/core/memory.h"
#include "cc/core/plan.h"
#include "cc/core/row_reader.h"

namespace embag {
namespace {

// A task's ids without those that are left out.
template <typename A>
struct KeptIds {
  int64_t rows[kTaskSize];
  int64_t splits[kTaskSize + 1];
  int32_t positions[kTaskSize];
  int32_t before[kTaskSize + 1];  // for each of the task's ids, how many earlier ones are kept
  A weights[kTaskSize];
};

// What a bag's divisor is made from. Squares of weights need the range of the next wider type.
template <typename A>
struct Tally {
  std::conditional_t<std::is_same_v<A, float>, double, long double> terms;
  int64_t ids;
};

template <typename A>
class Pooler {
 public:
  Pooler(const Batch<A>& batch, const std::vector<Pooled<A>>& outputs, PoolOptions options,
         const Plan& plan, int workers)
      : batch_(batch),
        outputs_(outputs),
        options_(options),
        kept_(workers),
        rows_(workers, plan.widest),
        partial_values_(plan.partials),
        partial_winners_(plan.partials),
        partial_tallies_(plan.pieces) {
    for (const Feature<A>& feature : batch.features) {
      const Table& table = batch.tables[feature.table];
      summers_.emplace_back(table.storage, feature.weights != nullptr, table.rows, table.width);
      readers_.emplace_back(table);
    }
  }

  void Run(const Task& task, int worker) {
    const Table& table = TableOf(task.owner);
    const Pooled<A>& output = outputs_[task.owner];
    const Combiner combiner = batch_.features[task.owner].combiner;
    const bool whole = task.piece < 0, is_max = combiner == Combiner::kMax;
    const int64_t bags = task.end_bag - task.first_bag;
    A* const values = whole ? RowOf(task.owner, task.first_bag) : &partial_values_[task.partial];
    const int32_t* positions = nullptr;
    const SumJob<A> job = Screen(task, kept_[worker], &positions);

    if (is_max || (table.clips() && !options_.zeros)) {
      int32_t* const winners = !is_max ? nullptr
                               : whole ? output.winners + task.first_bag * table.width
                                       : &partial_winners_[task.partial];
      PoolRowByRow(task.owner, job, bags, positions, values, winners, rows_[worker]);
    } else if (options_.zeros) {
      for (int64_t b = 0; b < bags; ++b) std::fill_n(values + b * job.stride, table.width, A(0));
    } else {
      summers_[task.owner](job, 0, bags, values);
    }

    if (!whole) {
      partial_tallies_[task.piece] = Count(combiner, job, 0);
    } else if (combiner == Combiner::kSum) {
      if (output.divisors) std::fill_n(output.divisors + task.first_bag, bags, A(1));
    } else if (Divides(combiner) && HasNothingToDivide(job, bags)) {
      for (int64_t bag = 0; output.divisors && bag < bags; ++bag) {
        output.divisors[task.first_bag + bag] = int32_t(job.splits[bag + 1] - job.splits[bag]);
      }
    } else {
      Finish(task.owner, task.first_bag, bags, [&](int64_t b) { return Count(combiner, job, b); });
    }
  }

  void JoinPieces(const LongBag& bag) {
    const int64_t width = TableOf(bag.owner).width;
    const bool is_max = batch_.features[bag.owner].combiner == Combiner::kMax;
    A* const values = RowOf(bag.owner, bag.bag);
    int32_t* const winners = is_max ? outputs_[bag.owner].winners + bag.bag * width : nullptr;
    std::fill_n(values, width, A(0));
    if (is_max) std::fill_n(winners, width, -1);
    Tally<A> tally = {};
    for (int64_t piece = 0, at = bag.partial; piece < bag.pieces; ++piece, at += width) {
      tally.terms += partial_tallies_[bag.first_piece + piece].terms;
      tally.ids += partial_tallies_[bag.first_piece + piece].ids;
      if (!is_max) {
        kernels_.add(values, &partial_values_[at], 1, width);
        continue;
      }
      for (int64_t c = 0; c < width && partial_winners_[at] >= 0; ++c) {
        if (winners[c] >= 0 && !Beats(partial_values_[at + c], values[c])) continue;
        values[c] = partial_values_[at + c];
        winners[c] = partial_winners_[at + c];
      }
    }
    Finish(bag.owner, bag.bag, 1, [&](int64_t) { return tally; });
  }

  Error error() const {
    if (saw_bad_id_) return FindBadId(batch_);
    if (zero_divisor_ == kNowhere) return {};
    return ZeroDivisorAt(batch_, zero_divisor_ >> 32, zero_divisor_ & 0xffffffff);
  }

 private:
  static constexpr int64_t kNowhere = INT64_MAX;

  const Table& TableOf(int feature) const { return batch_.tables[batch_.features[feature].table]; }

  A* RowOf(int feature, int64_t bag) const {
    return outputs_[feature].values + bag * StrideOf(outputs_[feature], TableOf(feature));
  }

  // The task's kept ids: in place if that is all of them, or else copied, with their `positions`.
  SumJob<A> Screen(const Task& task, KeptIds<A>& kept, const int32_t** positions) {
    const Feature<A>& feature = batch_.features[task.owner];
    const Table& table = TableOf(task.owner);
    const char* const data = static_cast<const char*>(table.data);
    const int64_t stride = StrideOf(outputs_[task.owner], table);
    const auto* const ids = static_cast<const int64_t*>(feature.ids.data);
    if (feature.ids.wide &&
        kernels_.all_kept(ids + task.begin, task.end - task.begin, table.rows, table.padding)) {
      kept.splits[0] = task.begin, kept.splits[1] = task.end;
      const int64_t* const splits = task.piece < 0 ? feature.splits + task.first_bag : kept.splits;
      return {data, table.row_bytes(), stride, ids, feature.weights, splits, task.end};
    }
    const int64_t rows = table.rows, padding = table.padding, begin = task.begin, end = task.end;
    const bool skip = table.skip_out_of_range;
    // One pass over the ids and one over the bags, so that no loop's length depends on a bag's.
    int64_t count = 0;
    bool bad = false;
    feature.ids.Visit([&](const auto* all) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t id = all[i];
        const IdKind kind = KindOf(id, rows, padding, skip);
        kept.rows[count] = id, kept.positions[count] = i, kept.before[i - begin] = count;
        count += kind == IdKind::kKept;
        bad |= kind == IdKind::kBad;
      }
    });
    kept.before[end - begin] = count, kept.splits[0] = 0;
    const int64_t* const ends = feature.splits + task.first_bag + 1;
    for (int64_t b = 0, bags = task.end_bag - task.first_bag; b < bags; ++b) {
      kept.splits[b + 1] = kept.before[std::min(ends[b], end) - begin];
    }
    if (bad) saw_bad_id_ = true;
    for (int64_t k = 0; feature.weights && k < count; ++k) {
      kept.weights[k] = feature.weights[kept.positions[k]];
    }
    *positions = kept.positions;
    const A* const weights = feature.weights ? kept.weights : nullptr;
    return {data, table.row_bytes(), stride, kept.rows, weights, kept.splits, count};
  }

  // Takes the largest values if there are `winners` to record, and otherwise sums.
  void PoolRowByRow(int feature, const SumJob<A>& job, int64_t bags, const int32_t* positions,
                    A* values, int32_t* winners, A* buffer) const {
    const RowReader<A>& reader = readers_[feature];
    const int64_t width = TableOf(feature).width, ahead = reader.rows_ahead();
    if (winners) std::fill_n(winners, bags * width, -1);
    for (int64_t bag = 0; bag < bags; ++bag, values += job.stride) {
      std::fill_n(values, width, A(0));
      for (int64_t i = job.splits[bag]; i < job.splits[bag + 1]; ++i) {
        if (i + ahead < job.end) reader.Prefetch(job.rows[i + ahead]);
        const A* const row = reader.Read(job.rows[i], buffer);
        const A weight = job.weights ? job.weights[i] : 1;
        if (winners) {
          kernels_.keep_largest(values, winners + bag * width, row, weight,
                                positions ? positions[i] : i, width);
        } else {
          kernels_.add(values, row, weight, width);
        }
      }
    }
  }

  // Without weights, the divisor of a bag of one id or none is its count under every combiner.
  static bool HasNothingToDivide(const SumJob<A>& job, int64_t bags) {
    int64_t counts = 0;
    for (int64_t b = 0; b < bags; ++b) counts |= job.splits[b + 1] - job.splits[b];
    return !job.weights && counts <= 1;
  }

  static Tally<A> Count(Combiner combiner, const SumJob<A>& job, int64_t bag) {
    Tally<A> tally = {0, job.splits[bag + 1] - job.splits[bag]};
    if (!job.weights || !Divides(combiner)) {
      tally.terms = tally.ids;
      return tally;
    }
    for (int64_t i = job.splits[bag]; i < job.splits[bag + 1]; ++i) {
      tally.terms += DivisorTerm<decltype(tally.terms)>(combiner, job.weights[i]);
    }
    return tally;
  }

  template <typename TallyOf>
  void Finish(int feature, int64_t first_bag, int64_t bags, TallyOf tally_of) {
    const Pooled<A>& output = outputs_[feature];
    const Combiner combiner = batch_.features[feature].combiner;
    const int64_t width = TableOf(feature).width, stride = StrideOf(output, TableOf(feature));
    A own_divisors[kTaskSize];
    A* const divisors = output.divisors ? output.divisors + first_bag : own_divisors;
    for (int64_t b = 0; b < bags; ++b) {
      const Tally<A> tally = tally_of(b);
      divisors[b] = Divisor(combiner, tally.terms);
      if (options_.strict_divisors & (divisors[b] == 0) & (tally.ids != 0)) {
        NoteZeroDivisor(feature, first_bag + b);
      }
    }
    A* const values = RowOf(feature, first_bag);
    if (options_.zeros) {
      for (int64_t b = 0; b < bags; ++b) std::fill_n(values + b * stride, width, A(0));
    } else if (Divides(combiner)) {
      kernels_.divide({values, values, divisors, width, bags, stride, stride});
    }
  }

  void NoteZeroDivisor(int feature, int64_t bag) {
    const int64_t place = int64_t{feature} << 32 | bag;
    for (int64_t first = zero_divisor_; place < first;) {
      if (zero_divisor_.compare_exchange_weak(first, place)) break;
    }
  }

  const Batch<A>& batch_;
  const std::vector<Pooled<A>>& outputs_;
  const PoolOptions options_;
  const Kernels<A>& kernels_ = ActiveKernels<A>();
  std::vector<Summer<A>> summers_;  // for each feature
  std::vector<RowReader<A>> readers_;
  Buffer<KeptIds<A>> kept_;  // for each worker
  PerWorker<A> rows_;
  Buffer<A> partial_values_;
  Buffer<int32_t> partial_winners_;
  Buffer<Tally<A>> partial_tallies_;
  std::atomic<bool> saw_bad_id_{false};
  std::atomic<int64_t> zero_divisor_{kNowhere};  // the first, as its feature and its bag
};

}  // namespace

template <typename A>
Error Pool(const Batch<A>& batch, const std::vector<Pooled<A>>& outputs, PoolOptions options,
           const Threads& threads) {
  if (Error error = CheckLayout(batch)) return error;
  Plan plan;
  for (size_t f = 0; f < batch.features.size(); ++f) {
    const Feature<A>& feature = batch.features[f];
    plan.Add(f, feature.splits, feature.bags, batch.tables[feature.table].width);
  }
  const int workers = threads.WorkersFor(plan.bytes);
  Pooler<A> pooler(batch, outputs, options, plan, workers);
  threads.Run(plan.tasks.size(), workers,
              [&](int64_t task, int worker) { pooler.Run(plan.tasks[task], worker); });
  threads.Run(plan.long_bags.size(), threads.WorkersFor(plan.partials * sizeof(A)),
              [&](int64_t bag, int) { pooler.JoinPieces(plan.long_bags[bag]); });
  return pooler.error();
}

template Error Pool(const Batch<float>&, const std::vector<Pooled<float>>&, PoolOptions,
                    const Threads&);
template Error Pool(const Batch<double>&, const std::vector<Pooled<double>>&, PoolOptions,
                    const Threads&);

}  // namespace embag
