"""Finds a table's optimizer state, and names it so that a file does not depend on table order."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_embag._internals import (
    keras_optimizers,
)
from tf_embag._weak import ByIdentity
from tf_embag.distribute import shards

Slots = dict[str, list[keras.Variable]]
"""Optimizer state by Keras's name for it, such as "momentum", with a variable for each shard."""


class _Label(NamedTuple):
    name: str | None  # None once the layer has dropped the weight
    group: object  # the same for all shards of a table


_labels: ByIdentity[_Label] = ByIdentity()


def save_by_name(weights: Sequence[keras.Variable], name: str | None) -> None:
    """Saves the state of one weight, or one table's shards, under `name`; with None, not at all."""
    label = _Label(name, object())
    for weight in weights:
        _labels[weight] = label


def built_optimizer(model: keras.Layer, optimizer: Any = None) -> Any:
    """`optimizer`, or else the one that the model is compiled with, or None."""
    optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
    if optimizer is not None and not optimizer.built:
        # Slots must be made under the strategy that the model was built under.
        strategy = getattr(model, "distribute_strategy", None)
        outside = strategy is not None and not tf.distribute.has_strategy()
        with strategy.scope() if strategy and outside else contextlib.nullcontext():
            optimizer.build(model.trainable_variables)
    return optimizer


def inner_optimizers(optimizer: Any) -> list[Any]:
    """Those that a `Split`, a `MultiOptimizer` or a `LossScaleOptimizer` passes gradients to."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return [optimizer.inner_optimizer]
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):
        return list(optimizer.optimizers)
    return []


def optimizer_of(weight: Any, optimizer: Any) -> Any:
    """`optimizer`, or the one inside it, that updates the weight. None if there is none."""
    if inner := inner_optimizers(optimizer):
        return next(filter(None, (optimizer_of(weight, one) for one in inner)), None)
    return optimizer if any(x is weight for x in keras_optimizers.trained_by(optimizer)) else None


def slots_of(weights: Sequence[Any], optimizer: Any) -> Slots:
    """The state that an optimizer without inner ones keeps for a weight, or a table's shards."""
    found = [_slots_of_one(weight, optimizer) for weight in weights]
    slots = {name: [own[name] for own in found] for name in found[0]}
    if len(weights) == 1:
        return slots
    # State without an entry for each row, such as Adafactor's for the columns, cannot be joined.
    rows = [weight.shape[:1] for weight in weights]
    return {name: own for name, own in slots.items() if [x.shape[:1] for x in own] == rows}


def _slots_of_one(weight: Any, optimizer: Any) -> dict[str, keras.Variable]:
    if isinstance(optimizer, keras_optimizers.OptimizerHooks):
        return optimizer.slots_for(weight)
    # Keras names a slot after its weight's path, and then after its kind.
    prefix = re.sub("[/:]", "_", getattr(weight, "path", weight.name)) + "_"
    slots: dict[str, keras.Variable] = {}
    for attribute, slot in keras_optimizers.variables_in_parallel(optimizer, weight).items():
        kind = slot.name.removeprefix(prefix)
        slots[attribute if kind == slot.name or kind in slots else kind] = slot
    return slots


class SavedState(NamedTuple):
    """An optimizer's own variables as a file holds them. Each entry is a list of shards."""

    by_name: Slots  # under "<number among the weights of that name>.<weight>.<slot>"
    by_position: list[list[keras.Variable]]


def saved_state(optimizer: Any) -> SavedState:
    """Leaves out the variables of inner optimizers, and the state of tables since quantized."""
    inner = inner_optimizers(optimizer)
    taken = {id(variable) for one in inner for variable in one.variables}
    by_name: Slots = {}
    seen: Counter[str] = Counter()  # each EmbeddingBag calls its table "embeddings"
    for label, weights in [] if inner else _labelled_weights(optimizer):
        slots = slots_of(weights, optimizer)
        taken.update(id(shard) for own in slots.values() for shard in own)
        if label.name is not None:
            by_name |= {f"{seen[label.name]}.{label.name}.{slot}": x for slot, x in slots.items()}
            seen[label.name] += 1
    return SavedState(by_name, [own for own in by_position(optimizer) if id(own[0]) not in taken])


def by_position(optimizer: Any) -> list[list[keras.Variable]]:
    """`optimizer.variables`, with the shards of one slot together at the place of the first."""
    slot_of = {id(shard): own for own in _sharded_slots(optimizer) for shard in own}
    groups = ((x, slot_of.get(id(x), [x])) for x in optimizer.variables)
    return [group for variable, group in groups if group[0] is variable]


def _sharded_slots(optimizer: Any) -> list[list[keras.Variable]]:
    if inner := inner_optimizers(optimizer):
        return [own for one in inner for own in _sharded_slots(one)]
    tables = [
        x for x in shards.group_by_table(keras_optimizers.trained_by(optimizer)) if len(x) > 1
    ]
    return [own for weights in tables for own in slots_of(weights, optimizer).values()]


def _labelled_weights(optimizer: Any) -> list[tuple[_Label, list[Any]]]:
    groups: dict[_Label, list[Any]] = {}
    for weight in keras_optimizers.trained_by(optimizer):
        if (label := _labels.get(weight)) is not None:
            groups.setdefault(label, []).append(weight)
    return [(label, shards.group_by_table(own)[0]) for label, own in groups.items()]
