"""Takes the keys out of a layer's inputs, and puts rows in their place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import tensorflow as tf

from tf_embag.ids.bags import Bags
from tf_embag.ids.conversion import values_of, with_values
from tf_embag.ids.forms import to_bags
from tf_embag.ids.id_tensor import IdTensor
from tf_embag.ids.inputs import Form, Inputs
from tf_embag.ids.joined import JoinedInputs
from tf_embag.keys.layout import KeyFeature
from tf_embag.tables.feature import Feature


class KeyInputs:
    """The keys of some features.

    Attributes:
        features: Each feature's keys. Its `table` is a position in `tables`.
        tables: For each table, the name of a feature that reads it. Those with a map come first.
        tensors: The distinct tensors of keys: one for each feature, or one joined batch.
    """

    def __init__(self, inputs: Inputs, features: Mapping[str, Feature]) -> None:
        self._inputs, self._bags = inputs, {}
        readers = {one.table.name: name for name, one in features.items()}
        self.tables = sorted(readers.values(), key=lambda x: features[x].table.keys == "hash")
        numbers = {features[name].table.name: i for i, name in enumerate(self.tables)}
        self.features = []
        for name, feature in features.items():
            if (given := inputs.as_given(name)) is None:
                bags = self._bags[name] = inputs.bags(name)
                given = IdTensor(bags.ids, None, bags.splits, include_last_offset=True), None
            table = numbers[feature.table.name]
            self.features.append(KeyFeature(name, *given, table, feature.max_length))
        self.tensors = list(dict.fromkeys(feature.keys for feature in self.features))

    def values(self) -> list[tf.Tensor]:
        return [values_of(tensor.ids) for tensor in self.tensors]

    def with_rows(self, rows: Sequence[tf.Tensor]) -> Inputs:
        """The inputs with these in place of `values`."""
        given = {}
        for tensor, keys, own in zip(self.tensors, self.values(), rows, strict=True):
            own.set_shape(keys.shape)
            given[tensor] = replace(tensor, ids=with_values(tensor.ids, own))
        if isinstance(self._inputs, JoinedInputs):
            return self._inputs.with_ids(given[self.tensors[0]].ids)
        by_name = {feature.name: given[feature.keys] for feature in self.features}
        bags = {name: replace(x, ids=by_name.pop(name).ids) for name, x in self._bags.items()}
        return _RowInputs(self._inputs, by_name, bags)


class _RowInputs:
    """A dict of inputs in which some features have other ids, as tensors or as bags."""

    def __init__(
        self, inputs: Inputs, tensors: Mapping[str, IdTensor], bags: Mapping[str, Bags]
    ) -> None:
        self.names, self._inputs, self._tensors, self._bags = inputs.names, inputs, tensors, bags

    def form(self, name: str) -> Form:
        return self._inputs.form(name)

    def bags(self, name: str, *, may_fill: bool = True) -> Bags:
        if (one := self._tensors.get(name)) is None:
            return self._bags.get(name) or self._inputs.bags(name, may_fill=may_fill)
        return to_bags(
            name, one.ids, one.weights, one.offsets, include_last_offset=one.include_last_offset
        )

    def as_given(self, name: str) -> tuple[IdTensor, int | None] | None:
        if name in self._tensors:
            return self._tensors[name], None
        return None if name in self._bags else self._inputs.as_given(name)
