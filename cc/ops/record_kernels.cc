// Makes the tensors of a batch from the records that tf_embag.dataset shuffles.
#include "cc/core/records.h"
#include "cc/ops/arguments.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace embag {
namespace {

// Record i is records[offsets[i]:offsets[i + 1]], and `rows` picks those of the batch. In each row
// a column has `repeats` items, which are values within `depths` levels of lists. `splits` holds
// those of the first column, from the outermost in, and then those of the next.
REGISTER_OP("EmbagReadRecords")
    .Input("records: uint8")
    .Input("offsets: int64")
    .Input("rows: int64")
    .Output("values: T")
    .Output("splits: N * int64")
    .Attr("T: list({realnumbertype, bool, string})")
    .Attr("N: int >= 0")
    .Attr("depths: list(int)")
    .Attr("repeats: list(int)")
    .SetShapeFn([](tensorflow::shape_inference::InferenceContext* c) {
      for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Vector(c->UnknownDim()));
      return absl::OkStatus();
    });

class ReadRecordsOp : public tensorflow::OpKernel {
 public:
  explicit ReadRecordsOp(OpKernelConstruction* c) : OpKernel(c) {
    int levels;
    OP_REQUIRES_OK(c, c->GetAttr("N", &levels));
    const int columns = num_outputs() - levels;
    OP_REQUIRES_OK(c, ReadList(c, "depths", columns, &depths_));
    OP_REQUIRES_OK(c, ReadList(c, "repeats", columns, &repeats_));
    int64_t listed = 0;
    for (int i = 0; i < columns; ++i) {
      OP_REQUIRES(c, depths_[i] >= 0 && repeats_[i] >= 0,
                  Invalid("depths and repeats must be at least 0."));
      listed += depths_[i];
    }
    OP_REQUIRES(c, listed == levels, Invalid("N must be the sum of depths."));
  }

  void Compute(OpKernelContext* c) override {
    const auto records = c->input(0).flat<uint8_t>();
    const auto offsets = c->input(1).flat<int64_t>(), rows = c->input(2).flat<int64_t>();
    RecordReader reader;
    OP_REQUIRES(c,
                reader.Open(reinterpret_cast<const char*>(records.data()), records.size(),
                            offsets.data(), offsets.size() - 1, rows.data(), rows.size()),
                Invalid("The rows lie outside the records, or do not fit in memory."));
    const int columns = static_cast<int>(depths_.size());
    for (int column = 0, next_splits = columns; column < columns; ++column) {
      reader.StartColumn(repeats_[column]);
      for (int level = 0; level < depths_[column]; ++level) {
        Tensor* splits;
        OP_REQUIRES(c, reader.CanHold(4), TooShort(column));
        OP_REQUIRES_OK(c, c->allocate_output(next_splits++, {reader.items() + 1}, &splits));
        OP_REQUIRES(c, reader.ReadSplits(splits->flat<int64_t>().data()), TooShort(column));
      }
      const bool strings = output_type(column) == tensorflow::DT_STRING;
      const int64_t bytes = strings ? 4 : tensorflow::DataTypeSize(output_type(column));
      Tensor* values;
      OP_REQUIRES(c, reader.CanHold(bytes), TooShort(column));
      OP_REQUIRES_OK(c, c->allocate_output(column, {reader.items()}, &values));
      OP_REQUIRES(c,
                  strings ? ReadStrings(reader, values->flat<tensorflow::tstring>().data())
                          : reader.ReadValues(bytes, static_cast<char*>(values->data())),
                  TooShort(column));
    }
  }

 private:
  static absl::Status TooShort(int column) {
    return Invalid("A record ends within column ", column, ".");
  }

  static bool ReadStrings(RecordReader& reader, tensorflow::tstring* next) {
    static_assert(sizeof(*next) == sizeof(TF_TString));
    return reader.ReadStrings([&next](const char* text, size_t length) {
      if (length > TF_TString_SmallCapacity) return void((next++)->assign(text, length));
      // `assign` takes three times as long. A new string is small and all zeros, and this layout is
      // part of TensorFlow's C API.
      auto& small = reinterpret_cast<TF_TString*>(next++)->u.smll;
      small.size = static_cast<uint8_t>(length << 2 | TF_TSTR_SMALL);
      CopyBytes(small.str, text, length);
    });
  }

  std::vector<int> depths_, repeats_;
};

REGISTER_KERNEL_BUILDER(Name("EmbagReadRecords").Device(tensorflow::DEVICE_CPU), ReadRecordsOp);

}  // namespace

// Python writes the records through ctypes, which takes Arrow's buffers where they are.
extern "C" __attribute__((visibility("default"))) void embag_measure_records(
    const RecordPart* parts, int64_t count, int64_t rows, int64_t* offsets) {
  MeasureRecords(parts, count, rows, offsets);
}

extern "C" __attribute__((visibility("default"))) void embag_write_records(
    const RecordPart* parts, int64_t count, int64_t rows, const int64_t* offsets, char* records) {
  WriteRecords(parts, count, rows, offsets, records);
}

extern "C" __attribute__((visibility("default"))) void embag_take_records(
    const char* records, const int64_t* offsets, const int64_t* rows, int64_t count, char* taken) {
  TakeRecords(records, offsets, rows, count, taken);
}

}  // namespace embag
