"""A model's tables and other weights, under names that are the same in every process."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

import keras

from tf_embag._internals import (
    keras_layers,
    keras_weights,
)
from tf_embag.layers.bag import EmbeddingBag
from tf_embag.layers.base import BagLayer
from tf_embag.tables.store import Store

Named = TypeVar("Named")


def check_built(model: Any, role: str) -> None:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"{role} must be a Keras model or layer; got a {type(model).__name__}.")
    if not model.built:
        raise ValueError(f"'{model.name}' has no variables yet: call it on a batch, or build it.")


def numbered(pairs: Iterable[tuple[str, Named]]) -> dict[str, Named]:
    """The pairs as a dict, in which a repeated name becomes "name#2", "name#3" and so on."""
    seen: Counter[str] = Counter()
    named = {}
    for name, value in pairs:
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = value
    return named


def layers_of(model: keras.Layer) -> list[keras.Layer]:
    """The model and its layers, each once, in the order in which they were declared."""
    found: dict[int, keras.Layer] = {}

    def visit(layer: keras.Layer) -> None:
        if id(layer) not in found:
            found[id(layer)] = layer
            for inner in keras_layers.inner_layers(layer):
                visit(inner)

    visit(model)
    return list(found.values())


def stores_of(model: keras.Layer) -> dict[str, Store]:
    """The stores by table name. Keras numbers unnamed layers anew, so those go by their order."""
    pairs = []
    for layer in bag_layers(model):
        for name, store in layer.plan().stores.items():
            automatic = keras_layers.to_snake_case(type(layer).__name__)
            unnamed = isinstance(layer, EmbeddingBag) and re.fullmatch(rf"{automatic}_\d+", name)
            pairs.append((automatic if unnamed else name, store))
    return numbered(pairs)


def stores_as_named(model: keras.Layer) -> dict[str, Store]:
    """The stores by the names that users see in this process."""
    return numbered(pair for layer in bag_layers(model) for pair in layer.plan().stores.items())


def position_weights_of(model: keras.Layer) -> dict[str, keras.Variable]:
    """By feature, so that the order of the features does not matter."""
    plans = (layer.plan() for layer in bag_layers(model))
    return numbered((one.name, one) for plan in plans for one in plan.position_weights.values())


def other_weights(layer: keras.Layer) -> list[keras.Variable]:
    """The layer's own weights, except those of tables, key maps and position weights."""
    weights = keras_layers.own_weights(layer)
    if not (isinstance(layer, BagLayer) and layer.built):
        return weights
    plan = layer.plan()
    taken = set(map(id, [*plan.position_weights.values(), *plan.stores.weights()]))
    return [one for one in weights if id(one) not in taken]


def exported_variables(model: keras.Layer) -> list[Any]:
    """The TensorFlow variables that serving needs, which leaves out what keys count in training."""
    keys = [store.keys for store in stores_of(model).values() if store.keys is not None]
    derived = {id(one.weight) for one in keys}
    plain = [keras_weights.unwrap(one) for one in model.variables if id(one) not in derived]
    return plain + [variable for one in keys for variable in one.key_map.variables().values()]


def bag_layers(model: keras.Layer) -> list[BagLayer]:
    return [one for one in layers_of(model) if isinstance(one, BagLayer) and one.built]
