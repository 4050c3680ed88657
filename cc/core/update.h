// The backward pass and an optimizer's step in one: group the ids, sum each row, move it.
#pragma once

#include "cc/core/changed_rows.h"
#include "cc/core/rules.h"
#include "cc/core/threads.h"
#include "cc/core/types.h"

namespace embag {

template <typename A>
struct Step {
  Rule rule = Rule::kSgd;
  Settings<A> settings;
  int64_t number = 0;  // with the seed, it keys stochastic rounding
  uint32_t seed = 0;
  bool every_row = false;  // a row moves even if its gradient is zero, as for a dense gradient
};

// What the step needs for one table, beyond the Table.
template <typename A>
struct TableState {
  A* slots[kMaxSlots] = {};
  int64_t slot_width = 0;   // the table's, or 1 for row-wise Adagrad
  bool round_sums = false;  // to the table's type first, as the gradient op's output would be
  int64_t first_row = 0;    // of a shard in its table
};

// Moves the rows whose gradient is not all zero. After an error, nothing has been written.
template <typename A>
Error Update(const Batch<A>& batch, const std::vector<Upstream<A>>& upstreams,
             const std::vector<TableState<A>>& states, const Step<A>& step, const Threads& threads,
             const ChangedRows& changed = {});

}  // namespace embag
