#include "cc/core/id_forms.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "cc/core/checks.h"
#include "cc/core/columns.h"
#include "cc/core/prefetch.h"

namespace embag {
namespace {

// The bags in a block of a joined batch: with their ids, they stay in the second-level cache while
// one column after another is copied out.
constexpr int64_t kBlockBags = 4096;
constexpr int64_t kMostPrefetched = 256 << 10;  // half of that cache
constexpr int64_t kBytesForAnId = 32;  // what copying an id or a split is worth in memory traffic

// As NumPy prints a vector.
std::string ListText(const int64_t* values, size_t size) {
  std::string text;
  for (size_t i = 0; i < size; ++i) text += Text(i ? " " : "", values[i]);
  return "[" + text + "]";
}

Error CountBags(std::string_view feature, const std::vector<int64_t>& shape, int64_t* count) {
  double product = 1;  // int64 could wrap
  bool negative = false;
  for (const int64_t size : shape) product = size ? product * size : 0, negative |= size < 0;
  if (negative || product > kMaxBags) {
    return Text("Feature '", feature, "' has the batch shape ",
                ListText(shape.data(), shape.size()), ", but a call takes 0 to ", kMaxBags,
                " bags. Correct the shape, or use smaller batches.");
  }
  *count = product;
  return {};
}

Error CheckOneValueEach(const char* subject, std::string_view feature, const Layout& layout) {
  if (layout.entries == layout.size) return {};
  return Text(subject, " '", feature, "' has ", layout.entries, " sample indices for ", layout.size,
              " values; it needs one for each.");
}

bool Equal(Ids a, Ids b) {
  if (a.size != b.size) return false;
  bool equal = true;
  if (a.data == b.data && a.wide == b.wide) return equal;
  a.Visit([&](const auto* x) {
    b.Visit([&](const auto* y) { equal = std::equal(x, x + a.size, y); });
  });
  return equal;
}

// Whether the weights have the ids' layout, but for a sparse tensor's indices.
bool WeightsFit(const IdTensor& input) {
  if (!input.weights_layout) return true;
  const Layout &a = input.layout, &b = *input.weights_layout;
  return a.size == b.size && a.shape == b.shape && Equal(a.splits, b.splits) &&
         Equal(a.example_splits, b.example_splits);
}

Buffer<int64_t> Widened(Ids values, int64_t spare = 0) {
  Buffer<int64_t> wide(values.size + spare);
  values.Visit([&](const auto* from) { std::copy_n(from, values.size, wide.get()); });
  return wide;
}

void FillEvenSplits(int64_t* splits, int64_t bags, int64_t length) {
  for (int64_t bag = 0; bag <= bags; ++bag) splits[bag] = bag * length;
}

// Whether the splits are 0, 1, 2 and so on. It stops soon after the first that is not.
bool CountUp(Ids splits, const Threads& threads) {
  std::atomic<bool> all{true};
  const int64_t blocks = (splits.size + kBlockBags - 1) / kBlockBags;
  threads.Run(blocks, threads.WorkersFor(splits.size * sizeof(int64_t)), [&](int64_t block, int) {
    if (!all) return;
    const int64_t begin = block * kBlockBags, end = std::min(begin + kBlockBags, splits.size);
    int64_t differences = 0;
    splits.Visit([&](const auto* values) {
      for (int64_t i = begin; i < end; ++i) differences |= values[i] ^ i;
    });
    if (differences) all = false;
  });
  return all;
}

// A sparse tensor's entries in order of their indices, and ties as given; null if they come so.
Buffer<int64_t> ReadingOrder(const Layout& layout) {
  const auto before = [indices = layout.indices, rank = layout.shape.size()](int64_t a, int64_t b) {
    const int64_t *const x = indices + a * rank, *const y = indices + b * rank;
    return std::lexicographical_compare(x, x + rank, y, y + rank);
  };
  int64_t sorted = 1;
  while (sorted < layout.entries && !before(sorted, sorted - 1)) ++sorted;
  if (sorted >= layout.entries) return {};
  Buffer<int64_t> order(layout.entries);
  std::iota(order.get(), order.get() + layout.entries, 0);
  std::stable_sort(order.get(), order.get() + layout.entries, before);
  return order;
}

int64_t EntryAt(const int64_t* order, int64_t i) { return order ? order[i] : i; }

}  // namespace

BagReader::BagReader(std::vector<IdTensor> inputs, std::vector<Selection> features,
                     bool always_positions)
    : inputs_(std::move(inputs)),
      features_(std::move(features)),
      always_positions_(always_positions),
      bags_(features_.size()),
      copies_(features_.size()) {
  std::vector<int> numbers(inputs_.size(), -1);
  for (size_t f = 0; f < features_.size(); ++f) {
    const int input = features_[f].input;
    if (!inputs_[input].joined_features) continue;
    if (numbers[input] < 0) numbers[input] = joined_.size(), joined_.emplace_back().input = input;
    joined_[numbers[input]].features.push_back(f);
  }
}

Error BagReader::Measure(const Threads& threads) {
  for (size_t f = 0; f < features_.size(); ++f) {
    if (inputs_[features_[f].input].joined_features) continue;
    if (Error error = MeasureFeature(f)) return error;
  }
  for (Joined& joined : joined_) {
    if (Error error = MeasureJoined(joined, threads)) return error;
  }
  return {};
}

Error BagReader::WeightsDiffer(int f) const {
  return Text("The weights of feature '", name(f), "' must have the form and layout of its ids, ",
              "but their bags differ in number or in length.");
}

Error BagReader::MeasureFeature(int f) {
  const IdTensor& input = inputs_[features_[f].input];
  const Layout& layout = input.layout;
  FeatureBags& bags = bags_[f];
  bags.ids = input.ids;
  if (input.form == Form::kRagged || input.form == Form::kOffsets) {
    bags.batch_shape = {layout.splits.size - (input.form == Form::kRagged)};
    if (bags.batch_shape[0] < 0) return CheckSplits(name(f), nullptr, -1, 0);
  } else {
    if (layout.shape.empty()) {
      return Text("Feature '", name(f), "' is a scalar; ids need at least one axis.");
    }
    const bool one_id_each = input.form == Form::kDense && layout.shape.size() == 1;
    bags.batch_shape.assign(layout.shape.begin(), layout.shape.end() - !one_id_each);
  }
  if (Error error = CountBags(name(f), bags.batch_shape, &bags.count)) return error;
  if (input.form == Form::kSparse) {
    if (Error error = CheckOneValueEach("Feature", name(f), layout)) return error;
    const Layout& of_weights = input.weights_layout ? *input.weights_layout : layout;
    if (Error error = CheckOneValueEach("A sparse tensor of feature", name(f), of_weights)) {
      return error;
    }
  }
  return WeightsFit(input) ? Error() : WeightsDiffer(f);
}

Error BagReader::MeasureJoined(Joined& joined, const Threads& threads) {
  const IdTensor& input = inputs_[joined.input];
  const Layout& layout = input.layout;
  const int64_t columns = input.joined_features;
  const int first = joined.features[0];
  if (input.form == Form::kDense) {
    const std::vector<int64_t>& shape = layout.shape;
    if (shape.size() < 2 || shape.size() > 3 || shape[1] != columns) {
      return Text("A dense joined batch must be [batch, ", columns, "] or [batch, ", columns,
                  ", bag]; got the shape ", ListText(shape.data(), shape.size()), ".");
    }
    joined.examples = shape[0], joined.length = shape.size() == 3 ? shape[2] : 1;
  } else {
    const Ids examples = layout.example_splits;
    const int64_t bags = layout.splits.size - 1;
    joined.examples = examples.size - 1;
    if (bags < 0 || joined.examples < 0) return CheckSplits(name(first), nullptr, -1, 0);
    if (examples[0] != 0 || examples[joined.examples] != bags) {
      return Text(
          "The outer row splits of the joined batch must run from 0 to its number of bags, ", bags,
          "; got ", examples[0], " to ", examples[joined.examples], ".");
    }
    for (int64_t e = 0; e < joined.examples; ++e) {
      const int64_t count = static_cast<uint64_t>(examples[e + 1]) - examples[e];
      if (count == columns && examples[e + 1] <= bags) continue;
      return Text("Example ", e, " of the joined batch has ", count, " bags, but it needs one for ",
                  "each of the ", columns, " features. Give a feature without ids an empty bag.");
    }
  }
  if (!WeightsFit(input)) return WeightsDiffer(first);
  // One id in each bag, as most ranking models have, is the dense form under another name.
  const bool one_each = layout.splits.size == input.ids.size + 1 && CountUp(layout.splits, threads);
  if (one_each) joined.length = 1;
  for (const int f : joined.features) {
    bags_[f].batch_shape = {joined.examples};
    if (Error error = CountBags(name(f), bags_[f].batch_shape, &bags_[f].count)) return error;
    bags_[f].ids.size = joined.examples * joined.length;
  }
  joined.block_size = std::max<int64_t>(kBlockBags / columns, 16);
  joined.blocks = (joined.examples + joined.block_size - 1) / joined.block_size;
  return input.form == Form::kDense || one_each ? Error() : CountJoinedIds(joined, threads);
}

Error BagReader::CountJoinedIds(Joined& joined, const Threads& threads) {
  const IdTensor& input = inputs_[joined.input];
  const int64_t columns = input.joined_features, bags = joined.examples * columns;
  const Ids given = input.layout.splits;
  if (!given.wide) joined.wide_splits = Widened(given);
  const int64_t* const splits = joined.splits =
      given.wide ? static_cast<const int64_t*>(given.data) : joined.wide_splits.get();

  std::atomic<bool> good{splits[0] == 0 && splits[bags] == input.ids.size};
  int64_t* const starts = (joined.starts = Buffer<int64_t>((joined.blocks + 1) * columns)).get();
  std::fill_n(starts, (joined.blocks + 1) * columns, 0);
  threads.Run(joined.blocks, threads.WorkersFor(bags * sizeof(int64_t)), [&](int64_t block, int) {
    // Unsigned, since bad splits may wrap.
    auto* __restrict const counts = reinterpret_cast<uint64_t*>(starts + (block + 1) * columns);
    const int64_t end = std::min((block + 1) * joined.block_size, joined.examples);
    uint64_t signs = 0;
    for (int64_t e = block * joined.block_size, width = columns; e < end; ++e) {
      const auto* __restrict const own = reinterpret_cast<const uint64_t*>(splits + e * width);
      for (int64_t c = 0; c < width; ++c) {
        const uint64_t length = own[c + 1] - own[c];
        counts[c] += length, signs |= length | own[c + 1];
      }
    }
    if (signs >> 63) good = false;
  });
  if (!good) {  // the feature to name is the one whose bag ends at the first bad split
    int64_t bag = 0;
    while (splits[0] == 0 && bag + 1 < bags && splits[bag] <= splits[bag + 1] &&
           splits[bag + 1] <= input.ids.size) {
      ++bag;
    }
    int named = joined.features[0];
    for (const int f : joined.features) named = features_[f].column == bag % columns ? f : named;
    return CheckSplits(name(named), splits, bags, input.ids.size);
  }
  for (int64_t i = 0; i < joined.blocks * columns; ++i) starts[i + columns] += starts[i];
  for (const int f : joined.features) {
    bags_[f].ids.size = starts[joined.blocks * columns + features_[f].column];
  }
  return {};
}

Error BagReader::Read(const Threads& threads) {
  for (Joined& joined : joined_) ReadJoined(joined, threads);
  int64_t work = 0;
  for (size_t f = 0; f < features_.size(); ++f) {
    const IdTensor& input = inputs_[features_[f].input];
    const bool reads_ids = input.form == Form::kSparse || features_[f].max_length >= 0;
    work += (reads_ids ? bags_[f].ids.size * kBytesForAnId : 0) +
            (input.joined_features ? 0 : bags_[f].count * sizeof(int64_t));
  }
  std::vector<Error> errors(features_.size());
  std::atomic<bool> out_of_memory{false};
  threads.Run(features_.size(), threads.WorkersFor(work), [&](int64_t f, int) {
    try {
      errors[f] = ReadFeature(f);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
  for (const Error& error : errors) {
    if (error) return error;
  }
  return {};
}

Error BagReader::ReadFeature(int f) {
  const IdTensor& input = inputs_[features_[f].input];
  FeatureBags& bags = bags_[f];
  Buffer<int64_t>& own_splits = copies_[f].splits;
  if (input.form == Form::kSparse) {
    if (Error error = ReadSparse(f)) return error;
  } else if (input.joined_features) {
    // ReadJoined has made its bags.
  } else if (input.form == Form::kDense) {
    bags.splits = (own_splits = Buffer<int64_t>(bags.count + 1)).get();
    FillEvenSplits(own_splits.get(), bags.count, bags.count ? bags.ids.size / bags.count : 0);
  } else {
    const Ids given = input.layout.splits;
    bags.splits = static_cast<const int64_t*>(given.data);
    if (input.form == Form::kOffsets || !given.wide) {
      bags.splits = (own_splits = Widened(given, 1)).get();
      own_splits[given.size] = bags.ids.size;
    }
    if (Error error = CheckSplits(name(f), bags.splits, bags.count, bags.ids.size)) return error;
  }
  bags.firsts = bags.splits;
  if (features_[f].max_length >= 0) Truncate(f);
  return {};
}

void BagReader::Truncate(int f) {
  const Selection& feature = features_[f];
  FeatureBags& bags = bags_[f];
  Buffer<int64_t>&ids = copies_[f].ids, &firsts = copies_[f].firsts;
  const auto is_padding = [&](int64_t id) { return id == kNoId || id == feature.padding; };
  if (feature.keep_last) bags.firsts = (firsts = Buffer<int64_t>(bags.count)).get();
  for (int64_t bag = 0; bag < bags.count; ++bag) {
    const int64_t begin = bags.splits[bag];
    int64_t end = bags.splits[bag + 1];
    if (feature.keep_last) {
      while (end > begin && is_padding(bags.ids[end - 1])) --end;
      firsts[bag] = std::max(begin, end - feature.max_length);
    }
    if (end - begin <= feature.max_length) continue;
    if (!ids.get()) bags.ids = {(ids = Widened(bags.ids)).get(), bags.ids.size};
    std::fill(&ids[begin], ids.get() + bags.firsts[bag], kNoId);
    std::fill(ids.get() + bags.firsts[bag] + feature.max_length, ids.get() + end, kNoId);
  }
}

std::vector<int64_t> BagReader::ShapeOfIds(size_t f) const {
  const IdTensor& input = inputs_[features_[f].input];
  if (input.form != Form::kDense) return {bags_[f].ids.size};
  std::vector<int64_t> shape = input.layout.shape;
  if (input.joined_features) shape.erase(shape.begin() + 1);
  return shape;
}

Error BagReader::ReadSparse(int f) {
  const IdTensor& input = inputs_[features_[f].input];
  const Layout& layout = input.layout;
  const int64_t rank = layout.shape.size(), count = layout.entries;
  const int64_t* const shape = layout.shape.data();
  FeatureBags& bags = bags_[f];
  Copies& own = copies_[f];

  int64_t* const splits = (own.splits = Buffer<int64_t>(bags.count + 1)).get();
  std::fill_n(splits, bags.count + 1, 0);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t* const index = layout.indices + i * rank;
    uint64_t bag = 0;
    bool outside = false;
    for (int64_t axis = 0; axis < rank; ++axis) {
      outside |= index[axis] < 0 || index[axis] >= shape[axis];
      if (axis + 1 < rank) bag = bag * shape[axis] + index[axis];
    }
    if (outside) {
      return Text("Feature '", name(f), "' has the index ", ListText(index, rank), " at position ",
                  i, ", which is outside its shape. Correct the indices or the shape.");
    }
    ++splits[bag + 1];
  }
  std::partial_sum(splits, splits + bags.count + 1, splits);
  bags.splits = splits;

  const int64_t* const order = (own.positions = ReadingOrder(layout)).get();
  bags.positions = bags.weight_positions = order;
  if (order) {
    bags.ids = {(own.ids = Buffer<int64_t>(count)).get(), count};
    for (int64_t i = 0; i < count; ++i) own.ids[i] = input.ids[order[i]];
  }

  if (!input.weights_layout) return {};
  const int64_t* const other = input.weights_layout->indices;
  if (Equal({layout.indices, count * rank}, {other, count * rank})) return {};
  bags.weight_positions = (own.weight_positions = ReadingOrder(*input.weights_layout)).get();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t* const index = layout.indices + EntryAt(order, i) * rank;
    if (std::equal(index, index + rank, other + EntryAt(bags.weight_positions, i) * rank)) continue;
    return WeightsDiffer(f);
  }
  return {};
}

void BagReader::ReadJoined(Joined& joined, const Threads& threads) {
  const IdTensor& input = inputs_[joined.input];
  const int64_t columns = input.joined_features, examples = joined.examples;
  const int64_t count = joined.features.size(), length = joined.length;
  const bool dense = !joined.splits, with_positions = always_positions_ || input.weights_layout;

  std::vector<int64_t> firsts = {0};  // of each feature's ids
  for (const int f : joined.features) firsts.push_back(firsts.back() + bags_[f].ids.size);
  Copies& own = joined.copies;
  own.ids = Buffer<int64_t>(firsts.back());
  own.splits = Buffer<int64_t>((dense ? 1 : count) * (examples + 1));
  if (with_positions) own.positions = Buffer<int64_t>(firsts.back());
  if (dense) FillEvenSplits(own.splits.get(), examples, length);
  for (int64_t k = 0; k < count; ++k) {
    FeatureBags& bags = bags_[joined.features[k]];
    int64_t* const splits = &own.splits[dense ? 0 : k * (examples + 1)];
    splits[examples] = bags.ids.size;
    bags.splits = splits;
    bags.ids = {own.ids.get() + firsts[k], bags.ids.size};
    if (with_positions) bags.positions = bags.weight_positions = own.positions.get() + firsts[k];
  }

  const int workers = threads.WorkersFor((firsts.back() + count * examples) * kBytesForAnId);
  threads.Run(joined.blocks, workers, [&](int64_t block, int) {
    const int64_t first = block * joined.block_size;
    const int64_t last = std::min(first + joined.block_size, examples);
    input.ids.Visit([&](const auto* from) {  // in order, which is faster than column by column
      const int64_t begin = dense ? first * columns * length : joined.splits[first * columns];
      const int64_t end = dense ? last * columns * length : joined.splits[last * columns];
      Prefetch(from + begin, std::min<int64_t>((end - begin) * sizeof *from, kMostPrefetched));
      if (!dense)
        Prefetch(joined.splits + first * columns, (last - first) * columns * sizeof(int64_t));
    });
    for (int64_t k = 0; k < count; ++k) {
      const int64_t column = features_[joined.features[k]].column;
      int64_t* const ids = own.ids.get() + firsts[k];
      const int64_t bag = first * columns + column, bags = last - first;
      int64_t* const splits = &own.splits[(dense ? 0 : k * (examples + 1)) + first];
      int64_t at = dense ? first * length : joined.starts[block * columns + column];
      input.ids.Visit([&](const auto* from) {
        if (dense)
          return CopyEvenColumn(from + bag * length, columns * length, bags, length, ids + at);
        const int64_t end = joined.starts[(block + 1) * columns + column];
        CopyColumn(Column{from, input.ids.size, joined.splits + bag, columns, bags}, at, end, ids,
                   splits);
      });
      if (!with_positions) continue;
      int64_t* const positions = own.positions.get() + firsts[k];
      for (int64_t b = bag; b < last * columns; b += columns) {
        const int64_t end = dense ? (b + 1) * length : joined.splits[b + 1];
        for (int64_t i = dense ? b * length : joined.splits[b]; i < end; ++i) positions[at++] = i;
      }
    }
  });
}

}  // namespace embag
