#include "cc/core/update.h"

#include "cc/core/checks.h"
#include "cc/core/hashed_gradients.h"
#include "cc/core/row_gradients.h"
#include "cc/core/select_tables.h"

namespace embag {
namespace {

// One table's step, for any of its rows.
template <typename A>
class RowMover {
 public:
  RowMover(const Table& table, const TableState<A>& state, const Step<A>& step)
      : kernel_(ActiveKernels<A>().update_rows(table.storage, step.rule, table.width)) {
    const int64_t slot_bytes = kRules[int(step.rule)].slots * state.slot_width * sizeof(A);
    job_.table = static_cast<char*>(table.data), job_.width = table.width;
    std::copy_n(state.slots, kMaxSlots, job_.slots);
    job_.slot_width = state.slot_width, job_.round_sums = state.round_sums;
    job_.settings = step.settings, job_.seed = step.seed, job_.step = step.number;
    job_.first_row = state.first_row, job_.every_row = step.every_row;
    job_.rows_ahead = RowsAhead(table.row_bytes() + slot_bytes);
  }

  void operator()(const int64_t* rows, Block block, A* sums, A* spare) const {
    kernel_(job_, rows, block, sums, spare);
  }

 private:
  typename Kernels<A>::UpdateRows kernel_;
  UpdateJob<A> job_;
};

std::vector<int> OtherTables(const std::vector<int>& taken, int count) {
  std::vector<bool> is_taken(count);
  for (const int t : taken) is_taken[t] = true;
  std::vector<int> others;
  for (int t = 0; t < count; ++t) {
    if (!is_taken[t]) others.push_back(t);
  }
  return others;
}

}  // namespace

template <typename A>
Error Update(const Batch<A>& batch, const std::vector<Upstream<A>>& upstreams,
             const std::vector<TableState<A>>& states, const Step<A>& step, const Threads& threads,
             const ChangedRows& changed) {
  if (Error error = CheckLayout(batch)) return error;
  std::vector<RowMover<A>> movers;
  for (size_t t = 0; t < batch.tables.size(); ++t) {
    movers.emplace_back(batch.tables[t], states[t], step);
  }
  const std::vector<int> hashed = TablesToHash(batch, threads);
  const std::vector<int> sorted = OtherTables(hashed, batch.tables.size());
  std::vector<Upstream<A>> sorted_upstreams = upstreams;
  const Batch<A> sorted_batch = SelectTables(batch, sorted, &sorted_upstreams);
  RowGradients<A> gradients(sorted_batch, threads);

  const VisitSums<A> move_all = [&](int t, const int64_t* rows, int64_t count, A* sums, A* spare) {
    MarkChanged(changed, t, rows, count);
    for (int64_t first = 0; first < count; first += kBlockRows) {
      const Block block = {first, std::min(kBlockRows, count - first), 0, count};
      movers[t](rows, block, sums + first * batch.tables[t].width, spare);
    }
  };
  // Each checks its tables' ids before any row moves.
  if (gradients.Prepare(sorted_upstreams) ||
      !SumByHashing(batch, upstreams, hashed, threads, move_all)) {
    return FindBadId(batch);
  }
  for (size_t k = 0; k < sorted.size(); ++k) {
    MarkChanged(changed, sorted[k], gradients.groups(k).rows.get(), gradients.groups(k).count);
  }
  gradients.ForEach([&](int k, Block block, A* sums, A* spare) {
    movers[sorted[k]](gradients.groups(k).rows.get(), block, sums, spare);
  });
  return {};
}

template Error Update(const Batch<float>&, const std::vector<Upstream<float>>&,
                      const std::vector<TableState<float>>&, const Step<float>&, const Threads&,
                      const ChangedRows&);
template Error Update(const Batch<double>&, const std::vector<Upstream<double>>&,
                      const std::vector<TableState<double>>&, const Step<double>&, const Threads&,
                      const ChangedRows&);

}  // namespace embag
