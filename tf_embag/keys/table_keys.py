"""The keys of one table: its map, and how new keys get their rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_embag._internals import keras_layers, tf_gradients
from tf_embag.backends import library
from tf_embag.distribute import row_access
from tf_embag.ids.id_tensor import IdTensor
from tf_embag.keys import ops as native
from tf_embag.keys import variables
from tf_embag.keys.key_map import KeyMap
from tf_embag.keys.keyed_rows import KeyedRows, Owner
from tf_embag.keys.layout import KeyedTable, KeyFeature
from tf_embag.keys.settings import Keys
from tf_embag.keys.snapshots import KeyedFiles
from tf_embag.keys.updates import Updates
from tf_embag.keys.weight import KeysWeight


class TableKeys:
    """New keys pick their first values from the rows of `samples`."""

    weight: KeysWeight

    def __init__(self, store: Owner, settings: Keys, samples: Any) -> None:
        self.name, self.settings, self._store = store.table.name, settings, store
        self.is_served = store.placement.served
        self._reading, self._training = variables.create(
            self.name, settings, store.variables, samples
        )
        self.rows = KeyedRows(store)
        self.key_map = KeyMap(self._reading, settings, self._training, self.rows)
        self.updates = Updates(self.key_map, self.rows)
        self.files = KeyedFiles(self)

    def attach(self, layer: keras.Layer, weight_name: str) -> None:
        """Makes the keys a weight of the layer, and the whole map part of its checkpoints."""
        with keras.name_scope(layer.name, caller=layer):
            self.weight = KeysWeight(self.key_map, self.rows, f"{weight_name}.keys")
        keras_layers.track_weight(layer, self.weight)
        for part, variable in (self._reading | self._training).items():
            setattr(layer, f"table_{weight_name}.keys_{part}", variable)

    def variables(self) -> list[tf.Variable]:
        return [*self._reading.values(), *self._training.values()]

    def note_call(self, trains: bool, taped: bool) -> None:
        self.updates.note_call(trains, taped)
        if not tf.executing_eagerly():  # Keras's export saves the variables that a trace watched
            for variable in self._reading.values():
                tf_gradients.watched_handle(variable)

    def keyed_table(self, shard: int = 0) -> KeyedTable:
        """One shard, for the backends. With several, the caller hashes the keys without a row."""
        return KeyedTable(
            self.key_map.shards[shard].variables,
            self.settings.oov_buckets if len(self.key_map.shards) == 1 else 0,
            self._store.table.left_out_key,
            self.settings.evict,
            self.settings.min_count,
            self.key_map.waiting_blocks,
            self.key_map.shards[shard].waiting,
        )

    def admit(self, keys: tf.Tensor) -> tf.Tensor:
        """Counts a vector of keys, and gives rows to those that are due one. Returns the rows."""
        parts, join = self.key_map.divide(keys)
        found, trainer = [], self.updates.trainer()
        for i, (shard, part) in enumerate(zip(self.key_map.shards, parts, strict=True)):
            tensor = IdTensor(part)
            feature = KeyFeature(self.name, tensor, None, 0)
            with shard.on_device():
                rows, (reserved,) = native.admit([self.keyed_table(i)], [feature], trainer, True)
            give_rows([self], i, [reserved])
            found.append(rows[tensor])
        return join(found)

    def check_counters(self, counters: Any) -> None:
        """Refuses a saved map whose shared rows are not this table's."""
        saved, own = int(counters[-1]), self.settings.oov_buckets
        if saved != own:
            raise ValueError(
                f"Table '{self.name}' has oov_buckets={own}, but was saved with {saved}. Build it "
                "as it was saved, or carry its keys over with tf_embag.warm_start."
            )


def give_rows(
    tables: Sequence[TableKeys], shard: int, reserved: Sequence[tuple[tf.Tensor, tf.Tensor]]
) -> None:
    """Draws the rows that maps on one device have set aside, and only then lets lookups find them.

    `reserved` has each one's rows and their entries.
    """
    maps, ops = [table.key_map.shards[shard] for table in tables], library.ops()
    rows, entries = map(list, zip(*reserved, strict=True))
    with maps[0].on_device():
        samples = [one.samples for one in maps]
        values = ops.embag_draw_row_lists(
            [one.handle for one in samples], entries, Tvalues=[one.dtype for one in samples]
        )
    for table in tables:
        if table.updates.taped:
            table.updates.note_step_begun()
    for drawn, like in zip(values, samples, strict=True):
        drawn.set_shape([None, like.shape[1]])
    variables = [table.rows.store.variables[shard] for table in tables]
    written = row_access.write_each(list(map(row_access.Write, variables, rows, values)))
    with maps[0].on_device(), tf.control_dependencies(written):
        ops.embag_place_key_lists(
            native.handles(*(one.variables for one in maps)),
            rows,
            entries,
            trained_tables=[table.name if table.updates.taped else "" for table in tables],
        )
