"""Applies a row optimizer's rule: to many variables in one call, or to each copy of one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from tf_embag._internals import keras_weights
from tf_embag.backends import dispatch, marks
from tf_embag.backends.choice import device_kind, is_native
from tf_embag.backends.native import fusion
from tf_embag.backends.portable import update as portable_update
from tf_embag.backends.source import math_type
from tf_embag.backends.step import Step, Target
from tf_embag.distribute import devices, replicas, shards
from tf_embag.optimizers.gradients import with_row_l2
from tf_embag.optimizers.weights import is_half, name_of
from tf_embag.tables import position_weights
from tf_embag.tables.store import store_of, table_name_of, updating

if TYPE_CHECKING:
    from tf_embag.optimizers.base import RowOptimizer


class _Batch(NamedTuple):
    """What the variables of one call of an executor's update have in common."""

    dtype: str
    decays: bool
    penalizes: bool
    by_rows: bool
    home: str | None


def apply_rule(
    optimizer: RowOptimizer, gradients: list[Any], variables: list[Any], is_sparse: list[bool]
) -> None:
    """Takes gradients that have been clipped, and combined over replicas and batches."""
    with updating(variables):
        rate = optimizer.learning_rate
        batches: dict[_Batch, list[Target]] = {}
        for gradient, variable, by_rows in zip(gradients, variables, is_sparse, strict=True):
            _note_update(optimizer, gradient, variable, by_rows)
            if (batch := _batch_of(optimizer, variable, by_rows)) is None:
                update = _updater(optimizer, variable, by_rows)
                optimizer.on_each_copy(variable, update, gradient, rate)
            else:
                slices = gradient if by_rows else _as_slices(gradient)
                target = _target(optimizer, variable, variable, slices)
                batches.setdefault(batch, []).append(target)
        for batch, targets in batches.items():
            decay = optimizer.weight_decay if batch.decays else 0.0
            step = _step(optimizer, rate, batch.dtype, decay, batch.penalizes)
            if not batch.by_rows:
                step = replace(step, rule=optimizer.dense_rule(targets[0].variable), every_row=True)
            with devices.beside(targets[0].variable):
                dispatch.update(targets, step)


def _note_update(optimizer: RowOptimizer, gradient: Any, variable: Any, by_rows: bool) -> None:
    # A step moves the average of every row that has ever been trained.
    if optimizer.use_ema or not (by_rows and marks.updates_are_marked(_primary(variable))):
        optimizer.note_any_row(variable)
    if (store := store_of(variable)) is not None:
        store.costs.note_update(optimizer, _kind_of_update(gradient, variable, by_rows))


def _batch_of(optimizer: RowOptimizer, variable: Any, by_rows: bool) -> _Batch | None:
    """None for a variable that is updated alone."""
    mirrored = isinstance(keras_weights.unwrap(variable), tf.distribute.DistributedValues)
    if mirrored or optimizer.strategy().num_replicas_in_sync > 1:
        return None
    if not (by_rows or _is_among_many_small(variable)):
        return None
    return _Batch(
        tf.as_dtype(variable.dtype).name,
        _may_be_nonzero(optimizer.decay_of(variable)),
        _penalizes(optimizer, variable, by_rows),
        by_rows,
        devices.home_of(variable),
    )


def _penalizes(optimizer: RowOptimizer, variable: Any, by_rows: bool) -> bool:
    """A matrix with a sparse gradient is a table too, whoever made it."""
    is_table = table_name_of(variable) is not None or (by_rows and len(variable.shape) == 2)
    return optimizer.row_l2 > 0 and is_table


def _updater(optimizer: RowOptimizer, variable: Any, by_rows: bool) -> Callable[..., None]:
    """A function that updates one replica's copy of `variable`."""
    decay, penalizes = optimizer.decay_of(variable), _penalizes(optimizer, variable, by_rows)
    slots = _slots(optimizer, variable)
    keras_can = not is_half(variable) and all(slot.shape == variable.shape for slot in slots)

    def update(copy: tf.Variable, gradient: Any, rate: Any) -> None:
        if penalizes and not by_rows:
            gradient = with_row_l2(gradient, copy, optimizer.row_l2)
        if keras_can and not by_rows:
            if _may_be_nonzero(decay):
                copy.assign_sub(copy * tf.cast(decay, copy.dtype) * tf.cast(rate, copy.dtype))
            optimizer.update_step(gradient, copy, rate)
            return
        target = _target(optimizer, variable, copy, gradient)
        step = _step(optimizer, rate, copy.dtype.name, decay, penalizes and by_rows)
        if by_rows:
            dispatch.update([target], step)
        else:
            portable_update.update_dense(target, replace(step, rule=optimizer.dense_rule(variable)))

    return update


def _slots(optimizer: RowOptimizer, variable: Any) -> list[Any]:
    return [optimizer.slot_of(variable, name) for name in optimizer.rule()[1]]


def _target(optimizer: RowOptimizer, variable: Any, copy: Any, gradient: Any) -> Target:
    slots, first_row = _slots(optimizer, variable), shards.place(variable).first_row
    return Target(name_of(variable), keras_weights.unwrap(copy), slots, gradient, first_row)


def _step(optimizer: RowOptimizer, rate: Any, dtype: str, decay: float, penalizes: bool) -> Step:
    math = math_type(dtype)
    rate = tf.cast(tf.convert_to_tensor(rate), math)
    settings = [
        tf.cast(tf.convert_to_tensor(x, dtype_hint=math), math)
        for x in (decay, rate, *optimizer.settings(rate), *[2 * optimizer.row_l2] * penalizes)
    ]
    number, decays = tf.cast(optimizer.calls_so_far(), tf.int64), _may_be_nonzero(decay)
    return Step(optimizer.rule()[0], tf.stack(settings), decays, number, optimizer.seed, penalizes)


def _is_among_many_small(variable: Any) -> bool:
    """Position weights share one call of the op, where Keras's update takes many nodes for each."""
    if not position_weights.is_one(variable) or is_half(variable):
        return False
    device = _primary(variable).device
    return device_kind(device) == "CPU" and is_native(device)


def _as_slices(vector: tf.Tensor) -> tf.IndexedSlices:
    return tf.IndexedSlices(vector, tf.constant([*range(vector.shape[0])], tf.int64))


def _kind_of_update(gradient: Any, variable: Any, by_rows: bool) -> str:
    if not by_rows:
        return "dense"
    primary = _primary(variable)
    fused = fusion.origin_of(gradient) and is_native(primary.device, primary.dtype.name)
    return "fused" if fused else "sparse"


def _may_be_nonzero(decay: Any) -> bool:
    return tf.is_tensor(decay) or bool(decay)


def _primary(variable: Any) -> Any:
    return replicas.copies_of(keras_weights.unwrap(variable))[0]
