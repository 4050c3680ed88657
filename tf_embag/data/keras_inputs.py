"""The `keras.Input`s that `dataset` is to feed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from tf_embag._internals import keras_layers
from tf_embag.layers.collection import EmbeddingBagCollection

_EXAMPLE = 'inputs={"user": keras.Input([], dtype="int64")}'


class KerasInputs:
    """A model's inputs, or a dict of them.

    Attributes:
        by_column: Each input, under its key in a dict, or else under its own name.
    """

    def __init__(self, inputs: Any) -> None:
        self._structure = _structure(inputs)
        self._names = []
        self.by_column: dict[str, keras.KerasTensor] = {}
        for path, one in keras.tree.flatten_with_path(self._structure):
            if not isinstance(one, keras.KerasTensor):
                raise TypeError(f"inputs must be a model, or as in {_EXAMPLE}; got {one!r}.")
            name = path[-1] if path and isinstance(path[-1], str) else one.name
            if self.by_column.setdefault(name, one) is not one:
                raise ValueError(f"Several inputs are named '{name}'. Name each for its column.")
            self._names.append(name)
        if not self._names:
            raise ValueError(f"inputs is empty. Pass a model, or a dict as in {_EXAMPLE}.")

    def arrange(self, features: dict[str, Any]) -> Any:
        """The tensors as the model takes them. Keras matches a dict to a list of inputs by name."""
        if all(len(path) == 1 for path, _ in keras.tree.flatten_with_path(self._structure)):
            return features
        nested = keras.tree.pack_sequence_as(self._structure, [features[n] for n in self._names])
        return keras.tree.lists_to_tuples(nested)

    def check_joins(self, joins: Mapping[str, Sequence[str]]) -> None:
        """Refuses a join that would give a feature's column to another feature's table."""
        for name, members in joins.items():
            for layer in _collections_of(self.by_column.get(name)):
                features = list(layer.features)
                given = dict(zip(features, members, strict=False))
                misplaced = any(given.get(member, member) != member for member in members)
                if misplaced or len(features) != len(members):
                    raise ValueError(
                        f"join['{name}'] lists {list(members)}, but layer '{layer.name}' takes "
                        f"the features {features}. List their columns in that order."
                    )


def _structure(inputs: Any) -> Any:
    if not isinstance(inputs, keras.Layer):
        return dict(inputs) if isinstance(inputs, Mapping) else inputs
    declared = getattr(inputs, "inputs", None)
    if not declared:
        raise TypeError(
            f"'{inputs.name}' has no keras.Input that says what it takes. Describe its columns, "
            f"as in {_EXAMPLE}."
        )
    return declared[0] if isinstance(inputs, keras.Sequential) else inputs.input


def _collections_of(tensor: Any) -> Iterator[EmbeddingBagCollection]:
    """The collections that take the input as it is, also within an inner model."""
    for layer, place in keras_layers.takers_of(tensor):
        if isinstance(layer, EmbeddingBagCollection) and place is None:
            yield layer
        elif inner := getattr(layer, "inputs", None):
            yield from _collections_of(inner[place or 0])
