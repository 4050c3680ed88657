// A batch that is read from ids in any form, and where each of its features' results lie.
#pragma once

#include "cc/core/id_forms.h"

namespace embag {

// What a feature needs beyond its Selection.
template <typename A>
struct Pooling {
  int table = 0;
  Combiner combiner = Combiner::kSum;
  const A* weights = nullptr;           // all those of its input, as they were given
  const A* position_weights = nullptr;  // [max_length]: each multiplies the weight in its place
  // Each id is a bag of its own. With a max_length so is each place, which makes a sequence.
  bool unpooled = false;
};

template <typename A>
class DirectBatch {
 public:
  // With `concatenate`, the features' results lie side by side in one matrix.
  DirectBatch(BagReader reader, std::vector<Table> tables, bool concatenate);

  // Checks everything but the ids' values. `features` has an entry for each of the reader's.
  Error Read(std::vector<Pooling<A>> features, const Threads& threads);

  // The shape of the one output, or of each feature's.
  std::vector<std::vector<int64_t>> OutputShapes() const;

  // The lengths of the vectors that hold all the features' divisors, and all their winners.
  int64_t divisor_count() const { return places_.back().divisors; }
  int64_t winner_count() const { return places_.back().winners; }

  // Each feature's Pooled or Upstream, within arrays of the sizes above.
  template <typename View, typename Value, typename Winner>
  std::vector<View> Views(const std::vector<Value*>& outputs, Value* divisors,
                          Winner* winners) const {
    std::vector<View> views;
    for (size_t f = 0; f < batch.features.size(); ++f) {
      const Feature<A>& feature = batch.features[f];
      const Place& place = places_[f];
      views.push_back({!concatenate_  ? outputs[f]
                       : feature.bags ? outputs[0] + place.column
                                      : nullptr,
                       Divides(feature.combiner) ? divisors + place.divisors : nullptr,
                       feature.combiner == Combiner::kMax ? winners + place.winners : nullptr,
                       concatenate_ ? places_.back().column : 0});
    }
    return views;
  }

  // Adds to the gradients of a feature's weights, which are laid out as they were given, and of its
  // position weights. Each is null if the feature has none.
  Error AddWeightGradients(int feature, const Upstream<A>& upstream, A* of_weights, A* of_positions,
                           const Threads& threads) const;

  // Marks each of a feature's ids that its table's lookup uses.
  void WriteMask(int feature, bool* mask) const;

  // The shape of a feature's own output, without the width.
  const std::vector<int64_t>& BatchShape(int feature) const { return shapes_[feature]; }

  Batch<A> batch;

 private:
  // How much of each the features before one take.
  struct Place {
    int64_t column = 0, divisors = 0, winners = 0;
  };

  // What had to be made anew for a feature.
  struct Copies {
    Buffer<int64_t> ids;
    Buffer<A> weights;
  };

  Error Measure(int feature);
  Error CheckOneRowEach() const;
  bool IsSequence(int feature) const;
  void Arrange(int feature);

  // Calls visit(entry, position, place) for each id within max_length. `entry` is its index in the
  // batch, and `position` that among the reader's ids.
  template <typename Visit>
  void ForEachPlace(int feature, Visit visit) const;

  BagReader reader_;
  const bool concatenate_;
  std::vector<Place> places_;  // [features + 1]
  std::vector<Pooling<A>> features_;
  std::vector<std::vector<int64_t>> shapes_;
  std::vector<Copies> copies_;
  Buffer<int64_t> one_each_;  // the splits of every feature that is not pooled
};

}  // namespace embag
