"""The ways from keys to rows: one op for all tables, stock ops for all, or table by table."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_embag._graphs import export_graph
from tf_embag._internals import tf_functions, tf_gradients
from tf_embag.backends.choice import is_native
from tf_embag.distribute import replicas
from tf_embag.ids.inputs import Inputs
from tf_embag.ids.limits import NO_ID
from tf_embag.keys import ops as native
from tf_embag.keys import stock_search
from tf_embag.keys.feature_keys import FeatureKeys, KeyedFeature
from tf_embag.keys.hashing import integer_keys
from tf_embag.keys.key_vector import KeyVector
from tf_embag.keys.layout import KeyedTable, MapVariables
from tf_embag.keys.table_keys import TableKeys, give_rows

Rows = list[tf.Tensor]  # for each of `FeatureKeys.values()`


def route_for(
    inputs: Inputs, features: Mapping[str, KeyedFeature], admits: bool = False
) -> ByTable:
    mapped = [one.table.keys for one in features.values() if one.table.keys is not None]
    devices = {keys.key_map.shards[0].variables.entries.device for keys in mapped}
    if len(devices) > 1 or any(keys.is_served for keys in mapped):
        return ByTable(inputs, features)
    if admits:  # which only the op library does, under any backend
        return (ByTable if replicas.are_several() else _InOneOp)(inputs, features)
    if is_native("/CPU:0"):
        return _InOneOp(inputs, features)
    return (_InStockOps if mapped else ByTable)(inputs, features)


class ByTable:
    """For replicas, servers and hashing alone: each map gets its own keys as one vector."""

    def __init__(self, inputs: Inputs, features: Mapping[str, KeyedFeature]) -> None:
        # Under XLA, the encoding of strings is what refuses them.
        self.keys = FeatureKeys(inputs, features, strings=not tf_functions.tracing_for_xla())
        self._mapped = [table.keys for table in self.keys.tables if table.keys is not None]

    def find(self, as_of: Any = None) -> tuple[Rows, Any]:
        """The rows, and the maps' versions. Rows that changed hands after `as_of` are not found."""
        if not self._mapped:
            return self._hashed(), None
        counts = [len(keys.key_map.shards) for keys in self._mapped]
        earlier = [None] * len(counts) if as_of is None else tf.split(as_of, counts)
        versions = []

        def search(table: int, keys: tf.Tensor) -> tf.Tensor:
            rows, version = self._mapped[table].key_map.find(keys, earlier[table])
            versions.append(version)
            return rows

        found = self._vector.by_map(len(self._mapped), search)
        return self._vector.rows(found), tf.concat(versions, 0)

    def versions(self) -> tf.Tensor:
        return tf.concat([keys.key_map.versions() for keys in self._mapped], 0)

    def admit(self) -> Rows:
        # Hashing into one row tells which keys count, after padding and `max_length`.
        tables = [KeyedTable(None, 1, table.left_out_key) for table in self.keys.tables]
        marks = native.find(tables, self.keys.features)[0].values()
        used = [
            tf.where(tf.equal(mark, NO_ID), tf.constant(NO_ID, tf.int64), integer_keys(keys))
            for mark, keys in zip(marks, self.keys.values(), strict=True)
        ]
        vector = KeyVector(self.keys, self.keys.tensors, used)
        found = vector.by_map(len(self._mapped), lambda i, keys: _admit(self._mapped[i], keys))
        return vector.rows(found)

    @functools.cached_property
    def _vector(self) -> KeyVector:
        return KeyVector(self.keys, self.keys.tensors, self.keys.values())

    def _hashed(self) -> Rows:
        if export_graph() is not None:
            return self._vector.rows()
        # XLA and a TPU's engine need each feature's shape, and its ops, to be its own.
        pairs = zip(self.keys.tensors, self.keys.values(), strict=True)
        return [KeyVector(self.keys, [tensor], [values]).rows()[0] for tensor, values in pairs]


class _Local(ByTable):
    """For whole maps on one device of this process."""

    def _maps(self) -> list[MapVariables]:
        return [keys.key_map.shards[0].variables for keys in self._mapped]

    def _on_maps_device(self) -> Any:
        if not self._mapped:
            return tf.device("/CPU:0")
        return self._mapped[0].key_map.shards[0].on_device()


class _InStockOps(_Local):
    """One search serves all the maps, and is not repeated for a later `as_of`."""

    def find(self, as_of: Any = None) -> tuple[Rows, Any]:
        with self._on_maps_device():
            owner, found, versions = self._search
            if as_of is not None:
                found = stock_search.unchanged(self._maps(), found, owner, as_of)
            return self._vector.rows(found), versions

    def versions(self) -> tf.Tensor:
        with self._on_maps_device():
            return stock_search.versions(self._maps())

    @functools.cached_property
    def _search(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Each key's map and row, and the maps' versions before the search."""
        maps, keys = self._maps(), self._vector.keys
        owner = tf.broadcast_to(self._vector.owner, tf.shape(keys))
        # NO_ID is not sought, so it stands in for the keys of the other tables.
        keys = tf.where(owner < len(maps), keys, tf.constant(NO_ID, tf.int64))
        owner, versions = tf.minimum(owner, len(maps) - 1), stock_search.versions(maps)
        with tf.control_dependencies([versions]):
            return owner, stock_search.find(maps, keys, owner), versions


class _InOneOp(_Local):
    """The op reads the keys of all features as they were given."""

    def find(self, as_of: Any = None) -> tuple[Rows, Any]:
        with self._on_maps_device():
            rows, versions = native.find(self._keyed_tables(), self.keys.features, as_of)
        return list(rows.values()), versions

    def versions(self) -> tf.Tensor:
        with self._on_maps_device():
            return native.versions(self._maps())

    def admit(self) -> Rows:
        with self._on_maps_device():
            rows, reserved = native.admit(
                self._keyed_tables(), self.keys.features, 0, tf_gradients.gradient_may_follow()
            )
        give_rows(self._mapped, 0, reserved)
        return list(rows.values())

    def _keyed_tables(self) -> list[KeyedTable]:
        hashed = self.keys.tables[len(self._mapped) :]
        return [keys.keyed_table() for keys in self._mapped] + [
            KeyedTable(None, table.hashed_rows, table.left_out_key) for table in hashed
        ]


def _admit(table: TableKeys, keys: tf.Tensor) -> tf.Tensor:
    """Each process admits the keys of all replicas, once and in one order, so maps stay alike."""
    if not replicas.are_several():
        return table.admit(keys)

    def admit_all(strategy: tf.distribute.Strategy, gathered: Any) -> None:
        table.admit(strategy.experimental_local_results(gathered)[0])

    (gathered,) = replicas.gather([keys], NO_ID)
    tf.distribute.get_replica_context().merge_call(admit_all, (gathered,))
    return table.key_map.find(keys)[0]
