"""Counts, cuts and joins the examples of a batch, whatever the forms of its tensors."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_embag import _assertions


def count(data: Any) -> tf.Tensor:
    """The number of examples, by the batch's last tensor: the labels or weights, if it has any."""
    return _rows(next(x for x in reversed(tf.nest.flatten(data)) if _has_rows(x)))


def checked_count(data: Any) -> tf.Tensor:
    """The number of examples, once every tensor is known to have a row for each."""
    rows = tf.stack([_rows(x) for x in tf.nest.flatten(data) if _has_rows(x)])
    least, most = tf.reduce_min(rows), tf.reduce_max(rows)
    assertions = _assertions.require(
        least == most,
        "A batch is divided among the replicas by rows, but one of its tensors has {least} rows "
        "and another has {most}. Give every input a row for each example: for flat ids with "
        "offsets, use a tf.RaggedTensor.",
        lambda: {"least": least, "most": most},
    )
    return _assertions.after(assertions, least)


def take(data: Any, start: tf.Tensor, stop: tf.Tensor, size: int | None = None) -> Any:
    """The examples from `start` to `stop`. `size` is their number, if that is known."""
    return tf.nest.map_structure(lambda x: _slice(x, start, stop, size), data)


def concatenate(outputs: list[Any]) -> Any:
    """The outputs of several batches, as those of one."""

    def join(*parts: Any) -> Any:
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
        return tf.stack(parts) if parts[0].shape.rank == 0 else tf.concat(parts, 0)

    return outputs[0] if len(outputs) == 1 else tf.nest.map_structure(join, *outputs)


def _has_rows(x: Any) -> bool:
    return x is not None and x.shape.rank != 0


def _rows(x: Any) -> tf.Tensor:
    return tf.cast(x.nrows(), tf.int32) if isinstance(x, tf.RaggedTensor) else tf.shape(x)[0]


def _slice(x: Any, start: tf.Tensor, stop: tf.Tensor, size: int | None) -> Any:
    if not _has_rows(x):
        return x
    if isinstance(x, tf.SparseTensor):
        corner = tf.cast(tf.pad([start], [[0, x.shape.rank - 1]]), tf.int64)
        shape = tf.concat([[tf.cast(stop - start, tf.int64)], x.dense_shape[1:]], 0)
        part = tf.sparse.slice(x, corner, shape)
        part = tf.SparseTensor(part.indices, part.values, shape)
        part.set_shape([size, *x.shape[1:]])
        return part
    if not isinstance(x, tf.RaggedTensor):
        part = x[start:stop]
        return part if size is None else tf.ensure_shape(part, [size, *x.shape[1:]])
    # RaggedTensor's own slicing takes several times as many ops, and loses the known sizes.
    if (length := x.shape[1]) is not None:
        values = _slice(x.values, start * length, stop * length, size and size * length)
        rows = tf.cast(stop - start, x.row_splits.dtype) if size is None else size
        return tf.RaggedTensor.from_uniform_row_length(
            values, tf.cast(length, x.row_splits.dtype), rows, validate=False
        )
    splits = _slice(x.row_splits, start, stop + 1, size and size + 1)
    first, last = (tf.cast(splits[end], tf.int32) for end in (0, -1))
    values = _slice(x.values, first, last, None)
    return tf.RaggedTensor.from_row_splits(values, splits - splits[0], validate=False)
