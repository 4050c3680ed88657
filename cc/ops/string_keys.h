// Turns strings into keys, as tf_embag/keys/hashing.py does in stock ops.
#pragma once

#include <algorithm>
#include <vector>

#include "cc/core/combiners.h"
#include "cc/core/threads.h"
#include "tensorflow/core/platform/tstring.h"

// FarmHash, which TensorFlow's library exports, and its Fingerprint op calls. Its header is not on
// the include path of TensorFlow's wheels.
namespace util {
uint64_t Fingerprint64(const char* text, size_t length);
}

namespace embag {

struct StringKeys {
  const tensorflow::tstring* strings;
  int64_t* keys;
  int64_t size;
};

// The empty string becomes kNoId, and no other string does.
inline int64_t KeyOf(const tensorflow::tstring& text) {
  constexpr int64_t kNotNoId = 0x5BD1E9955BD1E995;
  if (text.empty()) return kNoId;
  const int64_t key = ::util::Fingerprint64(text.data(), text.size());
  return key == kNoId ? kNotNoId : key;
}

inline void EncodeStrings(const std::vector<StringKeys>& lists, const Threads& threads) {
  constexpr int64_t kTaskStrings = 4096;
  constexpr int64_t kBytesForAString = 64;  // what a fingerprint is worth in memory traffic
  std::vector<StringKeys> tasks;
  int64_t count = 0;
  for (const StringKeys& list : lists) {
    count += list.size;
    for (int64_t at = 0; at < list.size; at += kTaskStrings) {
      tasks.push_back({list.strings + at, list.keys + at, std::min(kTaskStrings, list.size - at)});
    }
  }
  threads.Run(tasks.size(), threads.WorkersFor(count * kBytesForAString), [&](int64_t t, int) {
    std::transform(tasks[t].strings, tasks[t].strings + tasks[t].size, tasks[t].keys, KeyOf);
  });
}

}  // namespace embag
