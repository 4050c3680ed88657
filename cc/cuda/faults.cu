#include "cc/core/checks.h"
#include "cc/cuda/faults.cuh"

namespace embag::gpu {

Error Explain(const Faults* faults, const Batch<float>& batch, const Stream& stream) {
  const Faults found = stream.Download(faults, 1)[0];
  if (!found.bad_splits && !found.bad_id) {
    if (found.zero_divisor == Faults::kNowhere) return {};
    return ZeroDivisorAt(batch, found.zero_divisor >> 32, found.zero_divisor & 0xffffffff);
  }
  Batch<float> on_host = batch;
  std::vector<std::vector<char>> copies;
  const auto fetch = [&](const void* data, int64_t bytes) -> const void* {
    return copies.emplace_back(stream.Download(static_cast<const char*>(data), bytes)).data();
  };
  for (Feature<float>& feature : on_host.features) {
    feature.ids.data = fetch(feature.ids.data, feature.ids.size * (feature.ids.wide ? 8 : 4));
    feature.splits = static_cast<const int64_t*>(fetch(feature.splits, (feature.bags + 1) * 8));
  }
  return found.bad_splits ? CheckLayout(on_host) : FindBadId(on_host);
}

}  // namespace embag::gpu
