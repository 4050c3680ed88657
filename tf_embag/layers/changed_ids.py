"""Finds, in a graph, ids that Keras has changed to fit a `keras.Input`.

Keras makes sparse ids dense, with zeros in the gaps, and narrows integers without a check. An
eager call leaves no trace of either, so there only `tf_embag.Model` can refuse them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_embag import _assertions
from tf_embag._internals import tf_functions
from tf_embag.ids.conversion import values_of, with_values
from tf_embag.tables.table import Table

_RESHAPES = ("ExpandDims", "Squeeze", "Reshape")


def as_meant(ids: Any, what: str, tables: Sequence[Table], masked: bool) -> Any:
    """`ids`, or the integers that they were made from, once they are known to be right.

    `what` names them, `tables` are those that read them, and `masked` is for ids with a Keras mask.
    """
    if not tf.is_tensor(ids) or not tf.is_symbolic_tensor(values := values_of(ids)):
        return ids
    steps = _steps_behind(values)
    narrowed = next((op.inputs[0] for op in reversed(steps) if _narrows(op)), None)
    if narrowed is not None:
        keyed = any(table.keys is not None for table in tables)
        if any(op.type in _RESHAPES for op in steps):
            narrowed = tf.ensure_shape(tf.reshape(narrowed, tf.shape(values)), values.shape)
        values = _not_narrowed(values, narrowed, what, keyed)
    if not masked and any(table.padding_idx != 0 for table in tables):
        values = _without_gaps(values, steps[-1], what)
    return ids if values is values_of(ids) else with_values(ids, values)


def _steps_behind(values: tf.Tensor) -> list[tf.Operation]:
    """The ops that gave the values their type and shape, and last the one that made them."""
    steps = [values.op]
    while _passes_ids_on(steps[-1]):
        steps.append(steps[-1].inputs[0].op)
    return steps


def _passes_ids_on(op: tf.Operation) -> bool:
    # An op that waits for another has been checked, as by `tf_embag.Model`.
    if op.type not in ("Cast", "Identity", *_RESHAPES) or op.control_inputs:
        return False
    return op.inputs[0].dtype != tf.bool  # a flag is an id of its own, whatever it was made from


def _narrows(op: tf.Operation) -> bool:
    if op.type != "Cast" or op.control_inputs:
        return False
    source, target = op.inputs[0].dtype, op.outputs[0].dtype
    return source.is_integer and target.is_integer and target.size < source.size


def _without_gaps(values: tf.Tensor, maker: tf.Operation, what: str) -> tf.Tensor:
    if maker.type != "SparseToDense" or tf.get_static_value(maker.inputs[3]) != 0:
        return values
    message = (
        f"The sparse ids of {what} were made dense, so every gap would read id 0. Start the model "
        'with keras.Input(..., sparse=True, dtype="int64"), or fill the gaps with tf_embag.NO_ID.'
    )
    if tf_functions.tracing_for_xla():  # which could not raise for a gap
        raise ValueError(message)
    full = tf.shape(maker.inputs[0])[0] == tf.size(maker.outputs[0])
    return _assertions.after(_assertions.require(full, message), values)


def _not_narrowed(values: tf.Tensor, wide: tf.Tensor, what: str, keyed: bool) -> tf.Tensor:
    """An id that wrapped is outside its table again. A key would be valid, but only in a graph."""
    if not keyed:
        return wide
    wrapped = tf.cast(values, wide.dtype) != wide
    assertions = _assertions.require(
        ~tf.reduce_any(wrapped),
        f"The keys of {what} were cast to {values.dtype.name}, which cannot hold {{key}}. Give the "
        f"keras.Input the type {wide.dtype.name}.",
        lambda: {"key": tf.reduce_max(tf.where(wrapped, wide, wide.dtype.min))},
    )
    return _assertions.after(assertions, wide)
