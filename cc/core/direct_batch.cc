#include "cc/core/direct_batch.h"

#include <algorithm>
#include <numeric>

#include "cc/core/checks.h"
#include "cc/core/weight_gradients.h"

namespace embag {
namespace {

int64_t WeightPosition(const FeatureBags& bags, int64_t position) {
  return bags.weight_positions ? bags.weight_positions[position] : position;
}

// Adding to 0 would lose the sign of -0.
template <typename A>
void AddTo(A& total, A term) {
  total = total == 0 ? term : total + term;
}

}  // namespace

template <typename A>
DirectBatch<A>::DirectBatch(BagReader reader, std::vector<Table> tables, bool concatenate)
    : batch{std::move(tables), {}}, reader_(std::move(reader)), concatenate_(concatenate) {}

template <typename A>
Error DirectBatch<A>::Read(std::vector<Pooling<A>> features, const Threads& threads) {
  features_ = std::move(features);
  if (Error error = reader_.Measure(threads)) return error;
  for (size_t f = 0; f < features_.size(); ++f) {
    if (Error error = Measure(f)) return error;
  }
  if (Error error = CheckSizes(batch)) return error;
  if (Error error = concatenate_ ? CheckOneRowEach() : Error()) return error;
  if (Error error = reader_.Read(threads)) return error;

  places_.emplace_back();
  copies_.resize(features_.size());
  int64_t moved = 0, most_unpooled = -1;
  for (size_t f = 0; f < features_.size(); ++f) {
    Feature<A>& feature = batch.features[f];
    const int64_t width = batch.tables[feature.table].width, count = feature.ids.size;
    Place next = places_.back();
    next.column += width;
    next.divisors += Divides(feature.combiner) ? feature.bags : 0;
    next.winners += feature.combiner == Combiner::kMax ? feature.bags * width : 0;
    places_.push_back(next);

    feature.ids = reader_[f].ids, feature.splits = reader_[f].splits;
    if (features_[f].unpooled) most_unpooled = std::max(most_unpooled, count);
    if (IsSequence(f)) feature.ids = {(copies_[f].ids = Buffer<int64_t>(count)).get(), count};
    const bool moves_weights = feature.weights && (reader_[f].weight_positions || IsSequence(f));
    if (moves_weights || features_[f].position_weights) {
      feature.weights = (copies_[f].weights = Buffer<A>(count)).get();
    }
    if (IsSequence(f) || copies_[f].weights.get()) moved += count * 2 * sizeof(int64_t);
  }
  one_each_ = Buffer<int64_t>(most_unpooled + 1);
  std::iota(one_each_.get(), one_each_.get() + most_unpooled + 1, 0);
  threads.Run(features_.size(), threads.WorkersFor(moved), [&](int64_t f, int) { Arrange(f); });
  return {};
}

template <typename A>
bool DirectBatch<A>::IsSequence(int f) const {
  return features_[f].unpooled && reader_.max_length(f) >= 0;
}

template <typename A>
Error DirectBatch<A>::Measure(int f) {
  const Pooling<A>& pooling = features_[f];
  Feature<A> feature = {reader_.name(f),  pooling.table,   reader_[f].ids,  nullptr,
                        reader_[f].count, pooling.weights, pooling.combiner};
  std::vector<int64_t>& shape = shapes_.emplace_back(reader_[f].batch_shape);
  if (IsSequence(f)) {
    shape.push_back(reader_.max_length(f));
    if (static_cast<double>(feature.bags) * shape.back() > kMaxIds) {
      return Text("Feature '", feature.name, "' has ", feature.bags, " sequences of ", shape.back(),
                  " places, but a call takes at most ", kMaxIds,
                  " ids. Lower max_length, or use smaller batches.");
    }
    feature.ids.size = feature.bags * shape.back();
  } else if (pooling.unpooled) {
    shape = reader_.ShapeOfIds(f);
  }
  if (pooling.unpooled) feature.bags = feature.ids.size;
  batch.features.push_back(feature);
  return {};
}

template <typename A>
template <typename Visit>
void DirectBatch<A>::ForEachPlace(int f, Visit visit) const {
  const FeatureBags& bags = reader_[f];
  const int64_t length = reader_.max_length(f) < 0 ? bags.ids.size : reader_.max_length(f);
  for (int64_t bag = 0; bag < bags.count; ++bag) {
    const int64_t first = bags.firsts[bag], entry = IsSequence(f) ? bag * length : first;
    const int64_t places = std::min(bags.splits[bag + 1] - first, length);
    for (int64_t place = 0; place < places; ++place) visit(entry + place, first + place, place);
  }
}

template <typename A>
void DirectBatch<A>::Arrange(int f) {
  const Pooling<A>& pooling = features_[f];
  const FeatureBags& bags = reader_[f];
  Feature<A>& feature = batch.features[f];
  if (pooling.unpooled) feature.splits = one_each_.get();
  if (int64_t* const ids = copies_[f].ids.get()) {
    std::fill_n(ids, feature.ids.size, kNoId);
    bags.ids.Visit([&](const auto* from) {
      ForEachPlace(f, [&](int64_t entry, int64_t at, int64_t) { ids[entry] = from[at]; });
    });
  }
  if (A* const weights = copies_[f].weights.get()) {
    std::fill_n(weights, feature.ids.size, A(0));
    ForEachPlace(f, [&](int64_t entry, int64_t at, int64_t place) {
      const A own = pooling.weights ? pooling.weights[WeightPosition(bags, at)] : A(1);
      weights[entry] = pooling.position_weights ? own * pooling.position_weights[place] : own;
    });
  }
}

template <typename A>
Error DirectBatch<A>::CheckOneRowEach() const {
  for (const Feature<A>& feature : batch.features) {
    const Feature<A>& first = batch.features[0];
    if (feature.bags == first.bags) continue;
    return Text("Feature '", feature.name, "' has ", feature.bags, " bags, but feature '",
                first.name, "' has ", first.bags,
                ". With concatenate=True, every feature must give one row for each example.");
  }
  return {};
}

template <typename A>
std::vector<std::vector<int64_t>> DirectBatch<A>::OutputShapes() const {
  if (concatenate_) return {std::vector<int64_t>{batch.features[0].bags, places_.back().column}};
  std::vector<std::vector<int64_t>> shapes;
  for (size_t f = 0; f < batch.features.size(); ++f) {
    shapes.emplace_back(shapes_[f]).push_back(batch.tables[batch.features[f].table].width);
  }
  return shapes;
}

template <typename A>
Error DirectBatch<A>::AddWeightGradients(int f, const Upstream<A>& upstream, A* of_weights,
                                         A* of_positions, const Threads& threads) const {
  Batch<A> alone = {{batch.tables[batch.features[f].table]}, {batch.features[f]}};
  alone.features[0].table = 0;
  const Buffer<A> own(alone.features[0].ids.size);
  if (Error error = WeightGradients(alone, upstream, own.get(), threads)) return error;
  const Pooling<A>& pooling = features_[f];
  ForEachPlace(f, [&](int64_t entry, int64_t at, int64_t place) {
    const int64_t given = WeightPosition(reader_[f], at);
    if (of_weights) {
      const A* const factors = pooling.position_weights;
      AddTo(of_weights[given], factors ? own[entry] * factors[place] : own[entry]);
    }
    if (of_positions && own[entry] != 0) {  // the weight of an id that is left out may be anything
      AddTo(of_positions[place], own[entry] * (pooling.weights ? pooling.weights[given] : A(1)));
    }
  });
  return {};
}

template <typename A>
void DirectBatch<A>::WriteMask(int f, bool* mask) const {
  const Feature<A>& feature = batch.features[f];
  const Table& table = batch.tables[feature.table];
  feature.ids.Visit([&](const auto* ids) {
    for (int64_t i = 0; i < feature.ids.size; ++i) {
      mask[i] = ids[i] >= 0 && ids[i] < table.rows && ids[i] != table.padding;
    }
  });
}

template class DirectBatch<float>;
template class DirectBatch<double>;

}  // namespace embag
