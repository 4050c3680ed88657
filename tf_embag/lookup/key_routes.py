"""The two ways from keys to rows: one op for all tables, or table by table."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tf_embag._internals import (
    tf_gradients,
)
from tf_embag.backends.choice import is_native
from tf_embag.distribute import replicas
from tf_embag.ids.bags import Bags
from tf_embag.ids.id_tensor import IdTensor
from tf_embag.ids.limits import NO_ID
from tf_embag.keys import ops as native
from tf_embag.keys.hashing import hashed_rows
from tf_embag.keys.layout import KeyedTable
from tf_embag.keys.table_keys import TableKeys
from tf_embag.lookup.row_inputs import KeyInputs
from tf_embag.tables.store import Store

Rows = list[tf.Tensor]  # for each of `KeyInputs.values()`


class KeyRoute(Protocol):
    def find(self, as_of: Any = None) -> tuple[Rows, Any]:
        """The rows, and the maps' versions. Rows that changed hands after `as_of` are not found."""

    def versions(self) -> tf.Tensor: ...

    def admit(self) -> Rows: ...


def route_for(keys: KeyInputs, stores: Mapping[str, Store], stock: bool = False) -> KeyRoute:
    """`stores` has each feature's store. With `stock`, keys are hashed in stock ops."""
    own = [stores[name] for name in keys.tables]
    mapped = [store.keys for store in own if store.keys is not None]
    devices = {store.key_map.shards[0].variables.entries.device for store in mapped}
    served = any(store.is_served for store in mapped)
    return (_ByTable if stock or served or len(devices) > 1 else _AllAtOnce)(keys, own)


class _ByTable:
    """For stock ops, replicas and servers: each table gets its own keys as one vector."""

    def __init__(self, keys: KeyInputs, stores: Sequence[Store]) -> None:
        self._keys, self._stores = keys, stores
        self._mapped = [store.keys for store in stores if store.keys is not None]

    def find(self, as_of: Any = None) -> tuple[Rows, Any]:
        counts = [len(store.key_map.shards) for store in self._mapped]
        earlier = [None] * len(counts) if as_of is None else tf.split(as_of, counts)
        versions = []

        def find(table: int, keys: tf.Tensor) -> tf.Tensor:
            rows, version = self._mapped[table].key_map.find(keys, earlier[table])
            versions.append(version)
            return rows

        rows = self._rows(self._keys.values(), find)
        return rows, tf.concat(versions, 0) if versions else None

    def versions(self) -> tf.Tensor:
        return tf.concat([store.key_map.versions() for store in self._mapped], 0)

    def admit(self) -> Rows:
        # Hashing into one row tells which keys count, after padding and `max_length`.
        tables = [KeyedTable(None, 1, store.table.left_out_key) for store in self._stores]
        marks = native.find(tables, self._keys.features)[0].values()
        no_id = tf.constant(NO_ID, tf.int64)
        used = [
            tf.where(tf.equal(mark, NO_ID), no_id, tf.cast(keys, tf.int64))
            for mark, keys in zip(marks, self._keys.values(), strict=True)
        ]
        return self._rows(used, lambda table, keys: _admit(self._mapped[table], keys))

    def _rows(self, values: Rows, search: Callable[[int, tf.Tensor], tf.Tensor]) -> Rows:
        """`search` gives the rows of a mapped table's keys, or `NO_ID`. The rest is hashing."""
        flat = [tf.reshape(tf.cast(one, tf.int64), [-1]) for one in values]
        owners = [self._owners(*pair) for pair in zip(self._keys.tensors, flat, strict=True)]
        tables = [store.table for store in self._stores]
        paddings = [table.left_out_key for table in tables]
        keys = [
            _without(own, _each(paddings, NO_ID, owner))
            for own, owner in zip(flat, owners, strict=True)
        ]
        hashed = [table.hashed_rows for table in tables]
        rows = []
        for own, found, owner in zip(keys, self._search(keys, owners, search), owners, strict=True):
            if not isinstance(owner, int) or hashed[owner]:
                count = _each(hashed, 0, owner)
                has_none = (found < 0) & tf.not_equal(own, NO_ID) & (count > 0)
                found = tf.where(has_none, hashed_rows(own, tf.maximum(count, 1)), found)
            is_keyed = isinstance(owner, int) or owner < len(tables)
            rows.append(found if is_keyed is True else tf.where(is_keyed, found, own))
        return [tf.reshape(own, tf.shape(like)) for own, like in zip(rows, values, strict=True)]

    def _search(self, keys: Rows, owners: list[Any], search: Callable[..., tf.Tensor]) -> Rows:
        count = len(self._mapped)
        found = [tf.fill(tf.shape(own), tf.constant(NO_ID, tf.int64)) for own in keys]
        if not isinstance(owners[0], int) and count:  # a joined batch
            parts = tf.minimum(owners[0], count)
            *own, _ = tf.dynamic_partition(keys[0], parts, count + 1)
            *places, rest = tf.dynamic_partition(tf.range(tf.size(parts)), parts, count + 1)
            rows = [search(table, part) for table, part in enumerate(own)]
            return [tf.dynamic_stitch([*places, rest], [*rows, tf.gather(found[0], rest)])]
        for table in range(count):
            users = [i for i, owner in enumerate(owners) if owner == table]
            together = search(table, tf.concat([keys[i] for i in users], 0))
            sizes = tf.stack([tf.size(keys[i]) for i in users])
            for i, own in zip(users, tf.split(together, sizes, num=len(users)), strict=True):
                found[i] = own
        return found

    def _owners(self, tensor: IdTensor, values: tf.Tensor) -> Any:
        """The table of a feature's keys, or of each value of a joined batch.

        Past the last table stands for the other columns, whose values stay as they are.
        """
        features = [feature for feature in self._keys.features if feature.keys is tensor]
        if not tensor.joined_features:
            return features[0].table
        by_column = {feature.column: feature.table for feature in features}
        tables = [by_column.get(i, len(self._stores)) for i in range(tensor.joined_features)]
        if isinstance(tensor.ids, tf.RaggedTensor):
            splits = tf.cast(tensor.ids.values.row_splits, tf.int64)
            bags = Bags("", values, splits).bag_of_each_id()
        else:
            length = tf.maximum(tf.reduce_prod(tf.shape(tensor.ids)[2:]), 1)
            bags = tf.range(tf.size(values)) // length
        return tf.gather(tables, bags % len(tables))


