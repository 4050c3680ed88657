"""Saves a keyed table's keys, rows and optimizer state as of one instant, and restores them."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import tensorflow as tf

from tf_embag._internals import (
    keras_weights,
    tf_checkpoints,
)
from tf_embag.backends import library
from tf_embag.distribute import replicas, row_access
from tf_embag.keys import layout
from tf_embag.keys.layout import MapVariables
from tf_embag.keys.map_state import MapState

if TYPE_CHECKING:
    from tf_embag.tables.keyed_store import KeyedStore

Kept = TypeVar("Kept")


class Snapshot:
    """The values of a store's variables. Only training that goes on meanwhile copies them."""

    def __init__(self, store: KeyedStore) -> None:
        self._store = store
        self._values: dict[Any, Any] = {}
        slots = [item for own in list(store.key_slots.values()) for item in own.items()]
        for i, (shard, rows) in enumerate(
            zip(store.key_map.shards, store.shard_variables(), strict=True)
        ):
            own = [slot.variable for (at, _), slot in slots if at == i]
            maps = shard.variables
            variables = [maps.entries, maps.control, maps.waiting, rows, *own]
            values = _at_one_instant([replicas.copies_of(one)[0] for one in variables])
            self._values.update(zip(map(id, variables), values, strict=True))

    def of(self, variable: Any) -> Any:
        return self._values.get(id(keras_weights.unwrap(variable)), variable)

    def map_state(self, entries: bool = True) -> MapState:
        key_map = self._store.key_map
        values = [MapVariables(*map(self.of, shard.variables)) for shard in key_map.shards]
        return key_map.state(entries, values)


class Restoration:
    """One load of a store. Its rows and its optimizers' state arrive apart, in either order."""

    def __init__(self, store: KeyedStore) -> None:
        self._store = store
        self._old_rows: np.ndarray | None = None
        self._loaded: list[Any] = []

    def rows_are_loaded(self, state: MapState) -> None:
        """Takes the keys that go with the rows, which move if their keys belong to other shards."""
        store, key_map = self._store, self._store.key_map
        unloaded = [one for one in store.key_slots if one not in self._loaded]
        before = key_map.state().entries if unloaded and key_map.stats()["admitted"] else None
        self._old_rows = key_map.take_over(state)
        key_map.set_samples(state.samples)
        row_access.move_rows(store.shard_variables(), self._old_rows)
        for optimizer in self._loaded:
            self._move_slots(optimizer, self._old_rows)
        if before is not None:  # the file may hold no state for these optimizers
            has_other_key = before[:, 0] != state.entries[self._old_rows, 0]
            has_other_key |= layout.states_of(before) != layout.HELD
            has_other_key[: store.settings.oov_buckets] = False
            for i, shard in enumerate(key_map.shards):
                rows = np.flatnonzero(has_other_key[shard.rows.start : shard.rows.stop])
                store.reset_slots(i, tf.constant(rows), unloaded)

    def slots_are_loaded(self, optimizer: Any) -> None:
        self._loaded.append(optimizer)
        if self._old_rows is not None:
            self._move_slots(optimizer, self._old_rows)

    def _move_slots(self, optimizer: Any, old_rows: np.ndarray) -> None:
        for shards in slots_by_name(self._store, optimizer).values():
            row_access.move_rows(shards, old_rows)


class KeyedFiles:
    """A keyed table in `.keras` and weights files.

    Keras saves a layer and its optimizer one after the other, but hands both the same object for
    their entries. That object ties them to one snapshot, or to one restoration.
    """

    def __init__(self, store: KeyedStore) -> None:
        self._store = store
        self._by_file: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def names(self) -> list[str]:
        return [self._store.file_key, *map_names(self._store.file_key)]

    def snapshot(self, entries: Any) -> Snapshot:
        return self._once_for(entries, Snapshot)

    def restoration(self, entries: Any) -> Restoration:
        return self._once_for(entries, Restoration)

    def save(self, entries: Any) -> None:
        snapshot = self.snapshot(entries)
        parts = list(map(snapshot.of, self._store.weights))
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
        for name, values in zip(self.names(), [rows, *snapshot.map_state()], strict=True):
            entries[name] = values

    def read_map(self, entries: Any) -> MapState:
        state = read_map(entries, self._store.file_key)
        check_counters(self._store, state.counters)
        return state

    def _once_for(self, entries: Any, make: Callable[[KeyedStore], Kept]) -> Kept:
        if isinstance(entries, Mapping):  # not Keras's, which is no Mapping
            return make(self._store)
        if entries not in self._by_file:
            self._by_file[entries] = make(self._store)
        return self._by_file[entries]


