// The tables' gradients, one touched row at a time. The gradient op stores each row, and the fused
// update applies it at once; sharing this code is what gives the two the same bits.
#pragma once

#include "cc/core/group.h"
#include "cc/core/plan.h"
#include "cc/core/row_reader.h"

namespace embag {

template <typename A>
class RowGradients {
 public:
  RowGradients(const Batch<A>& batch, const Threads& threads) : batch_(batch), threads_(threads) {}

  // Checks the batch and groups its ids. `upstreams` has an entry for each feature.
  Error Prepare(const std::vector<Upstream<A>>& upstreams);

  const Groups<A>& groups(int table) const { return groups_[table]; }

  // Writes a table's gradient as [groups(table).count, width] values of `storage`.
  void Store(const std::vector<void*>& outputs, Storage storage) const;

  // Calls visitor_for(table), and on the result Visit(index, gradient, spare) for each of
  // groups(table).rows, on many threads. It may overwrite both buffers, which have the table's
  // width. Prefetch(index) comes a little earlier.
  template <typename VisitorFor>
  void ForEach(const VisitorFor& visitor_for) const {
    const int workers = threads_.WorkersFor(plan_.bytes);
    const PerWorker<A> sums(workers, plan_.widest), spares(workers, plan_.widest);
    const Buffer<A> partials(plan_.partials);
    const auto finish = [&](const auto& visitor, int table, int64_t index, int worker) {
      if (batch_.tables[table].scale_by_frequency) ScaleByFrequency(table, index, sums[worker]);
      visitor.Visit(index, sums[worker], spares[worker]);
    };
    threads_.Run(plan_.tasks.size(), workers, [&](int64_t t, int worker) {
      const Task task = plan_.tasks[t];
      const int64_t piece_splits[] = {task.begin, task.end};
      SumJob<A> job = jobs_[task.owner];
      job.splits = task.piece < 0 ? job.splits + task.first_bag : piece_splits;
      job.end = task.end;
      if (task.piece >= 0) return Sum(task.owner, job, 0, &partials[task.partial]);
      const auto visitor = visitor_for(task.owner);
      const int64_t ahead = visitor.rows_ahead();
      for (int64_t i = task.first_bag; i < std::min(task.first_bag + ahead, task.end_bag); ++i) {
        visitor.Prefetch(i);
      }
      for (int64_t i = task.first_bag; i < task.end_bag; ++i) {
        if (i + ahead < task.end_bag) visitor.Prefetch(i + ahead);
        Sum(task.owner, job, i - task.first_bag, sums[worker]);
        finish(visitor, task.owner, i, worker);
      }
    });
    const int joiners = std::min(workers, threads_.WorkersFor(plan_.partials * sizeof(A)));
    threads_.Run(plan_.long_bags.size(), joiners, [&](int64_t b, int worker) {
      const LongBag& hot = plan_.long_bags[b];
      const int64_t width = jobs_[hot.owner].width;
      std::fill_n(sums[worker], width, A(0));
      for (int64_t piece = 0; piece < hot.pieces; ++piece) {
        kernels_.add(sums[worker], &partials[hot.partial + piece * width], 1, width);
      }
      finish(visitor_for(hot.owner), hot.owner, hot.bag, worker);
    });
  }

 private:
  // A table's features' upstreams as one matrix, with each bag's divisor applied.
  struct Joined {
    const A* values = nullptr;
    const int32_t* winners = nullptr;
    Buffer<A> own_values;
    Buffer<int32_t> own_winners;
  };

  void Join(const std::vector<Upstream<A>>& upstreams);
  void SumWinners(int table, const SumJob<A>& job, int64_t run, A* out) const;
  void ScaleByFrequency(int table, int64_t index, A* sum) const;

  void Sum(int table, const SumJob<A>& job, int64_t run, A* out) const {
    if (batch_.tables[table].combiner == Combiner::kMax) return SumWinners(table, job, run, out);
    summers_[table](job, run, run + 1, out);
  }

  const Batch<A>& batch_;
  const Threads& threads_;
  const Kernels<A>& kernels_ = ActiveKernels<A>();
  Plan plan_;
  // For each table.
  std::vector<Groups<A>> groups_;
  std::vector<Joined> joined_;
  std::vector<SumJob<A>> jobs_;
  std::vector<Summer<A>> summers_;
};

}  // namespace embag
