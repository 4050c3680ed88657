"""The two ways from keys to rows: one op for all tables, or table by table."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_embag._internals import (
    tf_gradients,
)
from tf_embag.backends.choice import is_native
from tf_embag.distribute import replicas
from tf_embag.ids.bags import Bags
from tf_embag.ids.id_tensor import IdTensor
from tf_embag.ids.inputs import Inputs
from tf_embag.ids.limits import NO_ID
from tf_embag.keys import ops as native
from tf_embag.keys.feature_keys import FeatureKeys, KeyedFeature
from tf_embag.keys.hashing import hashed_rows
from tf_embag.keys.layout import KeyedTable
from tf_embag.keys.table_keys import TableKeys

Rows = list[tf.Tensor]  # for each of `FeatureKeys.values()`


def route_for(
    inputs: Inputs, features: Mapping[str, KeyedFeature], admits: bool = False
) -> ByTable:
    mapped = [one.table.keys for one in features.values() if one.table.keys is not None]
    devices = {keys.key_map.shards[0].variables.entries.device for keys in mapped}
    in_one_place = len(devices) <= 1 and not any(keys.is_served for keys in mapped)
    # Only the op library admits keys, under any backend.
    one_op = in_one_place and (not replicas.are_several() if admits else is_native("/CPU:0"))
    return (_AllAtOnce if one_op else ByTable)(inputs, features)


class ByTable:
    """For stock ops, replicas and servers: each table gets its own keys as one vector.

    A key without a row becomes `NO_ID`, or -1 where it must keep its position in its bag.
    """

    takes_strings = False

    def __init__(self, inputs: Inputs, features: Mapping[str, KeyedFeature]) -> None:
        self.keys = FeatureKeys(inputs, features, self.takes_strings)
        self._tables = self.keys.tables
        self._mapped = [table.keys for table in self._tables if table.keys is not None]

    def find(self, as_of: Any = None) -> tuple[Rows, Any]:
        """The rows, and the maps' versions. Rows that changed hands after `as_of` are not found."""
        counts = [len(keys.key_map.shards) for keys in self._mapped]
        earlier = [None] * len(counts) if as_of is None else tf.split(as_of, counts)
        versions = []

        def find(table: int, keys: tf.Tensor) -> tf.Tensor:
            rows, version = self._mapped[table].key_map.find(keys, earlier[table])
            versions.append(version)
            return rows

        rows = self._rows(self.keys.values(), find)
        return rows, tf.concat(versions, 0) if versions else None

    def versions(self) -> tf.Tensor:
        return tf.concat([keys.key_map.versions() for keys in self._mapped], 0)

    def admit(self) -> Rows:
        # Hashing into one row tells which keys count, after padding and `max_length`.
        tables = [KeyedTable(None, 1, table.left_out_key) for table in self._tables]
        marks = native.find(tables, self.keys.features)[0].values()
        no_id = tf.constant(NO_ID, tf.int64)
        used = [
            tf.where(tf.equal(mark, NO_ID), no_id, tf.cast(keys, tf.int64))
            for mark, keys in zip(marks, self.keys.values(), strict=True)
        ]
        return self._rows(used, lambda table, keys: _admit(self._mapped[table], keys))

    def _rows(self, values: Rows, search: Callable[[int, tf.Tensor], tf.Tensor]) -> Rows:
        """`search` gives the rows of a mapped table's keys, or `NO_ID`. The rest is hashing."""
        flat = [tf.reshape(tf.cast(one, tf.int64), [-1]) for one in values]
        owners = [self._owners(*pair) for pair in zip(self.keys.tensors, flat, strict=True)]
        tables = self._tables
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
            if any(x.window is not None and x.window.keep_last for x in self.keys.features):
                found = tf.where(
                    (found < 0) & tf.not_equal(own, NO_ID), tf.constant(-1, tf.int64), found
                )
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
        features = [feature for feature in self.keys.features if feature.keys is tensor]
        if not tensor.joined_features:
            return features[0].table
        by_column = {feature.column: feature.table for feature in features}
        tables = [by_column.get(i, len(self._tables)) for i in range(tensor.joined_features)]
        if isinstance(tensor.ids, tf.RaggedTensor):
            splits = tf.cast(tensor.ids.values.row_splits, tf.int64)
            bags = Bags("", values, splits).bag_of_each_id()
        else:
            length = tf.maximum(tf.reduce_prod(tf.shape(tensor.ids)[2:]), 1)
            bags = tf.range(tf.size(values)) // length
        return tf.gather(tables, bags % len(tables))


class _AllAtOnce(ByTable):
    """For maps in this process: one op reads the keys of all features as they were given."""

    takes_strings = True

    def find(self, as_of: Any = None) -> tuple[Rows, Any]:
        with self._on_maps_device():
            rows, versions = native.find(self._keyed_tables(), self.keys.features, as_of)
        return list(rows.values()), versions

    def versions(self) -> tf.Tensor:
        with self._on_maps_device():
            return native.versions([keys.key_map.shards[0].variables for keys in self._mapped])

    def admit(self) -> Rows:
        with self._on_maps_device():
            rows, reserved = native.admit(
                self._keyed_tables(), self.keys.features, 0, tf_gradients.gradient_may_follow()
            )
        for keys, own in zip(self._mapped, reserved, strict=True):
            keys.give_rows(0, *own)
        return list(rows.values())

    def _keyed_tables(self) -> list[KeyedTable]:
        hashed = self._tables[len(self._mapped) :]
        return [keys.keyed_table() for keys in self._mapped] + [
            KeyedTable(None, table.hashed_rows, table.left_out_key) for table in hashed
        ]

    def _on_maps_device(self) -> Any:
        return (
            self._mapped[0].key_map.shards[0].on_device() if self._mapped else tf.device("/CPU:0")
        )


def _admit(table: TableKeys, keys: tf.Tensor) -> tf.Tensor:
    """Each process admits the keys of all replicas, once and in one order, so maps stay alike."""
    if not replicas.are_several():
        return table.admit(keys)

    def admit_all(strategy: tf.distribute.Strategy, gathered: Any) -> None:
        table.admit(strategy.experimental_local_results(gathered)[0])

    (gathered,) = replicas.gather([keys], NO_ID)
    tf.distribute.get_replica_context().merge_call(admit_all, (gathered,))
    return table.key_map.find(keys)[0]


def _each(numbers: list[int], other: int, owner: Any) -> tf.Tensor:
    """The number of each value's table."""
    if isinstance(owner, int):
        return tf.constant(numbers[owner], tf.int64)
    return tf.gather(tf.constant([*numbers, other], tf.int64), owner)


def _without(keys: tf.Tensor, padding: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(keys, padding), tf.constant(NO_ID, tf.int64), keys)
