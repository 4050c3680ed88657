// Reads the attributes and inputs that the ops share into the core's views. It checks shapes and
// reads no tensor's values, so it serves any device.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>
#include <vector>

#include "cc/core/checks.h"
#include "cc/core/types.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace embag {

using tensorflow::DataType;
using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(Text(parts...));
}

inline absl::Status ToStatus(const Error& error) {
  return error ? absl::InvalidArgumentError(*error) : absl::OkStatus();
}

// A list attribute that must have `size` entries.
template <typename T>
absl::Status ReadList(OpKernelConstruction* c, const char* name, size_t size, std::vector<T>* out) {
  out->clear();  // GetAttr appends
  TF_RETURN_IF_ERROR(c->GetAttr(name, out));
  if (out->size() == size) return absl::OkStatus();
  return Invalid(name, " must have ", size, " entries; got ", out->size(), ".");
}

// A flag for each of `size` things, which an empty list leaves all false.
inline absl::Status ReadFlags(OpKernelConstruction* c, const char* name, size_t size,
                              std::vector<bool>* out) {
  TF_RETURN_IF_ERROR(c->GetAttr(name, out));
  if (!out->empty()) return ReadList(c, name, size, out);
  out->resize(size);
  return absl::OkStatus();
}

// The `storage` attribute, which must suit the type of the arithmetic.
absl::Status ReadStorage(OpKernelConstruction* c, Storage* storage);
DataType TypeOf(Storage storage);

// The `combiners` attribute.
absl::Status ReadCombiners(OpKernelConstruction* c, size_t size, std::vector<Combiner>* out);

// The `table_ids` attribute.
absl::Status ReadTableIds(OpKernelConstruction* c, size_t features, size_t tables,
                          std::vector<int64_t>* out);

// The enumerator whose position `text` has among `names`.
template <typename Enum>
absl::Status Parse(const std::string& text, std::initializer_list<const char*> names, Enum* out) {
  const auto found = std::find(names.begin(), names.end(), text);
  if (found == names.end()) return Invalid("An attribute has the unknown value '", text, "'.");
  *out = static_cast<Enum>(found - names.begin());
  return absl::OkStatus();
}

absl::Status ExpectShape(const Tensor& tensor, const std::vector<int64_t>& shape, const char* what,
                         std::string_view feature);

// Not Tensor::flat, which aborts on a slice that is not aligned.
template <typename T>
const T* DataOf(const Tensor& tensor) {
  return static_cast<const T*>(tensor.data());
}

inline Ids IdsOf(const Tensor& tensor) {
  return {tensor.data(), tensor.NumElements(), tensor.dtype() == tensorflow::DT_INT64};
}

// The attributes that name the tables, and say which of their ids count and how much.
class TableOptions {
 public:
  absl::Status Init(OpKernelConstruction* c);

  size_t size() const { return names_.size(); }
  const std::string& name(size_t table) const { return names_[table]; }

  // For tables that have their sizes.
  absl::Status Apply(std::vector<Table>* tables) const;

 private:
  std::vector<std::string> names_;
  std::vector<int64_t> paddings_;
  std::vector<bool> skip_out_of_range_, scale_by_frequency_;
};

// EMBAG_FEATURES and EMBAG_UPSTREAMS of definitions.cc.
class FeatureArguments {
 public:
  absl::Status Init(OpKernelConstruction* c);

  size_t tables() const { return tables_.size(); }
  size_t features() const { return table_ids_.size(); }
  const std::string& table_name(size_t table) const { return tables_.name(table); }

  // Takes a batch whose tables have their data and sizes, and adds their options and the features.
  template <typename A>
  absl::Status Read(OpKernelContext* c, Batch<A>* batch) const;

  template <typename A>
  absl::Status ReadUpstreams(OpKernelContext* c, const Batch<A>& batch,
                             std::vector<Upstream<A>>* upstreams) const;

 private:
  TableOptions tables_;
  std::vector<int64_t> table_ids_;
  std::vector<std::string> feature_names_;
  std::vector<Combiner> combiners_;  // for each table
  std::vector<bool> weighted_;
};

// EMBAG_TABLES of definitions.cc.
class TableArguments {
 public:
  absl::Status Init(OpKernelConstruction* c, size_t tables);

  // For an op that takes only the `selected` among the tables whose sizes it is told.
  absl::Status Init(OpKernelConstruction* c, size_t tables, const std::vector<int>& selected);

  absl::Status Read(size_t index, std::string_view name, const Tensor& values, Table* table) const;

 private:
  Storage storage_;
  std::vector<int64_t> rows_, widths_;
  std::vector<double> max_norms_, norm_types_;
};

}  // namespace embag
