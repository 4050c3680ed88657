"""Checkpoints that hold all of a Keras model's training state."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from tf_embag.layers import EmbeddingBagCollection, Tokenizer, inventory
from tf_embag.layers.base import BagLayer
from tf_embag.optimizers.split import named_optimizers
from tf_embag.tables.optimizer_state import built_optimizer, saved_state
from tf_embag.tables.state import check_same_keys, form_of
from tf_embag.tables.store import Store

EARLIER_LAYOUTS: list[Callable[[Any], dict[str, list[list[Any]]]]] = []
"""Each gives, for an optimizer, lists of variables that are restored if a file has them."""

_KEYS = "table_keys"


def checkpoint(model: keras.Layer, optimizer: Any = None) -> tf.train.Checkpoint:
    """A `tf.train.Checkpoint` of every variable of a built model and of its optimizer.

    `tf.train.Checkpoint(model)` silently leaves out state that Keras keeps in lists, such as the
    slots under `Split`. This one leaves out nothing, so that training resumes to the same bits.
    Each parameter server writes and reads its own shards, and the files restore with any number
    of shards, or on one machine, unless a table is float16. A collection's tables and their
    optimizer state are saved by name, so the features may be declared in another order. After
    `quantize`, it saves the packed tables, which restore into a model that is quantized in the
    same way.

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
    return tf_checkpoints.LiveCheckpoint(layout.current, layout.reading)


class _Layout:
    """Where each variable goes in the file. `quantize` replaces weights, so it can change."""

    def __init__(self, model: keras.Layer, optimizer: Any) -> None:
        self._model, self._optimizer = model, optimizer
        self._arrange()

    def current(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if list(map(id, self._model.variables)) != list(map(id, self._variables)):
            self._arrange()
        return self._saved, self._earlier

    @contextlib.contextmanager
    def reading(self, path: Any) -> Iterator[None]:
        if path is not None:
            self._check_keys(os.fspath(path))
        try:
            yield
        except tf.errors.InvalidArgumentError as error:
            if "Dtype half not supported" not in error.message:
                raise
            raise ValueError(
                "This checkpoint holds a float16 table in another number of shards, which "
                "TensorFlow cannot cut anew. Restore it with the number that it was saved with, "
                "and move it with save_weights and load_weights. bfloat16 has no such limit."
            ) from error
        finally:  # a read that fails may have written some variables
            for store in self._stores().values():
                store.changes.note_assignment()

    def _stores(self) -> dict[str, Store]:
        layers = enumerate(inventory.bag_layers(self._model))
        return {f"{i}.{x.weight_name}": x for i, one in layers for x in one.plan().stores.values()}

    def _check_keys(self, path: str) -> None:
        """Before anything is written, refuses tables whose rows stand for other things."""
        try:
            view = tf.train.CheckpointView(path)
        except (ValueError, tf.errors.OpError):  # the restore itself says what is wrong
            return
        labels = view.children(0).get(_KEYS)
        saved = dict(map(json.loads, () if labels is None else view.children(labels)))
        for name, store in self._stores().items():
            if name in saved:
                check_same_keys(store.table, saved[name])

    def _arrange(self) -> None:
        self._variables = self._model.variables
        self._sharded: dict[int, Any] = {}
        layers = keras_layers.all_layers(self._model)
        plans = {one: one.plan() for one in layers if isinstance(one, BagLayer) and one.built}
        parts = [plan.stores.checkpoint_parts(self._optimizer) for plan in plans.values()]
        self._held = {id(variable) for own in parts for variable in own.held}
        saved = self._model_state(layers, plans)
        for name, trackables in (item for own in parts for item in own.trackables.items()):
            saved.setdefault(name, []).extend(trackables)
        saved[_KEYS] = {
            json.dumps([name, form_of(store.table)["keys"]]): tf_checkpoints.label()
            for name, store in self._stores().items()
        }
        if self._optimizer is not None:
            saved["optimizer_state"] = self._optimizer_state(self._optimizer)
        self._saved = {name: tf_checkpoints.trackable(part) for name, part in saved.items()}
        self._earlier = {
            name: tf_checkpoints.trackable(self._join_all(groups))
            for layout in EARLIER_LAYOUTS
            for name, groups in layout(self._optimizer).items()
        }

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
        rest = [one for one in self._variables if id(one) not in named | self._held]
        state: dict[str, Any] = {"model": self._join_all(shards.group_by_table(rest))}
        for key, parts in (("tables", tables), ("position_weights", position_weights)):
            if any(parts):
                state[key] = list(map(self._join_each, parts))
        if tokenizers := [one for one in layers if isinstance(one, Tokenizer)]:
            state["tokenizers"] = tokenizers
        return state

    def _optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        state, inner = saved_state(optimizer), named_optimizers(optimizer)
        return {
            "by_position": self._join_all(state.by_position),
            "by_name": self._join_each(state.by_name),
            "inner": {name: self._optimizer_state(one) for name, one in inner.items()},
        }

    def _join_all(self, groups: Sequence[Sequence[Any]]) -> list[Any]:
        return [self._join(parts) for parts in groups if id(parts[0]) not in self._held]

    def _join_each(self, named: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        return {name: self._join(x) for name, x in named.items() if id(x[0]) not in self._held}

    def _join(self, parts: Sequence[Any]) -> Any:
        """The TensorFlow variable of a weight or slot. Shards are one, to restore in any number."""
        variables = [keras_weights.unwrap(part) for part in parts]
        if len(variables) == 1:
            return variables[0]
        if id(variables[0]) not in self._sharded:
            self._sharded[id(variables[0])] = tf_variables.ShardedVariable(variables)
        return self._sharded[id(variables[0])]
