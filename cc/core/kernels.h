// The inner loops. kernels.cc is compiled once for each instruction set, and one set is picked when
// the library loads. Every set adds in the same order and fuses no float table's multiply, so all
// give the same bits.
#pragma once

#include <cstdint>

#include "cc/core/rules.h"
#include "cc/core/types.h"

namespace embag {

// Bags of row numbers that are known to be in the table. The backward pass is such a job too: its
// "table" is the upstream gradient, and each of its bags lists the uses of one row.
template <typename A>
struct SumJob {
  const char* table;
  int64_t row_bytes;
  int64_t stride;  // from one bag's sums to the next
  const int64_t* rows;
  const A* weights;       // indexed as `rows` is, or null
  const int64_t* splits;  // into `rows`
  int64_t end;            // of `rows`, for prefetching
};

// Sums a range of columns, as many as the registers hold, into one row of `out` for each bag.
template <typename A>
struct Panel {
  void (*sum)(const SumJob<A>& job, const Panel& panel, int64_t first_bag, int64_t end_bag, A* out);
  int64_t column;
  int64_t columns;
  int64_t rows_ahead;  // how far to prefetch
};

// An id as the row of sums that it adds to, and the bag whose gradient it adds.
struct Use {
  uint16_t sum;
  uint16_t bag;
};

// Adds the gradients of one feature's bags to rows of sums, in the order of the ids.
template <typename A>
struct ScatterJob {
  const Use* uses;
  const A* weights;  // for each use, or null
  int64_t count;
  const A* gradients;
  int64_t stride;  // of `gradients`
  int64_t width;
  A* sums;
};

// Divides each row by its own divisor. A divisor of 0 gives zeros. `out` may be `rows`.
template <typename A>
struct DivideJob {
  A* out;
  const A* rows;
  const A* divisors;
  int64_t width;
  int64_t count = 1;
  int64_t out_stride = 0, stride = 0;
};

// Gradients are summed and then applied in blocks of rows, so that one row's arithmetic overlaps
// the next one's. In a longer block, memory would stand idle while the sums are made.
constexpr int64_t kBlockRows = 16;

// Some consecutive rows among those that a step touches in one table.
struct Block {
  int64_t first, count;
  int64_t task_begin, task_end;  // the rows that the same thread takes, which it may prefetch
};

// One step of an optimizer on one table.
template <typename A>
struct UpdateJob {
  char* table;
  int64_t width;
  A* slots[kMaxSlots];
  int64_t slot_width;  // the table's, or 1 for row-wise state
  Settings<A> settings;
  bool every_row;   // even those whose gradient is zero
  bool round_sums;  // to the table's type first, as the gradient op's output would be
  uint32_t seed;
  int64_t step;
  int64_t first_row;   // of a shard in its table
  int64_t rows_ahead;  // how far to prefetch
};

template <typename A>
struct Kernels {
  // Moves the block's part of `rows`, except those whose gradient is all zero. Clobbers
  // `gradients`, [block.count, width], and `spare`, [width].
  using UpdateRows = void (*)(const UpdateJob<A>& job, const int64_t* rows, Block block,
                              A* gradients, A* spare);

  Panel<A> (*panel_at)(Storage storage, bool weighted, int64_t column, int64_t width);
  UpdateRows (*update_rows)(Storage storage, Rule rule, int64_t width);
  void (*scatter)(const ScatterJob<A>& job);
  bool (*all_kept)(const int64_t* ids, int64_t count, int64_t rows, int64_t padding);
  A (*dot)(const A* a, const A* b, int64_t width);
  void (*add)(A* sum, const A* row, A weight, int64_t width);
  void (*divide)(const DivideJob<A>& job);
  void (*keep_largest)(A* best, int32_t* winners, const A* row, A weight, int32_t position,
                       int64_t width);
  void (*add_if_won)(A* sum, const A* row, A weight, const int32_t* winners, int32_t position,
                     int64_t width);
  void (*store)(Storage storage, void* out, const A* row, int64_t width);
};

struct InstructionSet {
  const char* name;
  Kernels<float> floats;
  Kernels<double> doubles;
};

// The best that the processor has, unless TF_EMBAG_ISA names a lower one.
const InstructionSet& ActiveInstructionSet();

template <typename A>
const Kernels<A>& ActiveKernels() {
  if constexpr (sizeof(A) == sizeof(float)) {
    return ActiveInstructionSet().floats;
  } else {
    return ActiveInstructionSet().doubles;
  }
}

}  // namespace embag
