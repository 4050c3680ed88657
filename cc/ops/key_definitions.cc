// The signatures of the ops of keyed tables. SavedModels hold them, so they may only gain
// attributes with defaults. cc/core/key_map.h says what each step means.
#include "cc/ops/direct_arguments.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace embag {
namespace {

using tensorflow::shape_inference::NoOutputs;
using tensorflow::shape_inference::ScalarShape;
using tensorflow::shape_inference::UnknownShape;

// The five variables of one map, as in KeyMemory.
#define EMBAG_MAP                  \
  Input("entries: resource")       \
      .Input("versions: resource") \
      .Input("control: resource")  \
      .Input("index: resource")    \
      .Input("waiting: resource")

// Keys in I inputs, of which feature f reads table table_ids[f]. `maps` holds EMBAG_MAP for each of
// the first tables, and the rest are hashed. `rows` has the shape of each input's values.
#define EMBAG_KEYS                              \
  Input("maps: V * resource")                   \
      .EMBAG_ID_TENSORS("int32, int64, string") \
      .Output("rows: I * int64")                \
      .Attr("V: int >= 0")                      \
      .Attr("I: int >= 1")                      \
      .Attr("table_ids: list(int)")             \
      .Attr("hashed_rows: list(int)")           \
      .Attr("paddings: list(int)")

// Only reads. With the `versions` of an earlier call as `as_of`, a key whose row has changed hands
// since then counts as having none.
REGISTER_OP("EmbagFindKeys")
    .EMBAG_KEYS.Input("as_of: int64")
    .Output("versions: int64")
    .SetShapeFn(UnknownShape);

REGISTER_OP("EmbagKeyVersions")
    .Input("maps: V * resource")
    .Output("versions: int64")
    .Attr("V: int >= 1")
    .SetShapeFn(UnknownShape);

// For a call that trains. Each of the M maps sets `new_rows` aside, for EmbagPlaceKeys.
REGISTER_OP("EmbagAdmitKeys")
    .EMBAG_KEYS.Input("trainer: int64")
    .Output("new_rows: M * int64")
    .Output("new_entries: M * int64")
    .Attr("M: int >= 1")
    .Attr("evictions: list({'lru', 'lfu', 'none'})")
    .Attr("min_counts: list(int)")
    .Attr("table_blocks: list(int)")
    .Attr("with_gradient: bool")
    .SetShapeFn(UnknownShape);

REGISTER_OP("EmbagPlaceKeys")
    .EMBAG_MAP.Input("rows: int64")
    .Input("new_entries: int64")
    .SetShapeFn(NoOutputs);

REGISTER_OP("EmbagUnlinkKeys")
    .EMBAG_MAP.Input("keys: int64")
    .Output("rows: int64")
    .SetShapeFn(UnknownShape);

REGISTER_OP("EmbagUnlinkIdleKeys")
    .EMBAG_MAP.Input("steps: int64")
    .Output("rows: int64")
    .SetShapeFn(UnknownShape);

REGISTER_OP("EmbagReleaseRows").EMBAG_MAP.Input("rows: int64").SetShapeFn(NoOutputs);

REGISTER_OP("EmbagBeginUpdate")
    .EMBAG_MAP.Input("trainer: int64")
    .Output("fresh_rows: int64")
    .Output("abandoned_rows: int64")
    .Output("version: int64")
    .SetShapeFn(UnknownShape);

REGISTER_OP("EmbagEndStep")
    .EMBAG_MAP.Input("abandoned_rows: int64")
    .Input("version: int64")
    .Input("trainer: int64")
    .SetShapeFn(NoOutputs);

// The number of the task that runs it, which is not known when a cluster's step is traced. Without
// an input, TensorFlow would place the op beside its consumer, on a server.
REGISTER_OP("EmbagTrainer")
    .Input("unused: int64")
    .Output("trainer: int64")
    .SetIsStateful()
    .SetShapeFn(ScalarShape);

// A row of first values for the key of each entry.
REGISTER_OP("EmbagDrawRows")
    .Input("samples: T")
    .Input("entries: int64")
    .Output("values: T")
    .Attr("T: {float, double, half, bfloat16}")
    .SetShapeFn(UnknownShape);

// Writes the same distinct rows of each variable. One row of values serves for all.
REGISTER_OP("EmbagWriteRows")
    .Input("variables: N * resource")
    .Input("rows: int64")
    .Input("values: Tvalues")
    .Attr("N: int >= 1")
    .Attr("Tvalues: list({float, double, half, bfloat16, uint8})")
    .SetShapeFn(NoOutputs);

// The next five do what the ops above do, for M tables in one call, so that a training step does
// not grow with their number. `maps` holds EMBAG_MAP for each. Each shares the kernel of the op for
// one.
#define EMBAG_MAPS Input("maps: V * resource").Attr("V: int >= 1").Attr("M: int >= 1")

REGISTER_OP("EmbagDrawRowLists")
    .Input("samples: M * resource")
    .Input("entries: M * int64")
    .Output("values: Tvalues")
    .Attr("M: int >= 1")
    .Attr("Tvalues: list({float, double, half, bfloat16})")
    .SetShapeFn(UnknownShape);

REGISTER_OP("EmbagWriteRowLists")
    .Input("variables: N * resource")
    .Input("rows: N * int64")
    .Input("values: Tvalues")
    .Attr("N: int >= 1")
    .Attr("Tvalues: list({float, double, half, bfloat16, uint8})")
    .SetShapeFn(NoOutputs);

// `trained_tables` names those whose lookup is for a gradient, and is "" for the others.
REGISTER_OP("EmbagPlaceKeyLists")
    .EMBAG_MAPS.Input("rows: M * int64")
    .Input("new_entries: M * int64")
    .Attr("trained_tables: list(string)")
    .SetShapeFn(NoOutputs);

REGISTER_OP("EmbagBeginUpdates")
    .EMBAG_MAPS.Input("trainer: int64")
    .Output("fresh_rows: M * int64")
    .Output("abandoned_rows: M * int64")
    .Output("versions: M * int64")
    .SetShapeFn(UnknownShape);

REGISTER_OP("EmbagEndSteps")
    .EMBAG_MAPS.Input("abandoned_rows: M * int64")
    .Input("versions: M * int64")
    .Input("trainer: int64")
    .SetShapeFn(NoOutputs);

// The variables' values at one instant. Nothing is copied unless a variable is then written.
REGISTER_OP("EmbagSnapshot")
    .Input("variables: N * resource")
    .Output("values: Tvalues")
    .Attr("N: int >= 1")
    .Attr("Tvalues: list({float, double, half, bfloat16, uint8, int32, int64})")
    .SetShapeFn(UnknownShape);

}  // namespace
}  // namespace embag
