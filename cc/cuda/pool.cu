// The forward pass. A team takes a bag, or one tail of a long bag, and each of its lanes combines
// its own columns in the order of the ids.
#include "cc/core/checks.h"
#include "cc/cuda/faults.cuh"
#include "cc/cuda/kernels.h"

namespace embag::gpu {
namespace {

// An H100 needs about 20 KB in flight from each multiprocessor to fill its memory's bandwidth. This
// many loads from each lane reach that with 5 warps on each, so small batches are fast too.
constexpr int kLoadsInFlight = 8;
// This leaves a lane 96 registers. Left to choose, ptxas spills some to fit more blocks.
constexpr int kResidentBlocks = 5;

// What a bag's divisor is made from. Squares of weights need the range of a double.
struct Tally {
  double terms;
  int ids;
};

// Four columns of a bag, or of a piece of it.
struct Combined {
  Quad<float> values;
  Quad<int32_t> winners;  // for "max"; -1 until an id is kept
};

struct PoolJob {
  FeatureView feature;
  int number;  // of the feature
  Matrix values, winners;
  float* divisors;
  // For each window's tail. `tail_winners` is null unless the combiner is "max".
  Tally* tail_tallies;
  Quad<float>* tail_values;
  Quad<int32_t>* tail_winners;

  __device__ int64_t TailIndex(int64_t window, int column) const {
    return window * QuadsIn(values.width) + column / kQuad;
  }
};

// Notices bad ids, and brings the span's ids into the cache for the loops below.
__device__ Tally Survey(const FeatureView& feature, const Team& team, Span span, Faults* faults) {
  const bool divides = Divides(feature.combiner);
  Tally tally = {0, 0};
  for (int64_t i = span.begin + team.lane(); i < span.end; i += team.lanes()) {
    const IdKind kind = feature.Kind(feature.Id(i));
    if (kind == IdKind::kBad) faults->bad_id = 1;
    if (kind != IdKind::kKept || !divides) continue;
    tally.terms += DivisorTerm<double>(feature.combiner, feature.Weight(i));
    ++tally.ids;
  }
  return divides ? Tally{team.Sum(tally.terms), team.Sum(tally.ids)} : tally;
}

// Starts `kLoads` of load(position, id) before it uses the first.
template <int kLoads, typename Load>
__device__ Quad<float> SumRows(const FeatureView& feature, Span span, const Load& load) {
  Quad<float> sum = {};
  for (int64_t first = span.begin; first < span.end; first += kLoads) {
    decltype(load(0, 0)) loaded[kLoads] = {};
    unsigned kept = 0;
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const int64_t id = first + j < span.end ? feature.Id(first + j) : kNoId;
      if (feature.Kind(id) != IdKind::kKept) continue;
      loaded[j] = load(first + j, id);
      kept |= 1 << j;
    }
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      if (!(kept >> j & 1)) continue;
      const Quad<float> row = Widened(loaded[j]);
      const float weight = feature.Weight(first + j);
      EMBAG_EACH_OF_QUAD(k) sum.at[k] += row.at[k] * weight;
    }
  }
  return sum;
}

template <typename T>
__device__ Quad<float> SumAlignedRows(const FeatureView& feature, Span span, int column) {
  const Matrix table = feature.table;
  return SumRows<kLoadsInFlight>(
      feature, span, [&](int64_t, int64_t id) { return LoadAligned<T>(table, id, column); });
}

__device__ Quad<float> Sum(const FeatureView& feature, Span span, int column) {
  if (!feature.table.aligned || feature.clip_scales) {
    return SumRows<2>(feature, span, [&](int64_t i, int64_t) { return feature.Values(i, column); });
  }
  const Storage storage = feature.table.storage;
  if (storage == Storage::kFloat16) return SumAlignedRows<Float16>(feature, span, column);
  if (storage == Storage::kBfloat16) return SumAlignedRows<Bfloat16>(feature, span, column);
  return SumAlignedRows<float>(feature, span, column);
}

// `later` comes from positions after all those of `best`.
__device__ void KeepLargest(Combined& best, const Combined& later) {
  EMBAG_EACH_OF_QUAD(k) {
    if (later.winners.at[k] < 0) continue;
    if (best.winners.at[k] >= 0 && !Beats(later.values.at[k], best.values.at[k])) continue;
    best.values.at[k] = later.values.at[k];
    best.winners.at[k] = later.winners.at[k];
  }
}

__device__ Combined Combine(const FeatureView& feature, Span span, int column, bool zeros) {
  Combined result = {{}, {{-1, -1, -1, -1}}};
  if (feature.combiner != Combiner::kMax) {
    if (!zeros) result.values = Sum(feature, span, column);
    return result;
  }
  for (int64_t i = span.begin; i < span.end; ++i) {
    if (feature.Kind(feature.Id(i)) != IdKind::kKept) continue;
    Combined one = {feature.Values(i, column), {}};
    EMBAG_EACH_OF_QUAD(k) one.values.at[k] *= feature.Weight(i), one.winners.at[k] = i;
    KeepLargest(result, one);
  }
  return result;
}

