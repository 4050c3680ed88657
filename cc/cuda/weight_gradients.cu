// The gradient of a feature's weights: first a dot product for each id, then a pass over each bag.
#include "cc/core/checks.h"
#include "cc/cuda/kernels.h"
#include "cc/cuda/row_gradients.cuh"

namespace embag::gpu {
namespace {

struct WeightsJob {
  FeatureView feature;
  UpstreamView upstream;
  float* gradients;
};

// The bag's upstream times the id's row; for "max", over the columns that the id won.
__device__ float Dot(const WeightsJob& job, const Team& team, int64_t position) {
  const FeatureView& feature = job.feature;
  const int64_t bag = feature.splits.BagOf(position);
  const bool is_max = feature.combiner == Combiner::kMax;
  float dot = 0;
  for (int c = team.first_column(); c < feature.table.width; c += team.column_step()) {
    const Quad<float> row = feature.Values(position, c);
    const Quad<float> upstream = Load<float>(job.upstream.values, bag, c);
    const auto winners = is_max ? Load<int32_t>(job.upstream.winners, bag, c) : Quad<int32_t>{};
    EMBAG_EACH_OF_QUAD(k) {
      if (!is_max || winners.at[k] == position) dot += upstream.at[k] * row.at[k];
    }
  }
  return team.Sum(dot);
}

__global__ void __launch_bounds__(kBlock) DotRows(const WeightsJob* jobs, Faults* faults) {
  if (faults->bad_splits) return;
  const WeightsJob& job = jobs[blockIdx.y];
  const FeatureView& feature = job.feature;
  const Team team(LanesFor(feature.table.width));
  for (int64_t i = team.first_item(); i < feature.ids.size; i += team.item_step()) {
    const IdKind kind = feature.Kind(feature.Id(i));
    if (kind == IdKind::kBad) faults->bad_id = 1;
    const float dot = kind == IdKind::kKept ? Dot(job, team, i) : 0;
    if (team.lane() == 0) job.gradients[i] = dot;
  }
}

// A weight also moves its bag's divisor. Each lane rewrites only the dots that it has read.
__global__ void __launch_bounds__(kBlock)
    FollowDivisors(const WeightsJob* jobs, const Faults* faults) {
  if (faults->bad_splits) return;
  const WeightsJob& job = jobs[blockIdx.y];
  const FeatureView& feature = job.feature;
  const Team team(kWarp);
  for (int64_t b = team.first_item(); b < feature.splits.bags; b += team.item_step()) {
    const Span bag = feature.splits[b];
    double bag_dot = 0;
    for (int64_t i = bag.begin + team.lane(); i < bag.end; i += kWarp) {
      if (feature.Kind(feature.Id(i)) != IdKind::kKept) continue;
      bag_dot += static_cast<double>(feature.weights[i]) * job.gradients[i];
    }
    bag_dot = team.Sum(bag_dot);
    for (int64_t i = bag.begin + team.lane(); i < bag.end; i += kWarp) {
      if (feature.Kind(feature.Id(i)) != IdKind::kKept) continue;
      job.gradients[i] =
          WeightGradient<double>(feature.combiner, feature.weights[i], job.gradients[i], bag_dot,
                                 job.upstream.divisors[b]);
    }
  }
}

}  // namespace

Error WeightGradients(const Batch<float>& batch, const Upstream<float>& upstream, float* gradients,
                      const Stream& stream) {
  if (Error error = CheckSizes(batch)) return error;
  const FeatureView feature = ClippedFeatures(batch, stream)[0];
  const int width = feature.table.width;
  const Jobs<WeightsJob> jobs({{feature, UpstreamView(upstream, width), gradients}}, stream);
  Faults* const faults = CheckSplits(jobs, stream);
  const auto for_ids = [&](const WeightsJob&) { return feature.ids.size * LanesFor(width); };
  const auto for_bags = [&](const WeightsJob&) { return feature.splits.bags * kWarp; };
  jobs.Launch(DotRows, for_ids, faults);
  if (Divides(feature.combiner)) jobs.Launch(FollowDivisors, for_bags, faults);
  return Explain(faults, batch, stream);
}

}  // namespace embag::gpu
