// Reads the attributes and inputs that the ops share into the core's views. It checks shapes and
// reads no tensor's values, so it serves any device.
#pragma once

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
  TF_RETURN_IF_ERROR(c->GetAttr(name, out));
  if (out->size() == size) return absl::OkStatus();
  return Invalid(name, " must have ", size, " entries; got ", out->size(), ".");
}

// The `storage` attribute, which must suit the type of the arithmetic.
absl::Status ReadStorage(OpKernelConstruction* c, Storage* storage);
DataType TypeOf(Storage storage);

// EMBAG_FEATURES and EMBAG_UPSTREAMS of definitions.cc.
class FeatureArguments {
 public:
  absl::Status Init(OpKernelConstruction* c);

  size_t tables() const { return table_names_.size(); }
  size_t features() const { return table_ids_.size(); }
  const std::string& table_name(size_t table) const { return table_names_[table]; }

  // Takes a batch whose tables have their data and sizes, and adds their options and the features.
  template <typename A>
  absl::Status Read(OpKernelContext* c, Batch<A>* batch) const;

  template <typename A>
  absl::Status ReadUpstreams(OpKernelContext* c, const Batch<A>& batch,
                             std::vector<Upstream<A>>* upstreams) const;

 private:
  std::vector<int64_t> table_ids_, paddings_;
  std::vector<std::string> feature_names_, table_names_;
  std::vector<Combiner> combiners_;
  std::vector<bool> weighted_, skip_out_of_range_, scale_by_frequency_;
};

// EMBAG_TABLES of definitions.cc.
class TableArguments {
 public:
  absl::Status Init(OpKernelConstruction* c, size_t tables);

  absl::Status Read(size_t index, const std::string& name, const Tensor& values,
                    Table* table) const;

 private:
  Storage storage_;
  std::vector<int64_t> rows_, widths_;
  std::vector<double> max_norms_, norm_types_;
};

}  // namespace embag
