"""Takes the keys out of a layer's inputs, and puts rows in their place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import tensorflow as tf

from tf_embag.ids.conversion import values_of, with_values
from tf_embag.ids.id_tensor import Given
from tf_embag.ids.inputs import Inputs
from tf_embag.ids.places import Window
from tf_embag.keys.layout import KeyFeature
from tf_embag.keys.table_keys import TableKeys


class TableRules(NamedTuple):
    """How one table turns keys into rows."""

    name: str
    hashed_rows: int  # keys without a row are hashed to this many first rows, or left out
    left_out_key: int
    keys: TableKeys | None  # without a map, every key is hashed
    trainable: bool


class KeyedFeature(NamedTuple):
    table: TableRules
    window: Window | None


class FeatureKeys:
    """The keys of some features. With `strings`, those that are strings stay so.

    Attributes:
        tables: The features' tables. Those with a map come first.
        features: Each feature's keys. Its `table` is a position in `tables`.
        tensors: The distinct tensors of keys: one for each feature, or one joined batch.
    """

    def __init__(self, inputs: Inputs, features: Mapping[str, KeyedFeature], strings: bool) -> None:
        self._inputs = inputs
        by_name = {feature.table.name: feature.table for feature in features.values()}
        self.tables = sorted(by_name.values(), key=lambda table: table.keys is None)
        numbers = {table.name: i for i, table in enumerate(self.tables)}
        self.features = []
        for name, (table, window) in features.items():
            given = inputs[name].as_given(strings=strings) or Given.of(inputs[name].bags())
            self.features.append(KeyFeature(name, *given, numbers[table.name], window))
        self._readers = {feature.keys: feature.name for feature in self.features}
        self.tensors = list(self._readers)

    def values(self) -> list[tf.Tensor]:
        return [values_of(tensor.ids) for tensor in self.tensors]

    def with_rows(self, rows: Sequence[tf.Tensor]) -> Inputs:
        """The inputs with these in place of `values`."""
        inputs = dict(self._inputs)
        for (tensor, name), keys, own in zip(
            self._readers.items(), self.values(), rows, strict=True
        ):
            own.set_shape(keys.shape)
            inputs |= inputs[name].with_ids(replace(tensor, ids=with_values(tensor.ids, own)))
        return inputs
