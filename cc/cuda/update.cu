// The backward pass and an optimizer's step in one. Each touched row belongs to one team, which
// sums its gradient and moves it.
#include "cc/cuda/kernels.h"
#include "cc/cuda/row_gradients.cuh"

namespace embag::gpu {
namespace {

struct UpdateJob {
  RowGradients gradients;
  Matrix table;
  Matrix slots[kMaxSlots];  // the rule's, if they have the table's width; the rest have no data
  float* row_slot;          // or else row-wise Adagrad's, with one value for each row
  bool round_sums;
  int64_t first_row;
};

// What all of a row's columns share.
struct Row {
  int64_t number;
  float mean_square;  // of its gradient
  float state;        // from `row_slot`, before the step
};

__device__ Quad<float> GradientOf(const UpdateJob& job, int64_t index, int column) {
  Quad<float> sum = job.gradients.At(index, column);
  if (!job.round_sums) return sum;
  if (job.table.storage == Storage::kFloat16) sum = Widened(Narrowed<Float16>(sum));
  if (job.table.storage == Storage::kBfloat16) sum = Widened(Narrowed<Bfloat16>(sum));
  EMBAG_EACH_OF_QUAD(k) sum.at[k] += 0.0f;  // turns -0 into 0, as summing the rounded slice would
  return sum;
}

__device__ Quad<float> WithPenalty(const Step<float>& step, const Quad<float>& values,
                                   Quad<float> gradient) {
  if (step.settings.penalty == 0) return gradient;
  EMBAG_EACH_OF_QUAD(k) gradient.at[k] = Penalized(step.settings, values.at[k], gradient.at[k]);
  return gradient;
}

constexpr int kRuleCount = sizeof kRules / sizeof kRules[0];

// All lanes take one branch, which costs less than a kernel for each rule takes to compile.
template <int kRule = 0>
__device__ void Apply(const Step<float>& step, const Row& row, const Quad<float>& gradient,
                      Quad<float>& values, Quad<float> (&slots)[kMaxSlots]) {
  if constexpr (kRule + 1 < kRuleCount) {
    if (static_cast<int>(step.rule) != kRule) {
      return Apply<kRule + 1>(step, row, gradient, values, slots);
    }
  }
  EMBAG_EACH_OF_QUAD(k) {
    float state[kMaxSlots];
#pragma unroll
    for (int s = 0; s < kMaxSlots; ++s) state[s] = slots[s].at[k];
    const float w = step.settings.decay != 0 ? Decayed(step.settings, values.at[k]) : values.at[k];
    values.at[k] = ApplyRule<static_cast<Rule>(kRule)>(step.settings, w, gradient.at[k], state,
                                                       row.mean_square);
#pragma unroll
    for (int s = 0; s < kMaxSlots; ++s) slots[s].at[k] = state[s];
  }
}

template <typename Half>
__device__ void StoreRounded(const UpdateJob& job, const Step<float>& step, int64_t row, int column,
                             const Quad<float>& values) {
  const uint32_t key = RowKey(step.seed, step.number, job.first_row + row);
  Quad<Half> rounded;
  EMBAG_EACH_OF_QUAD(k) rounded.at[k] = NarrowStochastically<Half>(values.at[k], key, column + k);
  Store(job.table, row, column, rounded);
}

__device__ void Move(const UpdateJob& job, const Step<float>& step, const Row& row, int column,
                     const Quad<float>& gradient) {
  Quad<float> slots[kMaxSlots] = {{{row.state, row.state, row.state, row.state}}};
#pragma unroll
  for (int s = 0; s < kMaxSlots; ++s) {
    if (job.slots[s].data) slots[s] = Load<float>(job.slots[s], row.number, column);
  }
  Quad<float> values = LoadFloats(job.table, row.number, column);
  Apply(step, row, WithPenalty(step, values, gradient), values, slots);
#pragma unroll
  for (int s = 0; s < kMaxSlots; ++s) {
    if (job.slots[s].data) Store(job.slots[s], row.number, column, slots[s]);
  }
  if (job.table.storage == Storage::kFloat16) {
    StoreRounded<Float16>(job, step, row.number, column, values);
  } else if (job.table.storage == Storage::kBfloat16) {
    StoreRounded<Bfloat16>(job, step, row.number, column, values);
  } else {
    Store(job.table, row.number, column, values);
  }
}

__global__ void __launch_bounds__(kBlock, kResidentGradientBlocks)
    UpdateRows(const UpdateJob* __restrict__ jobs, Step<float> step) {
  const UpdateJob& job = jobs[blockIdx.y];
  const int width = job.table.width;
  const Team team(LanesFor(width));
  const int64_t count = *job.gradients.groups.count;
  for (int64_t index = team.first_item(); index < count; index += team.item_step()) {
    Row row = {job.gradients.groups.rows[index], 0, 0};
    Quad<float> gradient = {};
    bool touched = false;
    float squares = 0;
    for (int column = team.first_column(); column < width; column += team.column_step()) {
      gradient = GradientOf(job, index, column);
      EMBAG_EACH_OF_QUAD(k) touched |= gradient.at[k] != 0;
      Quad<float> whole = gradient;
      if (step.rule == Rule::kRowwiseAdagrad && step.settings.penalty != 0) {
        whole = WithPenalty(step, LoadFloats(job.table, row.number, column), gradient);
      }
      EMBAG_EACH_OF_QUAD(k) squares += whole.at[k] * whole.at[k];
    }
    if (!team.Any(touched)) continue;
    if (step.rule == Rule::kRowwiseAdagrad) row.mean_square = team.Sum(squares) / width;
    if (job.row_slot) {  // one lane alone reads and writes it
      if (team.lane() == 0) {
        row.state = job.row_slot[row.number];
        job.row_slot[row.number] = row.state + row.mean_square;
      }
      row.state = team.FromFirstLane(row.state);
    }
    for (int column = team.first_column(); column < width; column += team.column_step()) {
      // A row that takes one round still has its gradient at hand. A wider one sums it again.
      if (width > team.column_step()) gradient = GradientOf(job, index, column);
      Move(job, step, row, column, gradient);
    }
  }
}

}  // namespace

Error Update(const Batch<float>& batch, const std::vector<Upstream<float>>& upstreams,
             const std::vector<TableState<float>>& states, const Step<float>& step,
             const Stream& stream) {
  Grouped grouped;
  if (Error error = GroupByRow(batch, stream, &grouped)) return error;
  std::vector<UpdateJob> list;
  for (const RowGradients& gradients : PrepareRowGradients(batch, grouped, upstreams, stream)) {
    const Table& table = batch.tables[list.size()];
    const TableState<float>& state = states[list.size()];
    UpdateJob job = {gradients,
                     Matrix(table.data, table.width, table.storage),
                     {},
                     nullptr,
                     state.round_sums,
                     state.first_row};
    for (int s = 0; s < kRules[static_cast<int>(step.rule)].slots; ++s) {
      if (state.slot_width == table.width) {
        job.slots[s] = Matrix(state.slots[s], table.width);
      } else {
        job.row_slot = state.slots[s];
      }
    }
    list.push_back(job);
  }
  const auto threads = [](const UpdateJob& job) { return job.gradients.threads(); };
  Jobs(std::move(list), stream).Launch(UpdateRows, threads, step);
  return Explain(grouped.faults, batch, stream);
}

}  // namespace embag::gpu
