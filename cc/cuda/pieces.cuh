// Cuts long bags, and the uses of hot rows, into pieces that separate teams sum.
//
// A bag is cut every kPiece ids from its own start, so its sum does not depend on its neighbours.
// The first piece is its head, and the others are its tails. If all the ids are also divided into
// windows of kPiece, at most one tail starts in each window: a tail comes right after a full piece
// of its own bag. So tails are found and stored by window, with no list and no count. One kernel
// sums the tails, and the next sums each head and then adds that bag's tails in order.
#pragma once

#include "cc/cuda/launch.cuh"

namespace embag::gpu {

// A piece takes some tens of round trips to memory, and its partial sum adds under 2% of traffic.
constexpr int kPiece = 128;

// Positions of ids.
struct Span {
  int64_t begin, end;

  __device__ bool empty() const { return begin >= end; }
  __device__ Span Head() const { return {begin, end - begin > kPiece ? begin + kPiece : end}; }

  // This bag's tails start in the windows from first_window() up to end_window().
  __device__ int first_window() const { return begin / kPiece + 1; }
  __device__ int end_window() const { return first_window() + (end - begin - 1) / kPiece; }
};

// How many windows `ids` ids need: none, if they are too few for any bag to have a tail.
EMBAG_INLINE int64_t WindowsFor(int64_t ids) { return ids > kPiece ? (ids - 1) / kPiece + 1 : 0; }

// Row splits that run from 0 to their number of ids without falling.
struct Splits {
  const int64_t* at;  // [bags + 1]
  int64_t bags;

  __device__ Span operator[](int64_t bag) const { return {at[bag], at[bag + 1]}; }

  // The bag that holds a position, which must be less than at[bags].
  __device__ int64_t BagOf(int64_t position) const {
    int64_t low = 0, high = bags;  // at[low] <= position < at[high]
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (at[middle] <= position ? low : high) = middle;
    }
    return low;
  }

  // The tail that starts in a window, or an empty span. Its bag holds the window's first position.
  __device__ Span TailIn(int64_t window) const {
    const int64_t position = window * kPiece;
    if (bags == 0 || position >= at[bags]) return {0, 0};
    const Span bag = (*this)[BagOf(position)];
    if (window < bag.first_window() || window >= bag.end_window()) return {0, 0};
    return Span{position + bag.begin % kPiece, bag.end}.Head();
  }
};

}  // namespace embag::gpu
