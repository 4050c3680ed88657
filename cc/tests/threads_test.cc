#include <atomic>

#include "cc/tests/harness.h"

namespace embag {
namespace {

TEST(EachTaskRunsOnceAndNoTwoShareAWorker) {
  const TestThreads threads(4);
  std::vector<int> runs(5000);
  std::atomic<int> inside[4] = {};
  std::atomic<bool> shared{false};
  threads.Run(runs.size(), 4, [&](int64_t task, int worker) {
    if (inside[worker]++) shared = true;
    ++runs[task];
    --inside[worker];
  });
  CHECK(runs == std::vector<int>(5000, 1) && !shared);
}

TEST(ABusyPoolDelaysNothingAndItsLateHelpersFindNoTask) {
  std::vector<std::function<void()>> queued;
  int runs = 0;
  Threads(3, [&](std::function<void()> work) {
    queued.push_back(std::move(work));
  }).Run(10, 3, [&](int64_t, int) { ++runs; });
  CHECK(runs == 10 && !queued.empty());
  for (const auto& work : queued) work();
  CHECK(runs == 10);
}

}  // namespace
}  // namespace embag
