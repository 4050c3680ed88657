#include "cc/core/huge_pages.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <string>
#include <unordered_map>

namespace embag {
namespace {

constexpr int kAdviseHugePage = 14;
constexpr int kAdviseCollapse = 25;  // Linux 6.1; older headers lack it, and older kernels refuse

bool Allowed() {
  static const bool allowed = [] {
    const char* const setting = std::getenv("TF_EMBAG_HUGE_PAGES");
    std::string policy;
    std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), policy);
    // The kernel would collapse pages even under "never".
    return !(setting && std::string(setting) == "0") && !policy.empty() &&
           policy.find("[never]") == std::string::npos;
  }();
  return allowed;
}

void Advise(void* memory, size_t bytes, int advice) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (start + bytes) / kHugePage * kHugePage;
  if (first < end && Allowed()) madvise(reinterpret_cast<void*>(first), end - first, advice);
}

bool IsSecondUse(const void* owner, const void* memory) {
  struct Seen {
    const void* memory;
    int64_t uses;
  };
  constexpr size_t kMostOwners = 1 << 16;  // owners never say that they are gone
  static std::mutex mutex;
  static auto& owners = *new std::unordered_map<const void*, Seen>;
  const std::lock_guard<std::mutex> lock(mutex);
  if (owners.size() > kMostOwners) owners.clear();
  Seen& seen = owners[owner];
  if (seen.memory != memory) seen = {memory, 0};
  return ++seen.uses == 2;
}

}  // namespace

void AskForHugePages(void* memory, size_t bytes) { Advise(memory, bytes, kAdviseHugePage); }

void KeepOnHugePages(const void* owner, void* memory, size_t bytes) {
  if (bytes < 2 * kHugePage || !IsSecondUse(owner, memory)) return;
  Advise(memory, bytes, kAdviseHugePage);
  Advise(memory, bytes, kAdviseCollapse);
}

}  // namespace embag
