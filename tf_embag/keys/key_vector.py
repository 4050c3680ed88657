"""Keys as one int64 vector that knows each key's table, and the hashing of them in stock ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_embag.ids.bags import Bags
from tf_embag.ids.end_to_end import EndToEnd
from tf_embag.ids.id_tensor import IdTensor
from tf_embag.ids.limits import NO_ID
from tf_embag.keys.feature_keys import FeatureKeys
from tf_embag.keys.hashing import hashed_rows, integer_keys


class KeyVector:
    """The values of one of a `FeatureKeys`' tensors, or of several end to end.

    Attributes:
        keys: With `NO_ID` for each table's padding.
        owner: The position of each key's table, or one for all. Past the last table stands for the
            other columns of a joined batch, whose values stay as they are.
    """

    def __init__(
        self, given: FeatureKeys, tensors: Sequence[IdTensor], values: Sequence[tf.Tensor]
    ) -> None:
        self._given, self._tables = given, given.tables
        # Strings come first, so that they are fingerprinted together.
        self._order = sorted(range(len(values)), key=lambda i: values[i].dtype != tf.string)
        if len(values) == 1:
            keys = tf.reshape(integer_keys(values[0]), [-1])
            self.owner = self._owner_of_each(tensors[0], keys)
            self._split = lambda rows: [tf.reshape(rows, tf.shape(values[0]))]
        else:
            strings = [one for one in values if one.dtype == tf.string]
            numbers = [tf.cast(one, tf.int64) for one in values if one.dtype != tf.string]
            parts = [EndToEnd(own) for own in (strings, numbers) if own]
            keys = tf.concat([integer_keys(part.values) for part in parts], 0)
            tables = [self._owner_of_each(tensors[i], None) for i in self._order]
            tensor = [part.owner + len(strings) * i for i, part in enumerate(parts)]
            self.owner = tf.gather(tables, tf.concat(tensor, 0))
            self._split = lambda rows: _split(parts, rows)
        padding = self._each([table.left_out_key for table in self._tables], NO_ID)
        self.keys = tf.where(tf.equal(keys, padding), _no_id(), keys)

    def by_map(self, maps: int, search: Callable[[int, tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """What `search` gives for the keys of each of the first tables; `NO_ID` for the rest."""
        if isinstance(self.owner, int):
            return search(self.owner, self.keys)
        parts = tf.minimum(self.owner, maps)
        *own, rest = tf.dynamic_partition(self.keys, parts, maps + 1)
        places = tf.dynamic_partition(tf.range(tf.size(parts)), parts, maps + 1)
        found = [search(table, keys) for table, keys in enumerate(own)]
        return tf.dynamic_stitch(places, [*found, tf.fill(tf.shape(rest), _no_id())])

    def rows(self, found: tf.Tensor | None = None) -> list[tf.Tensor]:
        """For each tensor, the rows that maps have `found`, and for its other keys hashed ones.

        A key without either becomes `NO_ID`, or -1 where it must keep its position in its bag.
        """
        keys, hashed = self.keys, [table.hashed_rows for table in self._tables]
        rows = tf.fill(tf.shape(keys), _no_id()) if found is None else found
        if any(one.window is not None and one.window.keep_last for one in self._given.features):
            rows = tf.where((rows < 0) & tf.not_equal(keys, NO_ID), tf.constant(-1, tf.int64), rows)
        if any(hashed):
            count = self._each(hashed, 0)
            has_none = (rows < 0) & tf.not_equal(keys, NO_ID) & (count > 0)
            rows = tf.where(has_none, hashed_rows(keys, tf.maximum(count, 1)), rows)
        if not isinstance(self.owner, int):
            rows = tf.where(self.owner < len(self._tables), rows, keys)
        by_tensor = dict(zip(self._order, self._split(rows), strict=True))
        return [by_tensor[i] for i in range(len(by_tensor))]

    def _each(self, numbers: list[int], other: int) -> tf.Tensor:
        """The number of each key's table."""
        if isinstance(self.owner, int):
            return tf.constant(numbers[self.owner], tf.int64)
        return tf.gather(tf.constant([*numbers, other], tf.int64), self.owner)

    def _owner_of_each(self, tensor: IdTensor, keys: Any) -> Any:
        features = [feature for feature in self._given.features if feature.keys is tensor]
        if not tensor.joined_features:
            return features[0].table
        by_column = {feature.column: feature.table for feature in features}
        tables = [by_column.get(i, len(self._tables)) for i in range(tensor.joined_features)]
        if isinstance(tensor.ids, tf.RaggedTensor):
            splits = tf.cast(tensor.ids.values.row_splits, tf.int64)
            bags = Bags("", keys, splits).bag_of_each_id()
        else:
            length = tf.maximum(tf.reduce_prod(tf.shape(tensor.ids)[2:]), 1)
            bags = tf.range(tf.size(keys)) // length
        return tf.gather(tables, bags % len(tables))


def _split(parts: list[EndToEnd], rows: tf.Tensor) -> list[tf.Tensor]:
    own = tf.split(rows, tf.stack([tf.size(part.values) for part in parts]), num=len(parts))
    return [one for part, vector in zip(parts, own, strict=True) for one in part.split(vector)]


def _no_id() -> tf.Tensor:
    return tf.constant(NO_ID, tf.int64)
