// Runs numbered tasks on the caller's thread and on a borrowed pool.
#pragma once

#include <cstdint>
#include <functional>

namespace embag {

class Threads {
 public:
  using Schedule = std::function<void(std::function<void()>)>;
  using Body = std::function<void(int64_t task, int worker)>;

  Threads() = default;
  Threads(int count, Schedule schedule) : count_(count), schedule_(std::move(schedule)) {}

  // How many threads, the caller's included, are worth waking to move this many bytes.
  int WorkersFor(int64_t bytes) const;

  // Calls `body`, which must not throw, for each task. No two running calls share a `worker`.
  void Run(int64_t tasks, int workers, const Body& body) const;

 private:
  int count_ = 1;
  Schedule schedule_;
};

}  // namespace embag
