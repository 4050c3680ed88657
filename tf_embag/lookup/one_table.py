"""The lookup of one table, as a function."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_embag import _assertions, _graphs
from tf_embag._arguments import check_integer
from tf_embag.backends.executor import CallOptions
from tf_embag.backends.lookup import Lookup
from tf_embag.backends.options import FLOAT_TYPES, Options
from tf_embag.backends.portable.screening import screen
from tf_embag.backends.source import Source, math_type
from tf_embag.ids.bags import Bags, one_each
from tf_embag.ids.conversion import as_integers, as_tensor
from tf_embag.ids.inputs import IdRules, TensorIds
from tf_embag.lookup.execution import execute
from tf_embag.lookup.modes import as_read


@tf.autograph.experimental.do_not_convert
def embedding_bag(
    table: Any,
    ids: Any,
    weights: Any = None,
    *,
    offsets: Any = None,
    combiner: str | None = "mean",
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = True,
    out_of_range: str = "error",
) -> Any:
    """Looks up the ids of each bag in `table`, and pools their rows. An empty bag gives zeros.

    ```python
    table = tf.Variable(tf.random.normal([1000, 16]))
    tf_embag.embedding_bag(table, tf.ragged.constant([[3, 7], [], [9]]))  # [3, 16]
    ```

    Args:
        table: `[rows, width]`: a tensor, an array, a `tf.Variable` or a Keras variable, of
            float32, float64, float16 or bfloat16. It is never written. It is read in place, except
            that a `tf.function` and the portable backend copy a NumPy array.
        ids: Ragged, sparse or dense, with the bags along the last axis. A dense vector has one
            bag for each id, unless `offsets` divides it.
        weights: Floats in the form and layout of `ids`; 1 by default.
        offsets: For a vector of ids, where each bag starts, as in PyTorch.
        combiner: `"sum"`, `"mean"`, `"sqrtn"`, `"max"`, or `None` for no pooling.
        include_last_offset: Whether `offsets` ends with the number of ids, as row splits do.
        padding_idx: An id to leave out of the result and the gradient. A negative one counts
            from the end.
        max_norm: Rows with a larger norm are scaled down to it before they are pooled.
        norm_type: The p of that norm: above 0, or infinity.
        scale_grad_by_freq: Whether to divide a row's gradient by its id's count in the call.
        sparse: Whether the table's gradient is `tf.IndexedSlices`, and not a dense tensor.
        out_of_range: `"error"` raises for an id outside the table (under XLA its bag is NaN);
            `"skip"` treats it as padding.

    Returns:
        `[..., width]` in the table's type, where `...` are the outer axes of `ids`. With
        `combiner=None`, one row for each id: dense for dense ids, and ragged otherwise.
    """
    options = Options(
        combiner=combiner,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
        max_norm=max_norm,
        norm_type=norm_type,
        scale_grad_by_freq=scale_grad_by_freq,
        sparse=sparse,
        out_of_range=out_of_range,
    )
    call = CallOptions()
    source = as_read(Source.of(table_name(table, "table"), table, options), call)
    given = TensorIds("ids", IdRules(source.rows, include_last_offset), ids, weights, offsets)
    (output,) = execute([Lookup("ids", source, given, combiner)], call)
    _graphs.note_outputs(output.values)
    return output.values


@tf.autograph.experimental.do_not_convert
def take_grad(ids: Any, grad: Any, input_dim: int) -> tf.Tensor:
    """The dense gradient of a plain gather: row `i` sums the rows of `grad` whose id is `i`.

    ```python
    tf_embag.take_grad([2, 0, 2], tf.ones([3, 4]), input_dim=3)[:, 0]  # [1, 0, 2]
    ```

    Args:
        ids: Dense or ragged, of any shape. `NO_ID` is left out.
        grad: Floats, in the shape of `ids` followed by the width.
        input_dim: The number of rows.

    Returns:
        `[input_dim, width]`, in the type of `grad`.
    """
    rows = check_integer("input_dim", input_dim)
    ids, grad = as_tensor(ids, tf.int64), as_tensor(grad, tf.float32)
    if grad.dtype.name not in FLOAT_TYPES:
        raise TypeError(f"grad must be one of {', '.join(FLOAT_TYPES)}; got {grad.dtype.name}.")
    mismatch = "grad must have the form and shape of ids, followed by the width"
    if (
        isinstance(ids, tf.SparseTensor)
        or getattr(ids, "ragged_rank", 0) != getattr(grad, "ragged_rank", 0)
        or not ids.shape.concatenate([None]).is_compatible_with(grad.shape)
    ):
        raise ValueError(f"{mismatch}; got {grad.shape} for dense or ragged ids {ids.shape}.")
    if isinstance(ids, tf.RaggedTensor):
        ids, grad = ids.flat_values, grad.flat_values
    assertions = _assertions.require(
        tf.reduce_all(tf.shape(ids) == tf.shape(grad)[:-1]), f"{mismatch}."
    )
    Options().check_table("table", rows, grad.shape[-1])
    flat = as_integers(tf.reshape(ids, [-1]), "ids", rows - 1)
    source = Source("table", None, Options("sum"), grad.dtype.name, rows, None)
    screened = screen(source, Bags("ids", flat, one_each(flat)), "sum")
    row = tf.where(screened.kept, tf.cast(flat, tf.int64), -1)
    values = tf.reshape(_assertions.after(assertions, grad), [tf.size(flat), tf.shape(grad)[-1]])
    sums = tf.math.unsorted_segment_sum(
        tf.cast(values, math_type(grad.dtype.name)),
        _assertions.after(screened.assertions, row),
        tf.constant(rows, tf.int64),
    )
    sums.set_shape([rows, grad.shape[-1]])
    return tf.cast(sums, grad.dtype)


def table_name(table: Any, default: str) -> str:
    """The name that error messages use for a table that a user passed in."""
    if isinstance(table, tf.Variable):
        return table.name.partition(":")[0]
    return getattr(table, "path", default)
