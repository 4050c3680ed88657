"""Saves a keyed table's keys, rows and optimizer state as of one instant, and restores them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import tensorflow as tf

from tf_embag._internals import keras_weights, tf_checkpoints
from tf_embag.backends import library
from tf_embag.distribute import devices, replicas
from tf_embag.keys import layout
from tf_embag.keys.layout import MapVariables
from tf_embag.keys.map_state import MapState

if TYPE_CHECKING:
    from tf_embag.keys.table_keys import TableKeys

Kept = TypeVar("Kept")


class Snapshot:
    """The values of a table's variables. Only training that goes on meanwhile copies them."""

    def __init__(self, keys: TableKeys) -> None:
        self._key_map = keys.key_map
        self._values: dict[Any, Any] = {}
        for i, shard in enumerate(keys.key_map.shards):
            own = [keys.rows.store.variables[i], *(x.variable for x in keys.rows.slots_of(i))]
            variables = [shard.variables.entries, shard.variables.control, shard.waiting, *own]
            values = _at_one_instant([replicas.copies_of(one)[0] for one in variables])
            self._values.update(zip(map(id, variables), values, strict=True))

    def of(self, variable: Any) -> Any:
        return self._values.get(id(keras_weights.unwrap(variable)), variable)

    def map_state(self, entries: bool = True) -> MapState:
        maps = [x.variables._replace(waiting=x.waiting) for x in self._key_map.shards]
        return self._key_map.state(entries, [MapVariables(*map(self.of, one)) for one in maps])


class Restoration:
    """One load of a table. Its rows and its optimizers' state arrive apart, in either order."""

    def __init__(self, keys: TableKeys) -> None:
        self._key_map, self._rows = keys.key_map, keys.rows
        self._old_rows: np.ndarray | None = None
        self._loaded: list[Any] = []

    def rows_are_loaded(self, state: MapState) -> None:
        """Takes the keys that go with the rows, which move if their keys belong to other shards."""
        key_map = self._key_map
        unloaded = [one for one in self._rows.slots if one not in self._loaded]
        before = key_map.state().entries if unloaded and key_map.stats()["admitted"] else None
        self._old_rows = key_map.take_over(state)
        key_map.set_samples(state.samples)
        self._rows.move_values(self._old_rows)
        for optimizer in self._loaded:
            self._rows.move_slots(self._old_rows, optimizer)
        if before is not None:  # the file may hold no state for these optimizers
            has_other_key = before[:, 0] != state.entries[self._old_rows, 0]
            has_other_key |= layout.states_of(before) != layout.HELD
            has_other_key[: key_map.shared_rows] = False
            self._rows.forget(np.flatnonzero(has_other_key), unloaded)

    def slots_are_loaded(self, optimizer: Any) -> None:
        self._loaded.append(optimizer)
        if self._old_rows is not None:
            self._rows.move_slots(self._old_rows, optimizer)


class KeyedFiles:
    """A keyed table in `.keras` and weights files.

    Keras saves a layer and its optimizer one after the other, but hands both the same object for
    their entries. That object ties them to one snapshot, or to one restoration.
    """

    def __init__(self, keys: TableKeys) -> None:
        self._keys = keys
        self._by_file: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def snapshot(self, entries: Any) -> Snapshot:
        return self._once_for(entries, Snapshot)

    def restoration(self, entries: Any) -> Restoration:
        return self._once_for(entries, Restoration)

    def _once_for(self, entries: Any, make: Callable[[TableKeys], Kept]) -> Kept:
        if isinstance(entries, Mapping):  # not Keras's, which is no Mapping
            return make(self._keys)
        if entries not in self._by_file:
            self._by_file[entries] = make(self._keys)
        return self._by_file[entries]


class KeyedCheckpoint(tf_checkpoints.SavedInGroups):
    """A keyed table in `tf_embag.checkpoint`. Each server writes and reads its own rows."""

    def __init__(
        self,
        keys: TableKeys,
        rows: Sequence[Any],
        optimizer: Any,
        slots: Mapping[str, Sequence[Any]],
    ) -> None:
        self._keys, self._rows, self._optimizer, self._slots = keys, rows, optimizer, slots

    def groups(self) -> dict[str, tf_checkpoints.SavedGroup]:
        keys, restoration = self._keys, Restoration(self._keys)
        snapshot = functools.cache(lambda: Snapshot(keys))

        def table() -> dict[str, list[Any]]:
            state = snapshot().map_state(entries=False).arrays()
            with devices.on_host_of(keys.key_map.shards[0].variables.entries):
                parts = {name: [tf.constant(values)] for name, values in state.items()}
            return parts | {
                "entries": [snapshot().of(one.variables.entries) for one in keys.key_map.shards],
                "rows": list(map(snapshot().of, self._rows)),
            }

        def restore_table(saved: dict[str, list[Any]]) -> None:
            with tf.control_dependencies(_eagerly(keys.check_counters, saved["counters"])):
                assigned = _assign(self._rows, saved["rows"])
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
