#include "cc/core/threads.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

namespace embag {
namespace {

// About 25 microseconds of one core's memory traffic, which is what waking a thread costs.
constexpr int64_t kBytesForAWorker = 256 << 10;
constexpr int64_t kLongestClaim = 16;

struct Progress {
  alignas(64) std::atomic<int64_t> claimed{0};
  alignas(64) std::atomic<int64_t> finished{0};
};

// A worker claims consecutive tasks, since each prefetches for the next. Towards the end it claims
// fewer, so that all workers finish together.
void Work(Progress& progress, int64_t tasks, int workers, int worker, const Threads::Body* body) {
  int64_t done = 0;
  for (int64_t task = progress.claimed.load(std::memory_order_relaxed);;) {
    const int64_t count = std::clamp<int64_t>((tasks - task) / (4 * workers), 1, kLongestClaim);
    task = progress.claimed.fetch_add(count, std::memory_order_relaxed);
    if (task >= tasks) break;
    for (const int64_t end = std::min(task + count, tasks); task < end; ++task, ++done) {
      (*body)(task, worker);
    }
  }
  progress.finished.fetch_add(done, std::memory_order_release);
}

}  // namespace

int Threads::WorkersFor(int64_t bytes) const {
  return std::clamp<int64_t>(bytes / kBytesForAWorker, 1, std::max(count_, 1));
}

void Threads::Run(int64_t tasks, int workers, const Body& body) const {
  if (tasks <= 1 || workers <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  // The caller waits for tasks and not for helpers, so a busy pool delays nothing. A helper that
  // starts late finds no task left, and touches only `progress`.
  const auto progress = std::make_shared<Progress>();
  for (int worker = 1; worker < std::min<int64_t>(workers, tasks); ++worker) {
    schedule_([=, body = &body] { Work(*progress, tasks, workers, worker, body); });
  }
  Work(*progress, tasks, workers, 0, &body);
  while (progress->finished.load(std::memory_order_acquire) < tasks) std::this_thread::yield();
}

}  // namespace embag
