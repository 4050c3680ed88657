"""Helpers for input pipelines: fixed sizes for XLA, and ids from multi-hot matrices."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_embag import checks
from tf_embag.bags import Bags
from tf_embag.forms import to_bags
from tf_embag.limits import MAX_IDS, NO_ID
from tf_embag.options import check_integer
from tf_embag.values import as_tensor


@tf.autograph.experimental.do_not_convert
def pad(ids: Any, weights: Any = None, *, size: int) -> Any:
    """Fills a batch up to `size` ids with `NO_ID`, so that XLA compiles once for all batches.

    Ragged and sparse ids get `size` values in all, with the filler in the last bag. Dense ids get
    `size` along their last axis. Lookups leave the filler out, so pooled results do not change.

    ```python
    dataset = dataset.map(lambda ids, label: (tf_embag.pad(ids, size=4096), label))
    ```

    Args:
        ids: A `RaggedTensor`, a `SparseTensor` or a dense tensor.
        weights: Optional, in the form of `ids`. Their filler is 0.
        size: The number of ids to reach. A batch with more raises `InvalidArgumentError`.

    Returns:
        The ids in their own form, or `(ids, weights)` if weights were given.
    """
    size = check_integer("size", size)
    if not 0 <= size <= MAX_IDS:
        raise ValueError(f"size must be from 0 to {MAX_IDS}; got {size}.")
    ids = as_tensor(ids, tf.int64)
    bags = to_bags("ids", ids, weights)
    passed = bags.check_splits()
    columns = [(bags.ids, NO_ID)] + ([] if weights is None else [(bags.weights, 0)])
    padded = tuple(
        _pad_like(ids, checks.after(passed, values), bags.splits, size, filler)
        for values, filler in columns
    )
    return padded[0] if weights is None else padded


@tf.autograph.experimental.do_not_convert
def from_multi_hot(matrix: Any) -> tuple[Any, Any]:
    """Reads a multi-hot matrix as bags: its columns are the ids, and its values their weights.

    ```python
    ids, weights = tf_embag.from_multi_hot([[0.0, 2.0, 1.0], [0.0, 0.0, 0.0]])
    tf_embag.embedding_bag(table, ids, weights, combiner="sum")  # equals matrix @ table
    ```

    Args:
        matrix: `[..., rows of the table]`, dense or a `SparseTensor`, of numbers or booleans.
            Zeros, stored or not, are in no bag.

    Returns:
        `(ids, weights)`: ragged, `[..., None]`; int64, and the matrix's float type or float32.
    """
    matrix = as_tensor(matrix, tf.float32)
    if isinstance(matrix, tf.RaggedTensor) or matrix.shape.rank is None or matrix.shape.rank < 2:
        raise ValueError(
            "from_multi_hot takes a dense or sparse tensor of known rank, at least 2; got a "
            f"{type(matrix).__name__} of shape {matrix.shape}."
        )
    if not (matrix.dtype.is_floating or matrix.dtype.is_integer or matrix.dtype.is_bool):
        raise TypeError(f"from_multi_hot takes numbers or booleans; got {matrix.dtype.name}.")
    static = matrix.shape
    if isinstance(matrix, tf.SparseTensor):
        kept = matrix.values != tf.zeros([], matrix.dtype)
        indices, values = tf.boolean_mask(matrix.indices, kept), matrix.values[kept]
        shape = matrix.dense_shape
    else:
        indices = tf.where(matrix != tf.zeros([], matrix.dtype))
        values, shape = tf.gather_nd(matrix, indices), tf.shape(matrix, tf.int64)
    values = values if values.dtype.is_floating else tf.cast(values, tf.float32)
    ids, weights = (tf.SparseTensor(indices, part, shape) for part in (indices[:, -1], values))
    ids.set_shape(static)
    bags = to_bags("matrix", ids, weights)
    return bags.shape_ids(bags.ids), bags.shape_ids(bags.weights)


def _pad_like(form: Any, values: tf.Tensor, splits: tf.Tensor, size: int, filler: int) -> Any:
    """`values`, which are in reading order, padded and given the form of `form`."""
    if isinstance(form, tf.Tensor):
        dense = tf.reshape(values, tf.shape(form))
        dense.set_shape(form.shape)
        return _fill(dense, size, filler)
    count = tf.size(splits) - 1
    if isinstance(form, tf.RaggedTensor):
        if form.flat_values.shape.rank != 1:
            return form.with_flat_values(_pad_like(form.flat_values, values, splits, size, filler))
        nested = list(form.nested_row_splits)
        nested[-1] = tf.concat([nested[-1][:-1], [size]], 0)
        values = checks.after(_has_a_bag(count, size), _fill(values, size, filler))
        return _with_innermost(
            form, tf.RaggedTensor.from_row_splits(values, nested[-1], validate=False)
        )
    values = checks.after(_has_a_bag(count, size), _fill(values, size, filler))
    filled = Bags("ids", values, tf.concat([splits[:-1], [size]], 0))
    bag, batch_shape = tf.cast(filled.bag_of_each_id(), tf.int64), form.dense_shape[:-1]
    strides = tf.math.cumprod(batch_shape, exclusive=True, reverse=True)
    place = tf.range(size, dtype=tf.int64) - tf.gather(splits, bag)
    indices = tf.concat([bag[:, None] // strides % batch_shape, place[:, None]], 1)
    padded = tf.SparseTensor(indices, values, tf.concat([batch_shape, [size]], 0))
    padded.set_shape(form.shape[:-1].concatenate([size]))
    return padded


def _with_innermost(outer: tf.RaggedTensor, innermost: tf.RaggedTensor) -> tf.RaggedTensor:
    if outer.ragged_rank == 1:
        return innermost
    return outer.with_values(_with_innermost(outer.values, innermost))


def _has_a_bag(count: tf.Tensor, size: int) -> list[Any]:
    return checks.require(
        (count > 0) | (size == 0), "A batch with no bags cannot be padded: filter it out."
    )


def _fill(values: tf.Tensor, size: int, filler: int) -> tf.Tensor:
    """Lengthens the last axis to `size`."""
    shape = tf.shape(values)
    passed = checks.require(
        shape[-1] <= size,
        f"The batch has {{count}} ids, more than size={size}. Raise size, or use smaller batches.",
        lambda: {"count": shape[-1]},
    )
    missing = checks.after(passed, tf.concat([shape[:-1], [size - shape[-1]]], 0))
    filled = tf.concat([values, tf.fill(missing, tf.constant(filler, values.dtype))], -1)
    filled.set_shape(values.shape[:-1].concatenate([size]))
    return filled
