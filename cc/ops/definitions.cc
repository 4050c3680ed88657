// The ops' signatures. SavedModels hold them, so they may only gain attributes with defaults, and
// lists of inputs that are empty by default.
//
// The first four ops take ids as flat bags. They serve the GPU, and on a CPU the SavedModels of
// earlier releases. New graphs for a CPU hold the direct ops, which follow them.
#include "cc/ops/direct_arguments.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace embag {
namespace {

using tensorflow::shape_inference::DimensionHandle;
using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::NoOutputs;
using tensorflow::shape_inference::ShapeHandle;

// N features, of which feature f reads table table_ids[f]. T is the type of the arithmetic. The
// weights of a feature that is not `weighted` are ignored. A padding of -2^63 means none.
#define EMBAG_FEATURES                       \
  Input("ids: Tids")                         \
      .Input("splits: N * int64")            \
      .Input("weights: N * T")               \
      .Attr("N: int >= 1")                   \
      .Attr("T: {float, double}")            \
      .Attr("Tids: list({int32, int64})")    \
      .Attr("table_ids: list(int)")          \
      .Attr("weighted: list(bool)")          \
      .Attr("feature_names: list(string)")   \
      .Attr("table_names: list(string)")     \
      .Attr("combiners: list(string)")       \
      .Attr("paddings: list(int)")           \
      .Attr("skip_out_of_range: list(bool)") \
      .Attr("scale_by_frequency: list(bool)")

// Tables to read, each a tensor or a variable's handle. `rows` and `widths` are -1 where unknown.
// The norms are decimal text, which keeps double precision; a max_norm of "inf" means none.
#define EMBAG_TABLES                                                                  \
  Input("tables: Ttables")                                                            \
      .Attr("Ttables: list({resource, float, double, half, bfloat16, uint8})")        \
      .Attr("storage: {'float32', 'float64', 'float16', 'bfloat16', 'int8', 'int4'}") \
      .Attr("rows: list(int)")                                                        \
      .Attr("widths: list(int)")                                                      \
      .Attr("max_norms: list(string)")                                                \
      .Attr("norm_types: list(string)")

// The gradient of each feature's `pooled`, and the other outputs of its EmbagLookup.
#define EMBAG_UPSTREAMS \
  Input("upstreams: N * T").Input("divisors: N * T").Input("winners: N * int32")

// An optimizer's step on M tables, which have S slots in all. `settings` holds the weight decay,
// the rate, the rule's own (cc/core/rules.h) and, optionally, the penalty.
#define EMBAG_STEP                                                    \
  Input("settings: T")                                                \
      .Input("step: int64")                                           \
      .Attr("M: int >= 1")                                            \
      .Attr("S: int >= 0")                                            \
      .Attr("storage: {'float32', 'float64', 'float16', 'bfloat16'}") \
      .Attr("rule: string")                                           \
      .Attr("seed: int")                                              \
      .Attr("first_rows: list(int)")                                  \
      .Attr("round_sums: list(bool)")

absl::Status LookupShapes(InferenceContext* c) {
  std::vector<int64_t> table_ids, widths;
  std::vector<std::string> combiners;
  std::vector<ShapeHandle> splits;
  TF_RETURN_IF_ERROR(c->GetAttr("table_ids", &table_ids));
  TF_RETURN_IF_ERROR(c->GetAttr("widths", &widths));
  TF_RETURN_IF_ERROR(c->GetAttr("combiners", &combiners));
  TF_RETURN_IF_ERROR(c->input("splits", &splits));
  const size_t count = splits.size();
  for (size_t f = 0; f < count; ++f) {
    const size_t table = f < table_ids.size() ? table_ids[f] : widths.size();
    if (table >= widths.size() || table >= combiners.size()) {
      return absl::InvalidArgumentError("table_ids must name a table for each feature.");
    }
    ShapeHandle vector;
    TF_RETURN_IF_ERROR(c->WithRank(splits[f], 1, &vector));
    const int64_t size = c->Value(c->Dim(vector, 0));
    const DimensionHandle bags = size > 0 ? c->MakeDim(size - 1) : c->UnknownDim();
    const DimensionHandle width = widths[table] < 0 ? c->UnknownDim() : c->MakeDim(widths[table]);
    c->set_output(f, c->Matrix(bags, width));
    c->set_output(count + f, c->Vector(bags));
    c->set_output(2 * count + f, combiners[table] == "max" ? c->Matrix(bags, width) : c->Vector(0));
  }
  return absl::OkStatus();
}

// Pools each feature's bags into [bags, width]. `winners` is empty unless the combiner is "max".
// With `zeros`, `pooled` is zeros. Only the registered gradient reads `gradients` and
// `clip_gradients`. Stateful, so that two lookups are never merged across an update.
REGISTER_OP("EmbagLookup")
    .EMBAG_TABLES.EMBAG_FEATURES.Output("pooled: N * T")
    .Output("divisors: N * T")
    .Output("winners: N * int32")
    .Attr("gradients: list(string)")
    .Attr("clip_gradients: list(bool)")
    .Attr("strict_divisors: bool = false")
    .Attr("zeros: bool = false")
    .SetIsStateful()
    .SetShapeFn(LookupShapes);

// One table's gradient: its touched rows, ascending, and a sum for each. It takes no handle, so the
// graph drops it when EmbagUpdate takes over its inputs.
REGISTER_OP("EmbagTableGrad")
    .EMBAG_FEATURES.EMBAG_UPSTREAMS.Input("table_rows: int64")
    .Output("rows: int64")
    .Output("sums: dtype")
    .Attr("dtype: {float, double, half, bfloat16}")
    .SetShapeFn([](InferenceContext* c) {
      std::vector<ShapeHandle> upstreams;
      ShapeHandle matrix;
      TF_RETURN_IF_ERROR(c->input("upstreams", &upstreams));
      TF_RETURN_IF_ERROR(c->WithRank(upstreams[0], 2, &matrix));
      const DimensionHandle touched = c->UnknownDim();
      c->set_output(0, c->Vector(touched));
      c->set_output(1, c->Matrix(touched, c->Dim(matrix, 1)));
      return absl::OkStatus();
    });

// The gradient of the weights of one feature, on one table.
REGISTER_OP("EmbagWeightsGrad")
    .EMBAG_TABLES.EMBAG_FEATURES.EMBAG_UPSTREAMS.Output("gradient: T")
    .SetIsStateful()
    .SetShapeFn([](InferenceContext* c) {
      std::vector<ShapeHandle> weights;
      TF_RETURN_IF_ERROR(c->input("weights", &weights));
      c->set_output(0, weights[0]);
      return absl::OkStatus();
    });

// EmbagTableGrad and an optimizer's step in one. `slots` holds each table's state in turn.
REGISTER_OP("EmbagUpdate")
    .Input("tables: M * resource")
    .Input("slots: S * resource")
    .EMBAG_FEATURES.EMBAG_UPSTREAMS.EMBAG_STEP.SetShapeFn(NoOutputs);

// One of a lookup's several outputs, unchanged. TensorFlow gives zeros as the gradient of an unused
// output; this op's gradient tells the used ones apart, so that the others' tables get none.
REGISTER_OP("EmbagOutput")
    .Input("pooled: T")
    .Output("output: T")
    .Attr("T: {float, double}")
    .SetShapeFn(tensorflow::shape_inference::UnchangedShape);

// The direct ops do what the four above do, on ids in the forms that users give. Here each feature
// has its own combiner. With `concatenate` there is one output. `sizes` is empty, or is one tensor
// of each table's rows and width, for tables whose sizes are not known while tracing.
// `position_weights` has a vector for each feature that `by_position` marks. An `unpooled` feature
// gives a row for each id, or with a max_length for each place. An empty list marks no feature.
#define EMBAG_DIRECT_FEATURES                           \
  EMBAG_ID_TENSORS("int32, int64")                      \
      .Input("sizes: Z * int64")                        \
      .Input("position_weights: Tplaces")               \
      .Attr("Z: int >= 0 = 0")                          \
      .Attr("Tplaces: list({float, double}) >= 0 = []") \
      .Attr("by_position: list(bool) = []")             \
      .Attr("unpooled: list(bool) = []")                \
      .Attr("T: {float, double}")                       \
      .Attr("table_ids: list(int)")                     \
      .Attr("combiners: list(string)")                  \
      .Attr("table_names: list(string)")                \
      .Attr("paddings: list(int)")                      \
      .Attr("skip_out_of_range: list(bool)")            \
      .Attr("scale_by_frequency: list(bool)")           \
      .Attr("rows: list(int)")                          \
      .Attr("widths: list(int)")                        \
      .Attr("concatenate: bool")

#define EMBAG_DIRECT_NORMS                                                       \
  Attr("storage: {'float32', 'float64', 'float16', 'bfloat16', 'int8', 'int4'}") \
      .Attr("max_norms: list(string)")                                           \
      .Attr("norm_types: list(string)")

#define EMBAG_DIRECT_TABLES                                                    \
  Input("tables: Ttables")                                                     \
      .Attr("Ttables: list({resource, float, double, half, bfloat16, uint8})") \
      .EMBAG_DIRECT_NORMS

#define EMBAG_DIRECT_UPSTREAMS \
  Input("upstreams: N * T").Input("divisors: T").Input("winners: int32").Attr("N: int >= 1")

// `divisors` holds those of the features that divide, and `winners` those of the "max" features,
// end to end. `shapes` is what the caller knows of the outputs' shapes. Each of the K unpooled
// features that `masked` names gets a mask of the rows that stand for an id.
REGISTER_OP("EmbagDirectLookup")
    .EMBAG_DIRECT_TABLES.EMBAG_DIRECT_FEATURES.Output("pooled: N * T")
    .Output("divisors: T")
    .Output("winners: int32")
    .Output("masks: K * bool")
    .Attr("K: int >= 0 = 0")
    .Attr("masked: list(int) = []")
    .Attr("N: int >= 1")
    .Attr("shapes: list(shape)")
    .Attr("gradients: list(string)")
    .Attr("clip_gradients: list(bool)")
    .Attr("zeros: bool = false")
    .Attr("strict_divisors: bool = false")
    .SetIsStateful()
    .SetShapeFn([](InferenceContext* c) {
      std::vector<tensorflow::PartialTensorShape> shapes;
      TF_RETURN_IF_ERROR(c->GetAttr("shapes", &shapes));
      int count;
      TF_RETURN_IF_ERROR(c->GetAttr("N", &count));
      shapes.resize(count);
      for (int i = count; i < c->num_outputs(); ++i) c->set_output(i, c->UnknownShape());
      for (int i = 0; i < count; ++i) {
        ShapeHandle shape;
        TF_RETURN_IF_ERROR(c->MakeShapeFromPartialTensorShape(shapes[i], &shape));
        c->set_output(i, shape);
      }
      c->set_output(count, c->Vector(c->UnknownDim()));
      c->set_output(count + 1, c->Vector(c->UnknownDim()));
      return absl::OkStatus();
    });

// Raises for bad data, as the lookup would. Stateful, or the graph would drop it.
REGISTER_OP("EmbagDirectCheck").EMBAG_DIRECT_FEATURES.SetIsStateful().SetShapeFn(NoOutputs);

// Checks all the features, and then rewrites the rows that they use, so that none is longer than
// max_norm. Only the M tables that `selected` names are given, with their norms, and written.
REGISTER_OP("EmbagDirectClipRows")
    .Input("tables: M * resource")
    .EMBAG_DIRECT_NORMS.EMBAG_DIRECT_FEATURES.Attr("M: int >= 1")
    .Attr("selected: list(int)")
    .SetShapeFn(NoOutputs);

// The gradients of the M tables that `selected` names.
REGISTER_OP("EmbagDirectTableGrad")
    .EMBAG_DIRECT_FEATURES.EMBAG_DIRECT_UPSTREAMS.Output("touched_rows: M * int64")
    .Output("sums: M * dtype")
    .Attr("M: int >= 1")
    .Attr("selected: list(int)")
    .Attr("dtype: {float, double, half, bfloat16}")
    .SetShapeFn([](InferenceContext* c) {
      std::vector<int64_t> selected, widths;
      TF_RETURN_IF_ERROR(c->GetAttr("selected", &selected));
      TF_RETURN_IF_ERROR(c->GetAttr("widths", &widths));
      const size_t count = c->num_outputs() / 2;
      for (size_t i = 0; i < count; ++i) {
        const size_t table = i < selected.size() ? selected[i] : widths.size();
        if (table >= widths.size()) {
          return absl::InvalidArgumentError("selected must name M tables.");
        }
        const DimensionHandle touched = c->UnknownDim();
        c->set_output(i, c->Vector(touched));
        c->set_output(count + i, c->Matrix(touched, widths[table] < 0 ? c->UnknownDim()
                                                                      : c->MakeDim(widths[table])));
      }
      return absl::OkStatus();
    });

// The gradient of each of `weights` and `position_weights`, from the features that `selected`
// names.
REGISTER_OP("EmbagDirectWeightsGrad")
    .EMBAG_DIRECT_TABLES.EMBAG_DIRECT_FEATURES.EMBAG_DIRECT_UPSTREAMS.Output("gradients: Tweights")
    .Output("position_gradients: Tplaces")
    .Attr("selected: list(int)")
    .SetIsStateful()
    .SetShapeFn([](InferenceContext* c) {
      std::vector<ShapeHandle> weights, position_weights;
      TF_RETURN_IF_ERROR(c->input("weights", &weights));
      TF_RETURN_IF_ERROR(c->input("position_weights", &position_weights));
      TF_RETURN_IF_ERROR(c->set_output("gradients", weights));
      return c->set_output("position_gradients", position_weights);
    });

// EmbagDirectTableGrad and an optimizer's step in one, for the tables that `selected` names.
// `window` is empty, or holds the `begin` and `size` of a Slice. The one upstream is then the
// matrix that would have been sliced, and is read in place. With `every_row`, a row that an id
// names moves even if its gradient is zero.
REGISTER_OP("EmbagDirectUpdate")
    .Input("tables: M * resource")
    .Input("slots: S * resource")
    .EMBAG_DIRECT_FEATURES.EMBAG_DIRECT_UPSTREAMS.Input("window: W * int32")
    .Attr("W: int >= 0")
    .EMBAG_STEP.Attr("selected: list(int)")
    .Attr("every_row: bool = false")
    .SetShapeFn(NoOutputs);

}  // namespace
}  // namespace embag
