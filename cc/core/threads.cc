#include "cc/core/threads.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

namespace embag {
namespace {

// About 25 microseconds of one core's memory traffic, which is what waking a thread costs.
constexpr int64_t kBytesForAWorker = 256 << 10;

struct Progress {
  alignas(64) std::atomic<int64_t> claimed{0};
  alignas(64) std::atomic<int64_t> finished{0};
};

void Work(Progress& progress, int64_t tasks, int worker, const Threads::Body* body) {
  int64_t done = 0;
  for (int64_t task; (task = progress.claimed.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
    (*body)(task, worker);
    ++done;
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
    schedule_([=, body = &body] { Work(*progress, tasks, worker, body); });
  }
  Work(*progress, tasks, 0, &body);
  while (progress->finished.load(std::memory_order_acquire) < tasks) std::this_thread::yield();
}

}  // namespace embag
