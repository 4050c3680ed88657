"""Optimizer steps in stock ops."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from tf_embag import _assertions
from tf_embag.backends.marks import mark_written
from tf_embag.backends.portable.grouping import Groups, are_in_range
from tf_embag.backends.portable.rounding import round_stochastically
from tf_embag.backends.portable.rules import RULES
from tf_embag.backends.step import Step, Target


def update(targets: list[Target], step: Step) -> None:
    """Moves the rows whose summed `IndexedSlices` gradient is not all zero."""
    grouped = [_group(t.name, t.gradient, t.variable.shape[0]) for t in targets]
    with tf.control_dependencies([check for _, _, assertions in grouped for check in assertions]):
        for target, (groups, sums, _) in zip(targets, grouped, strict=True):
            variables = [target.variable, *target.slots]
            old = [groups.read(variable) for variable in variables]
            new = _apply(target, step, sums, old, groups.rows, only_touched=True)
            mark_written(target.variable, groups.rows, list(map(groups.write, variables, new)))


def update_dense(target: Target, step: Step) -> None:
    """Moves every row, as Keras does for a dense gradient."""
    variables = [target.variable, *target.slots]
    old = [tf.convert_to_tensor(variable) for variable in variables]
    rows = tf.range(math.prod(target.variable.shape[:1]), dtype=tf.int64)
    new = _apply(target, step, target.gradient, old, rows, only_touched=False)
    for variable, values in zip(variables, new, strict=True):
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=values)


def sum_repeats(name: str, gradient: tf.IndexedSlices, rows: int) -> tf.IndexedSlices:
    groups, sums, assertions = _group(name, gradient, rows)
    return tf.IndexedSlices(sums, _assertions.after(assertions, groups.rows), gradient.dense_shape)


def _group(name: str, gradient: tf.IndexedSlices, rows: int) -> tuple[Groups, tf.Tensor, list[Any]]:
    ids = tf.reshape(gradient.indices, [-1])
    groups = Groups.of(ids, rows)
    checks = [] if are_in_range(ids, rows) else _check_ids(name, ids, rows)
    return groups, _sum(groups, gradient.values), checks


def _check_ids(name: str, ids: tf.Tensor, rows: int) -> list[Any]:
    wide = tf.cast(ids, tf.int64)
    return _assertions.require_none(
        (wide < 0) | (wide >= rows),
        f"Id {{id}} at position {{position}} of a gradient is outside table '{name}', which has "
        f"{rows} rows.",
        id=wide,
    )


def _sum(groups: Groups, values: tf.Tensor) -> tf.Tensor:
    if values.dtype.size == 2:
        return groups.sum(tf.cast(values, tf.float32))
    merge = _segment_sum_behind(values)
    if merge is None:
        return groups.sum(values)
    # A sum of sums, as after the portable lookup: one pass will do, and the graph drops the other.
    terms, segments, _ = merge.inputs
    group = tf.where(segments >= 0, tf.gather(groups.group_of_id, tf.maximum(segments, 0)), -1)
    return tf.math.unsorted_segment_sum(terms, group, tf.size(groups.rows))


def _segment_sum_behind(values: tf.Tensor) -> tf.Operation | None:
    """The `UnsortedSegmentSum` whose `[n, width]` output this is, in the graph being traced."""
    shape = values.shape
    if not tf.is_symbolic_tensor(values) or shape.rank != 2 or shape[1] is None:
        return None
    while values.shape.rank == 2 and values.shape[1] == shape[1] and not values.op.control_inputs:
        if values.op.type == "UnsortedSegmentSum" and values.op.inputs[1].shape.rank == 1:
            return values.op
        if values.op.type not in ("Identity", "Reshape"):
            break
        values = values.op.inputs[0]
    return None


def _apply(
    target: Target,
    step: Step,
    gradient: tf.Tensor,
    old: list[tf.Tensor],
    rows: tf.Tensor,
    only_touched: bool,
) -> list[tf.Tensor]:
    """The new values of the variable's and the slots' `rows`, from their `old` ones."""
    variables = [target.variable, *target.slots]
    widths = [math.prod(variable.shape[1:]) for variable in variables]
    flat = [tf.reshape(x, [tf.size(rows), width]) for x, width in zip(old, widths, strict=True)]
    decay, *settings = tf.unstack(step.settings)
    w = tf.cast(flat[0], decay.dtype)
    g = tf.reshape(tf.cast(gradient, decay.dtype), tf.shape(w))
    touched = tf.reduce_any(g != 0, 1, keepdims=True)
    if step.penalizes:
        g += w * settings.pop()
    if step.decays:
        w -= w * decay * settings[0]
    new = RULES[step.rule](w, g, *flat[1:], *settings)
    if old[0].dtype != decay.dtype:
        whole_rows = tf.cast(rows, tf.int64) + target.first_row
        new[0] = round_stochastically(new[0], old[0].dtype, step.seed, step.number, whole_rows)
    if only_touched:
        new = [tf.where(touched, after, before) for after, before in zip(new, flat, strict=True)]
    return [tf.reshape(after, tf.shape(before)) for after, before in zip(new, old, strict=True)]
