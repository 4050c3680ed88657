"""Makes the tensors of a batch from records, inside the dataset's graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_embag.backends import library
from tf_embag.data.outputs import Output
from tf_embag.ids.limits import NO_ID

_Flat = tuple[tf.Tensor, Sequence[tf.Tensor]]  # values, and row splits from the outermost in


def read_records(
    outputs: Sequence[Output], data: tf.Tensor, offsets: tf.Tensor, rows: tf.Tensor
) -> list[Any]:
    """Each output's tensor for those rows. `data` is bytes for the op, or one string without it."""
    read = _read_portably if data.dtype == tf.string else _read_natively
    count = rows.shape[0] or tf.size(rows, tf.int64)
    flat = zip(outputs, read(outputs, data, offsets, rows), strict=True)
    return [_in_form(output, _shaped(output, count, *parts)) for output, parts in flat]


def _read_natively(
    outputs: Sequence[Output], data: tf.Tensor, offsets: tf.Tensor, rows: tf.Tensor
) -> Iterator[_Flat]:
    depths = [output.depth for output in outputs]
    values, splits = library.ops().embag_read_records(
        data,
        offsets,
        rows,
        T=[output.dtype for output in outputs],
        N=sum(depths),
        depths=depths,
        repeats=[output.repeats for output in outputs],
    )
    remaining = iter(splits)
    for own, depth in zip(values, depths, strict=True):
        yield own, [next(remaining) for _ in range(depth)]


def _read_portably(
    outputs: Sequence[Output], data: tf.Tensor, offsets: tf.Tensor, rows: tf.Tensor
) -> Iterator[_Flat]:
    cursors = tf.gather(offsets, rows)  # where each record's next part starts

    def take(bounds: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        nonlocal cursors
        sizes = (bounds[1:] - bounds[:-1]) * dtype.size
        taken = tf.strings.reduce_join(tf.strings.substr(data, cursors, sizes))
        cursors += sizes
        items = tf.reshape(tf.io.decode_raw(taken, tf.uint8), [-1, dtype.size])
        items = items > 0 if dtype == tf.bool else tf.bitcast(items, dtype)
        return tf.reshape(items, [-1])

    for output in outputs:
        bounds, splits = tf.range(tf.size(rows, tf.int64) + 1) * output.repeats, []
        for _ in range(output.depth + (output.dtype == tf.string)):
            lengths = tf.cast(take(bounds, tf.uint32), tf.int64)
            splits.append(tf.pad(tf.cumsum(lengths), [[1, 0]]))
            bounds = tf.gather(splits[-1], bounds)
        if output.dtype != tf.string:
            yield take(bounds, output.dtype), splits
            continue
        sizes = bounds[1:] - bounds[:-1]
        text = tf.strings.reduce_join(tf.strings.substr(data, cursors, sizes))
        cursors += sizes
        yield tf.ensure_shape(tf.strings.substr(text, splits.pop()[:-1], lengths), [None]), splits


def _shaped(output: Output, count: Any, tensor: Any, splits: Sequence[tf.Tensor]) -> Any:
    # Only shapes are set where that is enough: with many columns, each further op shows.
    known = count if isinstance(count, int) else None
    if not splits:
        if output.shape:
            return tf.reshape(tensor, [count, *output.shape])
        tensor.set_shape([known])
        return tensor
    splits[0].set_shape([known and known * output.repeats + 1])
    lengths = output.shape[len(output.fixed) :]
    for length, own in zip(lengths[::-1], splits[::-1], strict=True):
        if length is None:
            tensor = tf.RaggedTensor.from_row_splits(tensor, own, validate=False)
        elif isinstance(tensor, tf.RaggedTensor):
            tensor = tf.RaggedTensor.from_uniform_row_length(tensor, length, validate=False)
        else:
            tensor = tf.reshape(tensor, [tf.size(own) - 1, length, *tensor.shape[1:]])
    for axis, length in reversed(list(enumerate(output.fixed))):
        rows = None if axis else known
        tensor = tf.RaggedTensor.from_uniform_row_length(tensor, length, rows, validate=False)
    return tensor


def _in_form(output: Output, tensor: Any) -> Any:
    if output.form == "ragged" and output.shape and not isinstance(tensor, tf.RaggedTensor):
        return tf.RaggedTensor.from_tensor(tensor)
    if output.form == "ragged" or not isinstance(tensor, tf.RaggedTensor):
        return tensor
    if output.form == "sparse":
        return _sparse(output, tensor)
    return tensor.to_tensor(NO_ID if output.dtype in (tf.int32, tf.int64) else None)


def _sparse(output: Output, ragged: tf.RaggedTensor) -> tf.SparseTensor:
    sparse = ragged.to_sparse()
    lengths = tf.unstack(sparse.dense_shape, 1 + len(output.sparse_shape))
    checks = []
    for axis, length in enumerate(output.sparse_shape, 1):
        if length is not None:
            message = f"Column '{output.name}' has a list that is longer than its input, {length}."
            checks.append(tf.debugging.Assert(lengths[axis] <= length, [message]))
            lengths[axis] = tf.constant(length, tf.int64)
    with tf.control_dependencies(checks):
        return tf.SparseTensor(tf.identity(sparse.indices), sparse.values, tf.stack(lengths))
