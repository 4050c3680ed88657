"""Gives a TPU's sparse gradient a fixed size, when only XLA will know its true one.

The cores can exchange rows only if all have the same number. An input that was padded for XLA has
a known largest size, which is traced here through the ops that cannot lengthen a tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_embag._internals import tf_tpu

_ELEMENTWISE = {
    *("Identity", "EnsureShape", "Cast", "SelectV2", "Neg", "AddV2", "Sub", "Mul"),
    *("FloorMod", "FloorDiv", "Minimum", "Maximum", "BitwiseAnd", "BitwiseXor", "RightShift"),
}


def of_fixed_size(slices: Any) -> Any:
    """The same gradient, lengthened with slices of zeros if its largest size can be told."""
    if not isinstance(slices, tf.IndexedSlices) or tf_tpu.tpu_step()[0] is None:
        return slices
    most = None if slices.indices.shape[0] is not None else _most_rows(slices.indices)
    if most is None:
        return slices
    places = tf.range(tf.size(slices.indices))
    values, rows = (
        tf.math.unsorted_segment_sum(part, places, most) for part in (slices.values, slices.indices)
    )
    return tf.IndexedSlices(values, rows, slices.dense_shape)


def _most_rows(tensor: tf.Tensor) -> int | None:
    @functools.cache
    def of(op: tf.Operation, output: int) -> int | None:
        return _through(op, output, lambda x: of(x.op, x.value_index))

    return of(tensor.op, tensor.value_index)


def _through(op: tf.Operation, output: int, most: Callable[[tf.Tensor], int | None]) -> int | None:
    shape, inputs = op.outputs[output].shape, op.inputs
    if not shape.rank or shape[0] is not None:
        return shape[0] if shape.rank else None
    if op.type in _ELEMENTWISE:
        whole = [x for x in reversed(inputs) if x.shape.rank == shape.rank and x.shape[0] is None]
        return next(filter(None, map(most, whole)), None)
    if op.type == "XlaSetDynamicDimensionSize":
        return most(inputs[0])
    if shape.rank != 1:
        return None
    if op.type == "ConcatV2":
        parts = [most(x) for x in inputs[:-1]]
        return None if None in parts else sum(filter(None, parts))
    if op.type in ("Reshape", "TopKV2") and inputs[0].shape.rank == 1:
        return most(inputs[0])
    if op.type == "GatherV2" and inputs[0].shape.rank == 1:
        return most(inputs[1])
    if op.type == "StridedSlice" and inputs[0].shape.rank == 2:  # a column of sparse indices
        return most(inputs[0]) if op.get_attr("shrink_axis_mask") == 2 else None
    return None
