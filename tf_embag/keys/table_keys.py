"""The keys of one table: its map, and what follows when a row changes hands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_embag.backends import library
from tf_embag.distribute import row_access, shards
from tf_embag.ids.id_tensor import IdTensor
from tf_embag.keys import ops as native
from tf_embag.keys.key_map import KeyMap
from tf_embag.keys.layout import KeyedTable, KeyFeature
from tf_embag.keys.settings import Keys


class TableKeys:
    def __init__(
        self,
        name: str,
        key_map: KeyMap,
        settings: Keys,
        left_out_key: int,
        shard_variables: Callable[[], list[Any]],
    ) -> None:
        self.name, self.key_map, self.settings = name, key_map, settings
        self._left_out_key, self._shards = left_out_key, shard_variables
        self.is_served = shards.server_of(shard_variables()[0]) is not None
        self.admits = False

    def keyed_table(self, shard: int = 0) -> KeyedTable:
        """One shard, for the backends. With several, the caller hashes the keys without a row."""
        return KeyedTable(
            self.key_map.shards[shard].variables,
            self.settings.oov_buckets if len(self.key_map.shards) == 1 else 0,
            self._left_out_key,
            self.settings.evict,
            self.settings.min_count,
            self.key_map.waiting_blocks,
            self.key_map.shards[shard].variables.waiting,
        )

    def admit(self, keys: tf.Tensor) -> tf.Tensor:
        """Counts a vector of keys, and gives rows to those that are due one. Returns the rows."""
        parts, join = self.key_map.divide(keys)
        found, trainer = [], (library.ops().embag_trainer(0) if self.is_served else 0)
        for i, (shard, part) in enumerate(zip(self.key_map.shards, parts, strict=True)):
            tensor = IdTensor(part)
            feature = KeyFeature(self.name, tensor, None, 0)
            with shard.on_device():
                rows, (reserved,) = native.admit([self.keyed_table(i)], [feature], trainer, True)
            self.give_rows(i, *reserved)
            found.append(rows[tensor])
        return join(found)

    def give_rows(self, shard: int, rows: tf.Tensor, entries: tf.Tensor) -> None:
        """Draws the rows that the map has set aside, and only then lets lookups find them."""
        self.admits, own = True, self.key_map.shards[shard]
        with own.on_device():
            values = library.ops().embag_draw_rows(own.samples.read_value_no_copy(), entries)
        written = row_access.write_rows([(self._shards()[shard], values)], rows)
        with own.on_device(), tf.control_dependencies(written):
            library.ops().embag_place_keys(*native.handles(own.variables), rows, entries)
