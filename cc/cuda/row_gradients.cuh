// The tables' gradients, one touched row at a time. The gradient op stores each row, and the fused
// update applies it at once; sharing this code is what gives the two the same bits.
#pragma once

#include "cc/cuda/group.cuh"

namespace embag::gpu {

// This leaves a lane 96 registers. Left to choose, ptxas spills some to fit more blocks.
constexpr int kResidentGradientBlocks = 5;

struct UpstreamView {
  UpstreamView(const Upstream<float>& upstream, int64_t width)
      : values(upstream.values, width),
        winners(upstream.winners, width),
        divisors(upstream.divisors) {}

  Matrix values, winners;
  const float* divisors;
};

// One table's.
struct RowGradients {
  // Four columns of the gradient of groups.rows[index].
  __device__ Quad<float> At(int64_t index, int column) const {
    const Span uses = groups.splits()[index];
    Quad<float> sum = Sum<2>(uses.Head(), column);
    const int end = uses.end_window();
    for (int window = uses.first_window(); window < end; ++window) {
      const Quad<float> part = Tail(window, column);
      EMBAG_EACH_OF_QUAD(k) sum.at[k] += part.at[k];
    }
    if (scale_by_frequency) {
      EMBAG_EACH_OF_QUAD(k) sum.at[k] /= static_cast<float>(uses.end - uses.begin);
    }
    return sum;
  }

  // An upstream is three dependent loads away, so `kLoads` uses go through each load together.
  template <int kLoads>
  __device__ Quad<float> Sum(Span span, int column) const {
    Quad<float> sum = {};
    for (int64_t first = span.begin; first < span.end; first += kLoads) {
      const int count = span.end - first;
      int32_t indices[kLoads] = {};
      Use uses[kLoads] = {};
      Quad<float> terms[kLoads] = {};
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        if (j < count) indices[j] = groups.order[first + j];
      }
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        if (j < count) uses[j] = groups.uses[indices[j]];
      }
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        if (j < count)
          terms[j] = Load<float>(upstreams[uses[j].feature].values, uses[j].bag, column);
      }
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        if (j < count) Add(uses[j], terms[j], column, sum);
      }
    }
    return sum;
  }

  // `term` is from the upstream of the use's bag.
  __device__ void Add(const Use& use, Quad<float> term, int column, Quad<float>& sum) const {
    const UpstreamView& upstream = upstreams[use.feature];
    if (Divides(combiner)) {
      const float divisor = upstream.divisors[use.bag];
      EMBAG_EACH_OF_QUAD(k) term.at[k] = DivideOrZero(term.at[k], divisor);
    }
    Quad<int32_t> winners = {{use.position, use.position, use.position, use.position}};
    if (combiner == Combiner::kMax) winners = Load<int32_t>(upstream.winners, use.bag, column);
    EMBAG_EACH_OF_QUAD(k) {
      // Past the width, an infinite weight would turn the zero into NaN.
      if (winners.at[k] == use.position && column + k < width) sum.at[k] += term.at[k] * use.weight;
    }
  }

  __device__ Quad<float>& Tail(int64_t window, int column) const {
    return tails[window * QuadsIn(width) + column / kQuad];
  }

  int64_t threads() const { return groups.most_rows * LanesFor(width); }

  Groups groups;
  const UpstreamView* upstreams;  // for each feature of the batch
  Quad<float>* tails;
  int width;
  Combiner combiner;
  bool scale_by_frequency;
};

// Sums the tails of hot rows, which makes each table's RowGradients::At ready for later kernels.
std::vector<RowGradients> PrepareRowGradients(const Batch<float>& batch, const Grouped& grouped,
                                              const std::vector<Upstream<float>>& upstreams,
                                              const Stream& stream);

}  // namespace embag::gpu
