"""Checkpoints that hold all of a Keras model's training state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_embag._internals import (
    keras_layers,
    keras_weights,
    tf_checkpoints,
    tf_variables,
)
from tf_embag.distribute import shards
from tf_embag.layers import EmbeddingBagCollection, Tokenizer
from tf_embag.layers.base import BagLayer
from tf_embag.optimizers.split import named_optimizers
from tf_embag.retraining.naming import stores_of
from tf_embag.tables.keyed_store import keyed_checkpoints
from tf_embag.tables.optimizer_state import built_optimizer, by_position, saved_state


def checkpoint(model: keras.Layer, optimizer: Any = None) -> tf.train.Checkpoint:
    """A `tf.train.Checkpoint` of every variable of a built model and of its optimizer.

    `tf.train.Checkpoint(model)` silently leaves out state that Keras keeps in lists, such as the
    slots under `Split`. This one leaves out nothing, so that training resumes to the same bits.
    Each parameter server writes and reads its own shards, and the files restore with any number
    of shards, or on one machine. A collection's tables and their optimizer state are saved by name,
    so the features may be declared in another order. After `quantize`, it saves the packed tables,
    which restore into a model that is quantized in the same way.

    ```python
    path = tf_embag.checkpoint(model).save("checkpoints/step")
    tf_embag.checkpoint(fresh_model).restore(path).assert_consumed()
    ```

    Args:
        model: A built Keras model or layer.
        optimizer: By default, the one that the model was compiled with. It is built if need be.
    """
    if not model.built:
        raise ValueError(f"'{model.name}' has no variables yet: call it on a batch, or build it.")
    layout = _Layout(model, built_optimizer(model, optimizer))
    return tf_checkpoints.LiveCheckpoint(layout.current, layout.note_changes)


class _Layout:
    """Where each variable goes in the file. `quantize` replaces weights, so it can change."""

    def __init__(self, model: keras.Layer, optimizer: Any) -> None:
        self._model, self._optimizer = model, optimizer
        self._arrange()

    def current(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if list(map(id, self._model.variables)) != list(map(id, self._variables)):
            self._arrange()
        return self._saved, self._released

    def note_changes(self) -> None:
        for store in stores_of(self._model).values():
            store.changes.note_all()

    def _arrange(self) -> None:
        self._variables = self._model.variables
        self._sharded: dict[int, Any] = {}
        layers = keras_layers.all_layers(self._model)
        plans = {one: one.plan() for one in layers if isinstance(one, BagLayer) and one.built}
        keyed = [keyed_checkpoints(one.stores.values(), self._optimizer) for one in plans.values()]
        self._keyed = [table for own in keyed for table in own.values()]
        saved, released = self._model_state(layers, plans), {}
        if self._keyed:
            saved["keyed"] = [own for own in keyed if own]
        if self._optimizer is not None:
            saved["optimizer_state"] = self._optimizer_state(self._optimizer)
            # Release 0.1.0 wrote all of an optimizer's variables as one list.
            released["optimizer"] = self._join_all(by_position(self._optimizer))
        self._saved = {name: tf_checkpoints.trackable(part) for name, part in saved.items()}
        self._released = {name: tf_checkpoints.trackable(part) for name, part in released.items()}

    def _model_state(self, layers: list[Any], plans: Mapping[Any, Any]) -> dict[str, Any]:
        collections = [one for one in layers if isinstance(one, EmbeddingBagCollection)]
        # By position, a collection's weights would swap silently when one is frozen or moved.
        tables, position_weights = [], []
        for plan in map(plans.get, collections):
            stores = plan.stores.items() if plan else ()
            tables.append({name: store.weights for name, store in stores if store.weights})
            weights = plan.position_weights.items() if plan else ()
            position_weights.append({name: [one] for name, one in weights})
        named = {id(x) for own in tables + position_weights for part in own.values() for x in part}
        # The rest go by position, since Keras numbers names and paths anew in each process.
        rest = [variable for variable in self._variables if id(variable) not in named]
        state: dict[str, Any] = {"model": self._join_all(shards.group_by_table(rest))}
        for key, parts in (("tables", tables), ("position_weights", position_weights)):
            if any(parts):
                state[key] = list(map(self._join_each, parts))
        if tokenizers := [one for one in layers if isinstance(one, Tokenizer)]:
            state["tokenizers"] = tokenizers
        if engines := [x for plan in plans.values() for x in plan.stores.state_outside_weights()]:
            state["engines"] = engines
        return state

    def _optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        state, inner = saved_state(optimizer), named_optimizers(optimizer)
        return {
            "by_position": self._join_all(state.by_position),
            "by_name": self._join_each(state.by_name),
            "inner": {name: self._optimizer_state(one) for name, one in inner.items()},
        }

    def _join_all(self, groups: Sequence[Sequence[Any]]) -> list[Any]:
        return [self._join(parts) for parts in groups if not self._is_keyed(parts[0])]

    def _join_each(self, named: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        return {
            name: self._join(parts) for name, parts in named.items() if not self._is_keyed(parts[0])
        }

    def _is_keyed(self, variable: Any) -> bool:
        """A table with keys saves its own rows and slots, in one snapshot with its keys."""
        return any(table.holds(variable) for table in self._keyed)

    def _join(self, parts: Sequence[Any]) -> Any:
        """The TensorFlow variable of a weight or slot. Shards are one, to restore in any number."""
        variables = [keras_weights.unwrap(part) for part in parts]
        if len(variables) == 1:
            return variables[0]
        if id(variables[0]) not in self._sharded:
            self._sharded[id(variables[0])] = tf_variables.ShardedVariable(variables)
        return self._sharded[id(variables[0])]
