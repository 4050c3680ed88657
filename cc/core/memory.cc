#include "cc/core/memory.h"

#include <cstdlib>
#include <deque>
#include <mutex>

#include "cc/core/huge_pages.h"

namespace embag {
namespace {

constexpr size_t kHeader = 64;  // holds the block's size, and keeps the alignment
constexpr size_t kMostKept = size_t{256} << 20;
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kSmallestKept = SIZE_MAX;  // reuse would hide overruns
#else
constexpr size_t kSmallestKept = 32 << 10;  // malloc reuses smaller blocks well
#endif

size_t& SizeOf(void* block) { return *static_cast<size_t*>(block); }

// Four sizes for each doubling, so that batches of slightly different sizes share blocks.
size_t RoundUp(size_t bytes) {
  const size_t step = size_t{1} << (61 - __builtin_clzll(bytes));
  return (bytes + step - 1) / step * step;
}

class Spares {
 public:
  static Spares& Get() {
    static Spares* const spares = new Spares;  // never destroyed: tensors outlive main
    return *spares;
  }

  void* Take(size_t size) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (size_t i = blocks_.size(); i-- > 0;) {  // the newest is likeliest to be in cache
      if (blocks_[i].size != size) continue;
      void* const block = blocks_[i].memory;
      blocks_.erase(blocks_.begin() + i);
      bytes_ -= size;
      return block;
    }
    return nullptr;
  }

  void Keep(void* block) {
    const std::lock_guard<std::mutex> lock(mutex_);
    blocks_.push_back({block, SizeOf(block)});
    for (bytes_ += SizeOf(block); bytes_ > kMostKept; blocks_.pop_front()) {
      bytes_ -= blocks_.front().size;
      std::free(blocks_.front().memory);
    }
  }

 private:
  struct Block {
    void* memory;
    size_t size;
  };
  std::mutex mutex_;
  std::deque<Block> blocks_;
  size_t bytes_ = 0;
};

bool IsKept(size_t size) { return size >= kSmallestKept && size <= kMostKept; }

}  // namespace

void* Allocate(size_t bytes) {
  if (bytes > SIZE_MAX / 2) return nullptr;
  const size_t size = IsKept(bytes + kHeader) ? RoundUp(bytes + kHeader) : bytes + kHeader;
  void* block = IsKept(size) ? Spares::Get().Take(size) : nullptr;
  if (!block) {
    if (posix_memalign(&block, size < kHugePage ? kHeader : kHugePage, size)) return nullptr;
    AskForHugePages(block, size);
    SizeOf(block) = size;
  }
  return static_cast<char*>(block) + kHeader;
}

void Release(void* memory) {
  if (!memory) return;
  void* const block = static_cast<char*>(memory) - kHeader;
  IsKept(SizeOf(block)) ? Spares::Get().Keep(block) : std::free(block);
}

}  // namespace embag
