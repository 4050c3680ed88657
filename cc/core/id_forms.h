// Reads dense, ragged and sparse ids, and joined batches, into the one form that the kernels take.
// tf_embag/ids/forms.py gives the forms the same meanings, and the errors the same words.
//
// The joined batch {{{4, 1}, {7}}, {{}, {2}}} has two examples and two features. Its column 0 is
// read as the ids {4, 1} with the splits {0, 2, 2}, and its column 1 as {7, 2} with {0, 1, 2}.
#pragma once

#include "cc/core/memory.h"
#include "cc/core/threads.h"
#include "cc/core/types.h"

namespace embag {

// Offsets are row splits without the last one.
enum class Form { kDense, kRagged, kOffsets, kSparse };

// How a tensor's values are divided into bags. None of it is trusted.
struct Layout {
  int64_t size = 0;                  // of the values
  std::vector<int64_t> shape;        // for dense and sparse tensors
  Ids splits;                        // for ragged tensors and offsets
  Ids example_splits;                // for a joined ragged batch: they divide the bags
  const int64_t* indices = nullptr;  // for a sparse tensor, [entries, rank]
  int64_t entries = 0;
};

// The ids of one feature, or of all the features of a joined batch.
struct IdTensor {
  Form form = Form::kDense;
  int64_t joined_features = 0;  // the length of axis 1; 0 unless it is a joined batch
  Ids ids;
  Layout layout;
  std::optional<Layout> weights_layout;      // which must agree with the ids'
  std::shared_ptr<Buffer<int64_t>> own_ids;  // what `ids` points to, if they were made for the call
};

// Where a feature's ids are.
struct Selection {
  std::string_view name;
  int input = 0;
  int64_t column = 0;       // in a joined batch; below its `joined_features`
  int64_t max_length = -1;  // all but this many places of each bag become kNoId; -1 keeps all
  bool keep_last = false;   // whether those are the last places
  int64_t padding = kNoId;  // this id, like kNoId, takes up no place at the end of a bag
};

// A feature's ids in the order of their bags: in place where they can be, and otherwise copied.
struct FeatureBags {
  Ids ids;
  const int64_t* splits = nullptr;  // [count + 1], checked
  int64_t count = 0;
  std::vector<int64_t> batch_shape;  // its product is `count`
  // Where each id, and each id's weight, is among the input's values. Null means in the same place.
  const int64_t* positions = nullptr;
  const int64_t* weight_positions = nullptr;
  const int64_t* firsts = nullptr;  // [count]: where the places that each bag keeps begin
};

class BagReader {
 public:
  // A joined batch gives `positions` only if it has weights, or with `always_positions`.
  BagReader(std::vector<IdTensor> inputs, std::vector<Selection> features,
            bool always_positions = false);

  // Sets each feature's `count`, `batch_shape` and `ids.size`, so that the caller can refuse them.
  // It allocates nothing larger than the inputs.
  Error Measure(const Threads& threads);

  // After Measure: sets the rest, which lasts as long as the reader and the inputs.
  Error Read(const Threads& threads);

  const FeatureBags& operator[](size_t feature) const { return bags_[feature]; }
  std::string_view name(size_t feature) const { return features_[feature].name; }
  int64_t max_length(size_t feature) const { return features_[feature].max_length; }

  // After Measure: the shape of a dense feature's ids, and for other forms their number.
  std::vector<int64_t> ShapeOfIds(size_t feature) const;

 private:
  // What had to be copied for a feature of its own input, or for all those of a joined batch.
  struct Copies {
    Buffer<int64_t> ids, splits, positions, weight_positions, firsts;
  };

  // A joined batch is read in blocks of examples.
  struct Joined {
    int input;
    std::vector<int> features;
    int64_t examples = 0, block_size = 0, blocks = 0;
    const int64_t* splits = nullptr;  // null if all bags have one length
    int64_t length = 0;               // of every bag, if so
    Buffer<int64_t> wide_splits;
    Buffer<int64_t> starts;  // [blocks + 1, columns]: each column's ids before each block
    Copies copies;
  };

  Error MeasureFeature(int feature);
  Error MeasureJoined(Joined& joined, const Threads& threads);
  Error CountJoinedIds(Joined& joined, const Threads& threads);
  Error ReadFeature(int feature);
  Error ReadSparse(int feature);
  void ReadJoined(Joined& joined, const Threads& threads);
  void Truncate(int feature);
  Error WeightsDiffer(int feature) const;

  std::vector<IdTensor> inputs_;
  std::vector<Selection> features_;
  bool always_positions_;
  std::vector<FeatureBags> bags_;
  std::vector<Copies> copies_;  // for each feature
  std::vector<Joined> joined_;
};

}  // namespace embag
