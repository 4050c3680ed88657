// A test runner small enough that the core's tests need nothing but a compiler.
#pragma once

#include <cmath>
#include <cstring>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "cc/core/checks.h"
#include "cc/core/threads.h"

#define TEST(name)                                         \
  static void name();                                      \
  static const bool name##_added = AddTest(#name, (name)); \
  static void name()

// Ends the test unless the condition holds. The arguments after it are printed.
#define CHECK(condition, ...)                                           \
  if (!(condition)) throw Failure {                                     \
      Text(__FILE__, ":", __LINE__, ": " #condition " ", ##__VA_ARGS__) \
    }

namespace embag {

struct Failure {
  std::string message;
};

bool AddTest(const char* name, void (*body)());

// Names the case that the test is on, for its failure.
void SetCase(std::string description);

// Adds to a digest that is printed last, and that every instruction set must share.
void Digest(const void* data, size_t bytes);

template <typename T>
void Digest(const std::vector<T>& values) {
  Digest(values.data(), values.size() * sizeof(T));
}

template <typename T>
bool SameBits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() && (a.empty() || !memcmp(a.data(), b.data(), a.size() * sizeof(T)));
}

// Gives each piece of work a thread of its own.
class TestThreads : public Threads {
 public:
  explicit TestThreads(int count)
      : Threads(count, [this](std::function<void()> work) {
          const std::lock_guard<std::mutex> lock(mutex_);
          started_.emplace_back(std::move(work));
        }) {}

  ~TestThreads() {
    for (std::thread& thread : started_) thread.join();
  }

  size_t started() const { return started_.size(); }

 private:
  std::mutex mutex_;
  std::vector<std::thread> started_;
};

}  // namespace embag