class _AllAtOnce(_ByTable):
    """For maps in this process: one op reads the keys of all features as they were given."""

    def find(self, as_of: Any = None) -> tuple[Rows, Any]:
        if not is_native("/CPU:0"):
            return super().find(as_of)
        with self._on_maps_device():
            rows, versions = native.find(self._tables(), self._keys.features, as_of)
        return list(rows.values()), versions

    def versions(self) -> tf.Tensor:
        if not is_native("/CPU:0"):
            return super().versions()
        with self._on_maps_device():
            return native.versions([store.key_map.shards[0].variables for store in self._mapped])

    def admit(self) -> Rows:
        if replicas.are_several():
            return super().admit()
        with self._on_maps_device():
            rows, reserved = native.admit(
                self._tables(), self._keys.features, 0, tf_gradients.gradient_may_follow()
            )
        for store, own in zip(self._mapped, reserved, strict=True):
            store.give_rows(0, *own)
        return list(rows.values())

    def _tables(self) -> list[KeyedTable]:
        hashed = [store.table for store in self._stores[len(self._mapped) :]]
        return [store.keyed_table() for store in self._mapped] + [
            KeyedTable(None, table.hashed_rows, table.left_out_key) for table in hashed
        ]

    def _on_maps_device(self) -> Any:
        return (
            self._mapped[0].key_map.shards[0].on_device() if self._mapped else tf.device("/CPU:0")
        )


def _admit(store: TableKeys, keys: tf.Tensor) -> tf.Tensor:
    """Each process admits the keys of all replicas, once and in one order, so maps stay alike."""
    if not replicas.are_several():
        return store.admit(keys)

    def admit_all(strategy: tf.distribute.Strategy, gathered: Any) -> None:
        store.admit(strategy.experimental_local_results(gathered)[0])

    (gathered,) = replicas.gather([keys], NO_ID)
    tf.distribute.get_replica_context().merge_call(admit_all, (gathered,))
    return store.key_map.find(keys)[0]


def _each(numbers: list[int], other: int, owner: Any) -> tf.Tensor:
    """The number of each value's table."""
    if isinstance(owner, int):
        return tf.constant(numbers[owner], tf.int64)
    return tf.gather(tf.constant([*numbers, other], tf.int64), owner)


def _without(keys: tf.Tensor, padding: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(keys, padding), tf.constant(NO_ID, tf.int64), keys)
