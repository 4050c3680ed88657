"""Finds the op that made a gradient, so that an update can take its inputs and never store it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_embag.backends.source import math_type
from tf_embag.backends.step import Step, Target

_GRADIENT_OPS = ("EmbagDirectTableGrad", "EmbagTableGrad")


class Origin(NamedTuple):
    """A gradient op, and the place of a table's gradient among those that it gives."""

    op: tf.Operation
    place: int


def origin_of(
    gradient: tf.IndexedSlices, op_types: tuple[str, ...] = _GRADIENT_OPS
) -> Origin | None:
    """Where in the graph being traced a gradient op gave these slices, if they are unchanged."""
    if not (tf.is_symbolic_tensor(gradient.values) and tf.is_symbolic_tensor(gradient.indices)):
        return None
    sums, rows = original(gradient.values), original(gradient.indices)
    op = sums.op
    if op.type not in op_types or rows.op is not op:
        return None
    paired = sums.value_index == rows.value_index + len(op.outputs) // 2
    return Origin(op, rows.value_index) if paired and not op.control_inputs else None


def original(tensor: tf.Tensor) -> tf.Tensor:
    # An Identity that waits for something, such as a user's check, must stay in the way.
    while tensor.op.type == "Identity" and not tensor.op.control_inputs:
        tensor = tensor.op.inputs[0]
    return tensor


def step_arguments(targets: list[Target], step: Step) -> dict[str, Any]:
    return {
        "tables": [target.variable.handle for target in targets],
        "slots": [slot.handle for target in targets for slot in target.slots],
        "settings": step.settings,
        "step": step.number,
        "storage": targets[0].variable.dtype.name,
        "rule": step.rule,
        "seed": step.seed % 2**32,
        "first_rows": [target.first_row for target in targets],
    }


def as_matrix(gradient: tf.IndexedSlices) -> tf.Tensor:
    """The slices as `[n, width]`, in the math type."""
    values = tf.cast(gradient.values, math_type(gradient.dtype.name))
    if values.shape.rank == 2:
        return values
    static = values.shape[1:]
    if static.num_elements():
        return tf.reshape(values, [-1, static.num_elements()])
    return tf.reshape(values, [tf.size(gradient.indices), tf.reduce_prod(tf.shape(values)[1:])])


def sum_repeats(
    gradient: tf.IndexedSlices, add_up: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
) -> tf.IndexedSlices:
    """`add_up` takes the slices as a matrix, and gives the distinct rows and their sums."""
    if origin_of(gradient) is not None:  # which has no repeats
        values = tf.cast(gradient.values, math_type(gradient.dtype.name))
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    ids, sums = add_up(as_matrix(gradient))
    if gradient.values.shape.rank != 2:
        sums = tf.reshape(sums, tf.concat([tf.shape(ids), tf.shape(gradient.values)[1:]], 0))
    return tf.IndexedSlices(sums, ids, gradient.dense_shape)
