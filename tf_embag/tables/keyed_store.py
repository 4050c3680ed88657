"""A table whose rows are given to keys: its map, and what follows when a row changes hands."""

from __future__ import annotations

import contextlib
import inspect
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_embag._internals import (
    keras_layers,
    keras_weights,
    tf_variables,
)
from tf_embag.backends import library
from tf_embag.distribute import replicas, row_access, shards
from tf_embag.keys import layout, map_state
from tf_embag.keys import ops as native
from tf_embag.keys.key_map import KeyMap
from tf_embag.keys.layout import LINE_WORDS
from tf_embag.keys.settings import Keys
from tf_embag.keys.table_keys import TableKeys
from tf_embag.tables import key_rows
from tf_embag.tables.key_saving import KeyedCheckpoint, KeyedFiles
from tf_embag.tables.store import Store
from tf_embag.tables.table import Table
from tf_embag.tables.variable_store import VariableStore


class Slot(NamedTuple):
    """Optimizer state with an entry for each row of one shard."""

    variable: Any
    first_value: float | None  # None for the row's own value, as in a moving average
    pending: bool  # whether it holds gradients of the running step


class KeyedStore(VariableStore):
    """Adds the table's weights, and those of its map, to `layer`."""

    key_map: KeyMap

    def __init__(
        self, layer: keras.Layer, table: Table, weight_name: str, quantized: str | None
    ) -> None:
        super().__init__(layer, table, weight_name, quantized)
        assert isinstance(table.keys, Keys)
        self.settings = table.keys
        self.map_weights = self._add_map(layer)
        variables = {
            name: keras_weights.unwrap(weight) for name, weight in self.map_weights.items()
        }
        self.key_map = KeyMap(variables, self.settings, self._wipe)
        # For each optimizer, its slots by shard and name.
        self.key_slots: weakref.WeakKeyDictionary[Any, dict[tuple[int, str], Slot]]
        self.key_slots = weakref.WeakKeyDictionary()
        self.files = KeyedFiles(self)
        self.keys = TableKeys(
            table.name, self.key_map, table.keys, table.left_out_key, self.shard_variables
        )
        self._guard = _Guard(table.name, self.weights)

    def shard_variables(self) -> list[Any]:
        return [keras_weights.unwrap(weight) for weight in self.weights]

    def shard_of(self, weight: Any) -> int:
        return [id(one) for one in self.weights].index(id(weight))

    def add_key_slot(self, optimizer: Any, weight: Any, name: str, slot: Slot) -> None:
        self.key_slots.setdefault(optimizer, {})[self.shard_of(weight), name] = slot

    def row_optimizer_at_work(self) -> contextlib.AbstractContextManager[None]:
        """Outside of this, an optimizer that updates the table raises an error."""
        return self._guard.lifted()

    @contextlib.contextmanager
    def ending_step(self, weight: Any) -> Iterator[None]:
        """Goes around each update of one of the table's weights."""
        if not self.keys.admits:
            warnings.warn(
                f"Table '{self.table.name}' is being trained, but its layer has not been called "
                "with training=True, so it admits no keys. Pass training=True, or give your "
                "model's call method a `training` argument for fit to set.",
                stacklevel=1,
            )
        shard, trainer, ops = self.shard_of(weight), self._trainer(), library.ops()
        own = self.key_map.shards[shard]
        handles = native.handles(own.variables)
        with own.on_device():
            fresh, abandoned, version = ops.embag_begin_update(*handles, trainer)
        self.reset_slots(shard, fresh)
        yield
        wiped = self._wipe(shard, abandoned)
        with own.on_device(), tf.control_dependencies(wiped):
            ops.embag_end_step(*handles, abandoned, version, trainer)

    def reset_slots(self, shard: int, rows: Any, optimizers: Sequence[Any] | None = None) -> None:
        """Gives rows that have a new key the optimizer state of a new table."""
        table, writes = self.shard_variables()[shard], []
        for slot in self._slots_of(shard, optimizers):
            if slot.first_value is None:
                values = tf.cast(row_access.read_rows(table, rows), slot.variable.dtype)
                writes.append((slot.variable, values))
            elif not slot.pending:
                writes.append(_filled(slot.variable, slot.first_value))
        row_access.write_rows(writes, rows)

    def file_keys(self) -> list[str]:
        return self.files.names()

    def save(self, entries: Any) -> None:
        self.files.save(entries)

    def check_saved(self, entries: Any) -> None:
        super().check_saved(entries)
        self.files.read_map(entries)

    def load(self, entries: Any) -> None:
        super().load(entries)
        self.files.restoration(entries).rows_are_loaded(self.files.read_map(entries))

    def _slots_of(self, shard: int, optimizers: Sequence[Any] | None = None) -> list[Slot]:
        chosen = list(self.key_slots) if optimizers is None else optimizers
        return [slot for x in chosen for (i, _), slot in self.key_slots[x].items() if i == shard]

    def _wipe(self, shard: int, rows: tf.Tensor) -> list[Any]:
        # After `quantize`, the slots belong to a table that is gone, but must forget all the same.
        slots = [_filled(x.variable, x.first_value or 0) for x in self._slots_of(shard)]
        return row_access.write_rows([_filled(self.shard_variables()[shard], 0), *slots], rows)

    def _trainer(self) -> Any:
        """Workers that share a server each have a running step of their own."""
        served = shards.server_of(self.weights[0]) is not None
        return library.ops().embag_trainer(0) if served else 0

    def _add_map(self, layer: keras.Layer) -> dict[str, keras.Variable]:
        table, variables = self.table, self.shard_variables()
        samples = key_rows.draw_samples(table, variables[0], table.dtype or layer.variable_dtype)
        blocks = map_state.waiting_blocks(self.settings, table.input_dim)
        weights, capacities = {}, []

        def add(name: str, value: Any) -> None:
            label = f"{self.weight_name}.keys_{name}"
            variable = tf_variables.unmirrored_variable(value, label)
            adopt = tf.variable_creator_scope(lambda _, **kwargs: variable)
            with keras_layers.outside_stateless_scope(), adopt:
                weights[name] = layer.add_weight(
                    tuple(variable.shape),
                    "zeros",
                    variable.dtype.name,
                    trainable=False,
                    autocast=False,
                    name=label,
                )
            setattr(layer, f"table_{label}", weights[name])  # for tf.train.Checkpoint to find

        for i, shard in enumerate(variables):
            rows = shard.shape[0]
            shared = min(max(self.settings.oov_buckets - shards.place(shard).first_row, 0), rows)
            capacities.append(rows - shared)
            # A shard's range of blocks may begin and end within one.
            own_blocks = (
                blocks * (rows - shared) // (table.input_dim - self.settings.oov_buckets) + 2
            )
            with tf.device(_host_of(shard)):
                add(f"entries_{i}", tf.zeros([rows, 2], tf.int64))
                add(f"versions_{i}", tf.zeros([rows], tf.int32))
                add(f"control_{i}", layout.build_control(np.zeros(rows, np.int8), shared))
                add(f"buckets_{i}", tf.zeros([layout.bucket_count(rows), LINE_WORDS], tf.int32))
                add(f"waiting_{i}", tf.zeros([min(own_blocks, blocks), LINE_WORDS], tf.int32))
                add(f"samples_{i}", samples)
        if len(variables) > 1:
            with tf.device(_host_of(variables[0])):
                add("bounds", map_state.even_bounds(capacities))
        return weights