class KeyedCheckpoint(tf_checkpoints.SavedInGroups):
    """A keyed table in `tf_embag.checkpoint`. Each server writes and reads its own rows."""

    def __init__(self, store: KeyedStore, optimizer: Any) -> None:
        self._store, self._optimizer = store, store.optimizer_of(optimizer)
        if self._optimizer is not None and self._optimizer not in store.key_slots:
            self._optimizer = None
        self._slots = {} if self._optimizer is None else slots_by_name(store, self._optimizer)

    def holds(self, weight: Any) -> bool:
        """Whether it saves a weight or a slot, which the rest of a checkpoint then leaves out."""
        store, slots = self._store, itertools.chain(*self._slots.values())
        own = [*store.shard_variables(), *store.key_map.variables().values(), *slots]
        return id(keras_weights.unwrap(weight)) in map(id, own)

    def groups(self) -> dict[str, tf_checkpoints.SavedGroup]:
        store, restoration = self._store, Restoration(self._store)
        snapshot = functools.cache(lambda: Snapshot(store))

        def table() -> dict[str, list[Any]]:
            state = snapshot().map_state(entries=False).arrays()
            return {name: [tf.constant(values)] for name, values in state.items()} | {
                "entries": [snapshot().of(one.variables.entries) for one in store.key_map.shards],
                "rows": list(map(snapshot().of, store.weights)),
            }

        def restore_table(saved: dict[str, list[Any]]) -> None:
            checked = _eagerly(lambda counters: check_counters(store, counters), saved["counters"])
            with tf.control_dependencies(checked):
                assigned = _assign(store.shard_variables(), saved["rows"])
            parts = [*saved["entries"], *(saved[name][0] for name in MapState._fields[1:])]
            with tf.control_dependencies(assigned):
                _eagerly(take_keys, parts)

        def take_keys(*parts: tf.Tensor) -> None:
            *entries, counters, waiting, samples = map(np.asarray, parts)
            state = MapState(np.concatenate(entries), counters, waiting, samples)
            restoration.rows_are_loaded(state)

        def slots() -> dict[str, list[Any]]:
            return {name: list(map(snapshot().of, own)) for name, own in self._slots.items()}

        def restore_slots(saved: dict[str, list[Any]]) -> None:
            assigned = [op for name, own in self._slots.items() for op in _assign(own, saved[name])]
            with tf.control_dependencies(assigned):
                _eagerly(lambda: restoration.slots_are_loaded(self._optimizer), [])

        groups = {"table": tf_checkpoints.SavedGroup(table, restore_table, ("entries", "rows"))}
        if self._slots:
            groups["slots"] = tf_checkpoints.SavedGroup(slots, restore_slots, tuple(self._slots))
        return groups


def map_names(file_key: str) -> list[str]:
    return [f"keys_{part}_of_{file_key}" for part in MapState._fields]


def read_map(entries: Any, file_key: str) -> MapState:
    """A table's map from its layer's entries in a Keras file."""
    return MapState(*(np.asarray(entries[name]) for name in map_names(file_key)))


def check_counters(store: KeyedStore, counters: Any) -> None:
    saved, own = int(counters[-1]), store.settings.oov_buckets
    if saved != own:
        raise ValueError(
            f"Table '{store.table.name}' has oov_buckets={own}, but was saved with {saved}. Build "
            "it as it was saved, or carry its keys over with tf_embag.warm_start."
        )


def slots_by_name(store: KeyedStore, optimizer: Any) -> dict[str, list[Any]]:
    """Each slot's variables, in the order of the shards."""
    named: dict[str, list[Any]] = {}
    for (_, name), slot in sorted(store.key_slots[optimizer].items()):
        named.setdefault(name, []).append(slot.variable)
    return named


def _assign(variables: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """Returns the ops that later work must wait for."""
    done = [one.assign(x, read_value=False) for one, x in zip(variables, values, strict=True)]
    return [] if tf.executing_eagerly() else done


def _eagerly(action: Callable[..., None], tensors: Sequence[tf.Tensor]) -> list[Any]:
    """Runs `action` in this process, although TensorFlow traces a restore onto several servers."""
    if tf.executing_eagerly():
        action(*tensors)
        return []
    with tf.init_scope(), tf.device(None):
        here = tf.DeviceSpec.from_string(tf.constant("").device)
    with tf.device(here):
        return [tf.py_function(action, tensors, [])]


def _at_one_instant(variables: list[tf.Variable]) -> list[tf.Tensor]:
    """One op can lock the variables of one device. Without the op library, nothing trains."""
    if library.PROBLEM or len({variable.device for variable in variables}) > 1:
        return [variable.read_value() for variable in variables]
    with tf.device(variables[0].device):
        handles, types = [x.handle for x in variables], [x.dtype for x in variables]
        return library.ops().embag_snapshot(handles, types)
