"""Carries an optimizer's state over in a warm start."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_embag._internals import (
    keras_optimizers,
)
from tf_embag.distribute import shards
from tf_embag.distribute.rows import VariableRows, in_blocks
from tf_embag.retraining.earlier_model import EarlierModel
from tf_embag.retraining.table_moves import TableMove
from tf_embag.retraining.weight_moves import WeightMove
from tf_embag.tables.optimizer_state import inner_optimizers, optimizer_of, slots_of


class StateMove:
    """Copies the state of each weight whose old and new optimizers follow the same rule."""

    def __init__(self, new: Any, old: Any, source: EarlierModel) -> None:
        self._new, self._old, self._source = new, old, source
        self._counted: dict[int, Any] = {}  # the new optimizers that have taken a step count

    def copy(self, new: Sequence[Any], old: Sequence[Any], move: TableMove | WeightMove) -> bool:
        """For a weight or a table's shards, once their values are in place."""
        if self._new is None or self._old is None or not (new and old):
            return False
        ours, theirs = optimizer_of(new[0], self._new), optimizer_of(old[0], self._old)
        if not self._alike(ours, theirs):
            return False
        if id(ours) not in self._counted:
            self._counted[id(ours)] = ours
            self._copy_counts(ours, theirs)
        old_slots = slots_of(old, theirs)
        for name, slot in slots_of(new, ours).items():
            if name in old_slots:
                self._copy_slot(slot, old_slots[name], move)
        return True

    def start_averages(self) -> None:
        """Keras starts a moving average at step 0, which a copied step count would skip."""
        for optimizer in _leaves(self._new):
            for weights in shards.group_by_table(keras_optimizers.trained_by(optimizer)):
                average = slots_of(weights, optimizer).get("average")
                if average is not None and len(weights) == 1 and len(weights[0].shape) != 2:
                    average[0].assign(tf.cast(weights[0], average[0].dtype))
                elif average is not None:
                    new, values = VariableRows(average), VariableRows(weights)
                    for rows in in_blocks(None, [new]):
                        new.write(rows, values.read(rows))

    def finish(self) -> None:
        """Copies what a `Split` or a `LossScaleOptimizer` keeps for itself."""
        new, old = self._new, self._old
        while self._counted and inner_optimizers(new) and self._alike(new, old):
            self._copy_counts(new, old)
            new, old = inner_optimizers(new)[0], inner_optimizers(old)[0]

    def _alike(self, new: Any, old: Any) -> bool:
        """A row optimizer follows the rule of Keras's optimizer of that name."""
        if new is None or old is None or not self._source.has(keras_optimizers.step_counter(old)):
            return False
        return _rule(new) == _rule(old)

    def _copy_counts(self, new: Any, old: Any) -> None:
        """The variables that belong to no weight. The learning rate stays the new model's own."""
        for variable, old_variable in zip(_counts(new), _counts(old), strict=False):
            if self._source.has(old_variable):
                variable.assign(self._source.value(old_variable))

    def _copy_slot(
        self, new: Sequence[Any], old: Sequence[Any], move: TableMove | WeightMove
    ) -> None:
        if isinstance(move, WeightMove):
            move.copy(new[0], self._source.value(old[0]))
        elif move.has_rows_of_table(rows := self._source.slot(old)):
            if rows.shape[1:] == tuple(new[0].shape[1:]):
                move.copy(VariableRows(new), rows)
        elif (values := self._source.value(old[0])).shape == tuple(new[0].shape):
            new[0].assign(values)


def _rule(optimizer: Any) -> tuple[Any, ...]:
    settings = (
        bool(getattr(optimizer, name, None)) for name in ("momentum", "nesterov", "amsgrad")
    )
    return type(optimizer).__name__, *settings


def _leaves(optimizer: Any) -> list[Any]:
    if inner := inner_optimizers(optimizer):
        return [leaf for one in inner for leaf in _leaves(one)]
    return [] if optimizer is None else [optimizer]


def _counts(optimizer: Any) -> list[Any]:
    inner = inner_optimizers(optimizer)
    others = [variable for one in inner for variable in one.variables]
    for weight in [] if inner else keras_optimizers.trained_by(optimizer):
        others += [own[0] for own in slots_of([weight], optimizer).values()]
    taken = set(map(id, others))
    return [x for x in optimizer.variables if id(x) not in taken and x.name != "learning_rate"]
