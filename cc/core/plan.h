// Divides bags into tasks by their ids. The cuts depend on the data alone, so the order of the
// additions, and with it the bits, is the same for any number of threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace embag {

// The most ids, and the most bags, in a task: tens of microseconds of work, with scratch that fits
// the first-level cache.
constexpr int64_t kTaskSize = 1024;

// Whole bags, or one piece of a long bag.
struct Task {
  int owner;  // the feature or table that the bags belong to
  int64_t first_bag, end_bag;
  int64_t begin, end;  // of the ids
  int64_t piece;       // its number among all pieces, or -1 for whole bags
  int64_t partial;     // for a piece, where its row of partial results starts
};

struct LongBag {
  int owner;
  int64_t bag;
  int64_t first_piece, pieces;
  int64_t partial;  // of the first piece; the others follow
};

struct Plan {
  std::vector<Task> tasks;
  std::vector<LongBag> long_bags;
  int64_t pieces = 0;
  int64_t partials = 0;  // the number of values in all pieces' rows
  int64_t bytes = 0;     // roughly what the tasks move
  int64_t widest = 0;

  void Add(int owner, const int64_t* splits, int64_t bags, int64_t width) {
    bytes += (splits[bags] + bags) * (4 * width + 64);
    widest = std::max(widest, width);
    for (int64_t bag = 0, end; bag < bags; bag = end) {
      const int64_t* const limit = splits + std::min(bags, bag + kTaskSize) + 1;
      end = std::upper_bound(splits + bag, limit, splits[bag] + kTaskSize) - splits - 1;
      if (end > bag) {
        tasks.push_back({owner, bag, end, splits[bag], splits[end], -1, 0});
        continue;
      }
      ++end;
      long_bags.push_back({owner, bag, pieces, 0, partials});
      for (int64_t begin = splits[bag]; begin < splits[end]; begin += kTaskSize) {
        const int64_t stop = std::min(begin + kTaskSize, splits[end]);
        tasks.push_back({owner, bag, end, begin, stop, pieces++, partials});
        partials += width;
        ++long_bags.back().pieces;
      }
    }
  }
};

}  // namespace embag
