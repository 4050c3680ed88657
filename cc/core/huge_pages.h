// Huge pages spare a lookup the TLB miss that each random row would otherwise cost. All of this is
// advice, on Linux alone, and TF_EMBAG_HUGE_PAGES=0 or the system's "never" turns it off.
#pragma once

#include <cstddef>

namespace embag {

constexpr size_t kHugePage = size_t{2} << 20;

// For memory that has not been touched yet.
void AskForHugePages(void* memory, size_t bytes);

// For a live table, on each use. Moving it costs about a second for each gigabyte, so that is done
// once `owner` is seen to keep its memory: a variable that is reassigned at every step never pays.
void KeepOnHugePages(const void* owner, void* memory, size_t bytes);

}  // namespace embag
