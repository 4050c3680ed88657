// Finds what max_norm multiplies each id's row by. A pass of its own keeps the other kernels' lanes
// from needing whole rows.
#include "cc/core/rules.h"
#include "cc/cuda/feature.cuh"

namespace embag::gpu {
namespace {

struct ClipJob {
  FeatureView feature;
  double max_norm, norm_type;
  double* scales;
};

// Works on the row over its largest value, so nothing overflows. Only finite rows are clipped.
__device__ double ScaleOf(const ClipJob& job, const Team& team, int64_t row) {
  const Matrix& table = job.feature.table;
  const double p = job.norm_type;
  float largest = 0;
  for (int column = team.first_column(); column < table.width; column += team.column_step()) {
    const Quad<float> quad = LoadValues(table, row, column);
    EMBAG_EACH_OF_QUAD(k) {
      largest = quad.at[k] == quad.at[k] ? fmaxf(largest, fabsf(quad.at[k])) : INFINITY;
    }
  }
  largest = team.Max(largest);
  if (largest == 0 || largest == INFINITY) return 1;
  double limit = job.max_norm;  // on `largest`
  if (p != INFINITY) {
    double powers = 0;
    for (int column = team.first_column(); column < table.width; column += team.column_step()) {
      const Quad<float> quad = LoadValues(table, row, column);
      EMBAG_EACH_OF_QUAD(k) {
        const double unit = fabsf(quad.at[k]) / static_cast<double>(largest);
        powers += p == 2 ? unit * unit : p == 1 ? unit : pow(unit, p);
      }
    }
    limit /= Power(team.Sum(powers), 1 / p);
  }
  return largest <= limit ? 1 : limit / largest;
}

__global__ void __launch_bounds__(kBlock) FindClipScales(const ClipJob* jobs) {
  const ClipJob& job = jobs[blockIdx.y];
  const FeatureView& feature = job.feature;
  const Team team(LanesFor(feature.table.width));
  for (int64_t i = team.first_item(); i < feature.ids.size; i += team.item_step()) {
    const int64_t id = feature.Id(i);
    if (feature.Kind(id) != IdKind::kKept) continue;
    const double scale = ScaleOf(job, team, id);
    if (team.lane() == 0) job.scales[i] = scale;
  }
}

}  // namespace

std::vector<FeatureView> ClippedFeatures(const Batch<float>& batch, const Stream& stream) {
  std::vector<FeatureView> views;
  std::vector<ClipJob> jobs;
  for (const Feature<float>& feature : batch.features) {
    const Table& table = batch.tables[feature.table];
    FeatureView& view = views.emplace_back(feature, table);
    if (!table.clips()) continue;
    jobs.push_back({view, table.max_norm, table.norm_type, stream.New<double>(feature.ids.size)});
    view.clip_scales = jobs.back().scales;
  }
  Jobs(std::move(jobs), stream).Launch(FindClipScales, [](const ClipJob& job) {
    return job.feature.ids.size * LanesFor(job.feature.table.width);
  });
  return views;
}

}  // namespace embag::gpu