def keyed_checkpoints(stores: Iterable[Store], optimizer: Any) -> dict[str, KeyedCheckpoint]:
    """What a checkpoint holds of those of a layer's stores that have keys, by name."""
    keyed = [store for store in stores if isinstance(store, KeyedStore)]
    return {store.weight_name: KeyedCheckpoint(store, optimizer) for store in keyed}


class _Guard:
    """Stands in for the weights' constraints, which every Keras optimizer calls, to refuse it."""

    def __init__(self, table_name: str, weights: Sequence[keras.Variable]) -> None:
        self._constraints = [(weight, weight.constraint) for weight in weights]
        self._table_name, self._lifts, self._lock = table_name, 0, threading.Lock()
        self._lift(0)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        self._lift(1)
        try:
            yield
        finally:
            self._lift(-1)

    def _lift(self, change: int) -> None:
        with self._lock:  # replicas and threads overlap
            self._lifts += change
            for weight, constraint in self._constraints:
                weight.constraint = constraint if self._lifts else self._refuse

    @tf.autograph.experimental.do_not_convert
    def _refuse(self, weight: Any) -> None:
        callers = (frame.frame.f_locals.get("self") for frame in inspect.stack(0))
        kinds = (type(one) for one in callers if isinstance(one, keras.optimizers.Optimizer))
        raise TypeError(
            f"Table '{self._table_name}' has keys=Keys(...), and cannot be trained by Keras's own "
            f"{next(kinds, keras.optimizers.Optimizer).__name__}, which would never end a step and "
            "would hand one key's state to the next. Use an optimizer from tf_embag.optimizers, "
            "such as Adagrad or Adam, or give the table one with tf_embag.optimizers.Split."
        )


def _filled(variable: Any, value: float) -> tuple[Any, tf.Tensor]:
    """What `write_rows` takes to give all of its rows one value."""
    return variable, tf.constant(value, variable.dtype, [1, *variable.shape[1:]])


def _host_of(shard: Any) -> str:
    """The CPU beside a variable. One map there serves all the replicas of a process."""
    device = tf.DeviceSpec.from_string(replicas.copies_of(shard)[0].device)
    on_cpu = device.device_type == "CPU"
    return (device if on_cpu else device.replace(device_type="CPU", device_index=0)).to_string()