__global__ void __launch_bounds__(kBlock, kResidentBlocks)
    PoolTails(const PoolJob* __restrict__ jobs, PoolOptions options, Faults* faults) {
  if (faults->bad_splits) return;
  const PoolJob& job = jobs[blockIdx.y];
  const FeatureView& feature = job.feature;
  const int width = feature.table.width;
  const Team team(LanesFor(width));
  const int64_t windows = WindowsFor(feature.ids.size);
  for (int64_t window = team.first_item(); window < windows; window += team.item_step()) {
    const Span tail = feature.splits.TailIn(window);
    if (tail.empty()) continue;
    const Tally tally = Survey(feature, team, tail, faults);
    if (team.lane() == 0) job.tail_tallies[window] = tally;
    for (int column = team.first_column(); column < width; column += team.column_step()) {
      const Combined part = Combine(feature, tail, column, options.zeros);
      job.tail_values[job.TailIndex(window, column)] = part.values;
      if (job.tail_winners) job.tail_winners[job.TailIndex(window, column)] = part.winners;
    }
  }
}

__device__ void JoinTails(const PoolJob& job, Span bag, int column, Combined& result) {
  const int end = bag.end_window();
  if (job.tail_winners) {
    for (int window = bag.first_window(); window < end; ++window) {
      const int64_t at = job.TailIndex(window, column);
      KeepLargest(result, {job.tail_values[at], job.tail_winners[at]});
    }
    return;
  }
  for (int window = bag.first_window(); window < end; ++window) {
    const Quad<float> part = job.tail_values[job.TailIndex(window, column)];
    EMBAG_EACH_OF_QUAD(k) result.values.at[k] += part.at[k];
  }
}

__global__ void __launch_bounds__(kBlock, kResidentBlocks)
    PoolBags(const PoolJob* __restrict__ jobs, PoolOptions options, Faults* faults) {
  if (faults->bad_splits) return;
  const PoolJob& job = jobs[blockIdx.y];
  const FeatureView& feature = job.feature;
  const int width = feature.table.width;
  const Team team(LanesFor(width));
  for (int64_t b = team.first_item(); b < feature.splits.bags; b += team.item_step()) {
    const Span bag = feature.splits[b];
    Tally tally = Survey(feature, team, bag.Head(), faults);
    for (int window = bag.first_window(); window < bag.end_window(); ++window) {
      tally.terms += job.tail_tallies[window].terms;
      tally.ids += job.tail_tallies[window].ids;
    }
    const float divisor = Divisor(feature.combiner, tally.terms);
    if (team.lane() == 0) {
      job.divisors[b] = divisor;
      if (options.strict_divisors && divisor == 0 && tally.ids > 0) {
        atomicMin(&faults->zero_divisor, static_cast<unsigned long long>(job.number) << 32 | b);
      }
    }
    for (int column = team.first_column(); column < width; column += team.column_step()) {
      Combined result = Combine(feature, bag.Head(), column, options.zeros);
      JoinTails(job, bag, column, result);
      if (options.zeros) {
        result.values = {};
      } else if (Divides(feature.combiner)) {
        EMBAG_EACH_OF_QUAD(k) result.values.at[k] = DivideOrZero(result.values.at[k], divisor);
      }
      Store(job.values, b, column, result.values);
      if (feature.combiner == Combiner::kMax) Store(job.winners, b, column, result.winners);
    }
  }
}

}  // namespace

Error Pool(const Batch<float>& batch, const std::vector<Pooled<float>>& outputs,
           PoolOptions options, const Stream& stream) {
  if (Error error = CheckSizes(batch)) return error;
  std::vector<PoolJob> list;
  for (const FeatureView& feature : ClippedFeatures(batch, stream)) {
    const int number = list.size(), width = feature.table.width;
    const Pooled<float>& output = outputs[number];
    const int64_t windows = WindowsFor(feature.ids.size), quads = windows * QuadsIn(width);
    list.push_back({feature, number, Matrix(output.values, width), Matrix(output.winners, width),
                    output.divisors, stream.New<Tally>(windows), stream.New<Quad<float>>(quads),
                    stream.New<Quad<int32_t>>(feature.combiner == Combiner::kMax ? quads : 0)});
  }
  const Jobs jobs(std::move(list), stream);
  Faults* const faults = CheckSplits(jobs, stream);
  const auto for_tails = [](const PoolJob& job) {
    return WindowsFor(job.feature.ids.size) * LanesFor(job.values.width);
  };
  const auto for_bags = [](const PoolJob& job) {
    return job.feature.splits.bags * LanesFor(job.values.width);
  };
  jobs.Launch(PoolTails, for_tails, options, faults);
  jobs.Launch(PoolBags, for_bags, options, faults);
  return Explain(faults, batch, stream);
}

}  // namespace embag::gpu
