"""Operations on gradients that keep the sparse ones sparse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_embag.backends.source import math_type
from tf_embag.distribute import devices, shards

OnDense = Callable[[list[Any]], list[Any]]


class _DivisibleSlices(tf.IndexedSlices):
    def __truediv__(self, scale: Any) -> tf.IndexedSlices:
        with devices.beside(self.values):
            return tf.IndexedSlices(self.values / scale, self.indices, self.dense_shape)


def divisible(gradient: Any) -> Any:
    """A gradient that Keras can divide by the loss scale, without underflow in half precision."""
    if gradient is None:
        return None
    with devices.beside(gradient):
        gradient = tf.cast(gradient, math_type(tf.as_dtype(gradient.dtype).name))
    if isinstance(gradient, tf.IndexedSlices):
        return _DivisibleSlices(gradient.values, gradient.indices, gradient.dense_shape)
    return gradient


def without_detours(gradient: Any, variable: Any) -> Any:
    """For a table on the host: the same gradient, made without a trip to the GPU and back.

    TensorFlow passes slices through `Identity`, and joins those of several lookups, on the GPU.
    """

    def direct(tensor: tf.Tensor) -> tf.Tensor:
        if not tf.is_symbolic_tensor(tensor) or tensor.op.control_inputs:
            return tensor
        if tensor.op.type == "ConcatV2":
            *parts, axis = tensor.op.inputs
            return tf.concat(list(map(direct, parts)), axis)
        return direct(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor

    if not isinstance(gradient, tf.IndexedSlices) or devices.host_of(variable) is None:
        return gradient
    with devices.beside(variable):
        values, rows = direct(gradient.values), direct(gradient.indices)
    return tf.IndexedSlices(values, rows, gradient.dense_shape)


def map_values(function: OnDense, gradients: list[Any]) -> list[Any]:
    """Applies a function of a list of dense gradients, with slices' values standing for them."""
    values = function([g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients])
    return [
        tf.IndexedSlices(new, old.indices, old.dense_shape)
        if isinstance(old, tf.IndexedSlices)
        else new
        for old, new in zip(gradients, values, strict=True)
    ]


def clip_values(clip: OnDense, gradients: list[Any], variables: list[Any]) -> list[Any]:
    """Keras's `clip` by value, beside each variable."""
    clipped = []
    for gradient, variable in zip(gradients, variables, strict=True):
        with devices.beside(variable):
            clipped += clip([gradient])
    return clipped


def clip_norms(clip: OnDense, gradients: list[Any], variables: list[Any]) -> list[Any]:
    """Keras's `clip` by norm, for which a table's shards count as one and only norms cross."""
    tables = [shards.place(variable).table for variable in variables]
    squares: dict[int, tf.Tensor] = {}
    for gradient, variable, table in zip(gradients, variables, tables, strict=True):
        with devices.beside(variable):
            square = tf.reduce_sum(tf.square(gradient))
        squares[table] = squares.get(table, 0) + square
    norms = [tf.sqrt(square)[None] for square in squares.values()]
    factors = dict(zip(squares, map(tf.math.divide_no_nan, clip(norms), norms), strict=True))
    clipped = []
    for gradient, variable, table in zip(gradients, variables, tables, strict=True):
        with devices.beside(variable):
            clipped.append(gradient * factors[table][0])
    return clipped


def all_rows(dense: tf.Tensor) -> tf.IndexedSlices:
    with devices.beside(dense):
        return tf.IndexedSlices(dense, tf.range(dense.shape[0], dtype=tf.int64))


def no_rows(table: Any) -> tf.IndexedSlices:
    with devices.beside(table):
        values, rows = tf.zeros([0, *table.shape[1:]], table.dtype), tf.zeros([0], tf.int64)
        return tf.IndexedSlices(values, rows, tf.constant(list(table.shape), tf.int64))


def with_row_l2(dense: tf.Tensor, table: Any, row_l2: float) -> tf.Tensor:
    """A table's dense gradient, with that of `row_l2` in the rows where it is not all zero."""
    math = math_type(table.dtype.name)
    dense, values = tf.cast(dense, math), tf.cast(tf.convert_to_tensor(table), math)
    touched = tf.reduce_any(dense != 0, list(range(1, table.shape.rank)), keepdims=True)
    return tf.where(touched, dense + values * (2 * row_l2), dense)
