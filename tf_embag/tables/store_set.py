"""The stores of one layer, and the operations that apply to all of them together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_embag._internals import keras_layers, tf_gradients
from tf_embag.keys.snapshots import KeyedCheckpoint
from tf_embag.tables import keras_entries
from tf_embag.tables.store import Store


class CheckpointParts(NamedTuple):
    """The tables' state that a checkpoint cannot save as plain variables."""

    trackables: dict[str, list[Any]]  # by their name in the file
    held: list[Any]  # the weights and slots that those save, which the rest then leaves out


class StoreSet(Mapping[str, Store]):
    """Stores by table name."""

    def __init__(self, stores: Mapping[str, Store]) -> None:
        self._stores = dict(stores)
        self._keyed = [store.keys for store in self._stores.values() if store.keys is not None]

    def __getitem__(self, name: str) -> Store:
        return self._stores[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stores)

    def __len__(self) -> int:
        return len(self._stores)

    def weights(self) -> list[keras.Variable]:
        """All the weights that the stores have added to their layer."""
        rows = [weight for store in self.values() for weight in store.weights]
        return rows + [keys.weight for keys in self._keyed]

    def note_call(self, names: Iterable[str], trains: bool, differentiable: bool) -> None:
        """The layer is about to look up the named tables."""
        if keras_layers.in_stateless_scope():  # as in a symbolic call, which changes nothing
            return
        taped = differentiable and tf_gradients.tape_is_recording()
        for keys in self._keyed:
            keys.note_call(trains and differentiable, taped)
        # A traced function may be called under a tape later.
        if taped or (differentiable and trains and not tf.executing_eagerly()):
            for name in set(names):
                if self[name].trainable:
                    self[name].claims.note_lookup()

    def read(self) -> dict[str, np.ndarray]:
        return {name: store.read() for name, store in self.items()}

    def write(self, tables: Mapping[str, np.ndarray]) -> None:
        for name, values in tables.items():
            self[name].write(values)

    def quantize(self, layer: keras.Layer, quantized: str) -> None:
        for store, packed in [(store, store.pack(quantized)) for store in self.values()]:
            store.quantize(layer, quantized, packed)

    def save(self, entries: Any) -> None:
        for store in self.values():
            keras_entries.save(store, entries)

    def load(self, entries: Any, names: Sequence[str]) -> None:
        """Loads the named tables, whose entries have passed `keras_entries.check`."""
        for name in names:
            keras_entries.load(self[name], entries)

    def checkpoint_parts(self, optimizer: Any) -> CheckpointParts:
        """A table with keys saves its rows and slots in one snapshot with its keys."""
        keyed, held = {}, []
        for store in self.values():
            if store.keys is not None:
                own = store.optimizer_of(optimizer)
                state = store.state(own if own in list(store.keys.rows.slots) else None)
                slots = {name: rows.shards for name, rows in state.slots.items()}
                keyed[store.weight_name] = KeyedCheckpoint(
                    store.keys, state.rows.shards, own, slots
                )
                held += [*store.weights, store.keys.weight]
                held += [x for name in slots for x in store.slots(own)[name]]
        return CheckpointParts({"keyed": [keyed]} if keyed else {}, held)
