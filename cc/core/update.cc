#include "cc/core/update.h"

#include "cc/core/row_gradients.h"

namespace embag {
namespace {

template <typename A>
struct Updater {
  int64_t rows_ahead() const { return RowsAhead(row_bytes + slots * job.slot_width * sizeof(A)); }

  void Prefetch(int64_t index) const {
    const int64_t row = rows[index];
    embag::Prefetch(job.table + row * row_bytes, row_bytes);
    for (int s = 0; s < slots; ++s) {
      embag::Prefetch(job.slots[s] + row * job.slot_width, job.slot_width * sizeof(A));
    }
  }

  void Visit(int64_t index, A* gradient, A* spare) const {
    update_row(job, rows[index], gradient, spare);
  }

  UpdateJob<A> job;
  typename Kernels<A>::UpdateRow update_row;
  const int64_t* rows;
  int64_t row_bytes;
  int slots;
};

}  // namespace

template <typename A>
Error Update(const Batch<A>& batch, const std::vector<Upstream<A>>& upstreams,
             const std::vector<TableState<A>>& states, const Step<A>& step,
             const Threads& threads) {
  RowGradients<A> gradients(batch, threads);
  if (Error error = gradients.Prepare(upstreams)) return error;
  gradients.ForEach([&](int t) {
    const Table& table = batch.tables[t];
    const TableState<A>& state = states[t];
    UpdateJob<A> job = {static_cast<char*>(table.data),
                        table.width,
                        {},
                        state.slot_width,
                        step.settings,
                        state.round_sums,
                        step.seed,
                        step.number,
                        state.first_row};
    std::copy_n(state.slots, kMaxSlots, job.slots);
    return Updater<A>{job, ActiveKernels<A>().update_row(table.storage, step.rule),
                      gradients.groups(t).rows.get(), table.row_bytes(),
                      kRules[static_cast<int>(step.rule)].slots};
  });
  return {};
}

template Error Update(const Batch<float>&, const std::vector<Upstream<float>>&,
                      const std::vector<TableState<float>>&, const Step<float>&, const Threads&);
template Error Update(const Batch<double>&, const std::vector<Upstream<double>>&,
                      const std::vector<TableState<double>>&, const Step<double>&, const Threads&);

}  // namespace embag
