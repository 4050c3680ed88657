// Reads the attributes and inputs of the direct ops, which take ids in the forms that users give.
// Unlike arguments.h it reads tensors' values, so it serves the CPU alone.
#pragma once

#include "cc/core/direct_batch.h"
#include "cc/ops/arguments.h"

// Inputs of ids, and the features that read them. For each input in turn, `id_tensors` holds its
// values, its layout and, unless the weights share that, their layout. A layout is:
//   "dense": nothing;                   "offsets": the offsets, without a last one;
//   "sparse": indices and dense shape;  "ragged": the row splits, and the outer ones if joined.
// An entry of `weight_layouts` is "none", "shared" or "own"; `weights` holds the values of those
// that are not "none". `joined_features` is 0 for the ids of one feature. Feature f reads column
// columns[f] of input feature_inputs[f]. A max_length of -1 means none. Values that are
// strings are read as their keys.
#define EMBAG_ID_TENSORS(types)                     \
  Input("id_tensors: Tids")                         \
      .Input("weights: Tweights")                   \
      .Attr("Tids: list({" types "})")              \
      .Attr("Tweights: list({float, double}) >= 0") \
      .Attr("forms: list(string)")                  \
      .Attr("weight_layouts: list(string)")         \
      .Attr("joined_features: list(int)")           \
      .Attr("feature_names: list(string)")          \
      .Attr("feature_inputs: list(int)")            \
      .Attr("columns: list(int)")                   \
      .Attr("max_lengths: list(int)")               \
      .Attr("keep_last: list(bool) = []")

namespace embag {

// EMBAG_ID_TENSORS.
class IdArguments {
 public:
  absl::Status Init(OpKernelConstruction* c);
  IdArguments() = default;
  IdArguments(const IdArguments&) = delete;  // the selections point to the names

  const std::vector<Selection>& features() const { return features_; }

  // An input's entry in `weights`, or -1.
  int weights_of(int input) const { return inputs_[input].weights; }

  // An input's first entry in `id_tensors`, which is its values.
  int values_of(int input) const { return inputs_[input].values; }

  absl::Status Read(OpKernelContext* c, const Threads& threads,
                    std::vector<IdTensor>* inputs) const;

 private:
  struct Input {
    Form form;
    int64_t joined_features;
    int values, weights;
    int weights_layout;        // where it starts in `id_tensors`
    std::string_view feature;  // one that reads it, for errors
  };

  std::vector<Input> inputs_;
  std::vector<std::string> names_;
  std::vector<Selection> features_;
};

// EMBAG_DIRECT_FEATURES and EMBAG_DIRECT_UPSTREAMS of definitions.cc.
class DirectArguments {
 public:
  absl::Status Init(OpKernelConstruction* c);

  const IdArguments& ids() const { return ids_; }
  const TableOptions& tables() const { return tables_; }

  // A feature's entry in `position_weights`, or -1.
  int position_weights_of(int feature) const { return position_weights_[feature]; }

  // The tables have their sizes and options, and no data.
  template <typename A>
  absl::Status Read(OpKernelContext* c, const Threads& threads,
                    std::optional<DirectBatch<A>>* batch) const;

  template <typename A>
  absl::Status ReadUpstreams(OpKernelContext* c, const DirectBatch<A>& batch,
                             std::vector<Upstream<A>>* upstreams) const;

 private:
  IdArguments ids_;
  TableOptions tables_;
  std::vector<int64_t> table_ids_, rows_, widths_;
  std::vector<Combiner> combiners_;
  std::vector<bool> unpooled_;
  std::vector<int> position_weights_;
  bool concatenate_ = false, windowed_ = false, sized_by_input_ = false;
};

// A list attribute of distinct numbers below `end`.
absl::Status ReadSubset(OpKernelConstruction* c, const char* name, size_t end,
                        std::vector<int>* out);

}  // namespace embag
