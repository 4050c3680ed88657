"""What a change file is made from or applied to: the variables of a model or a loaded export."""

from __future__ import annotations

import itertools
import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag._internals import (
    keras_layers,
    keras_weights,
    tf_variables,
)
from tf_embag.distribute.rows import VariableRows
from tf_embag.keys.key_map import KeyMap
from tf_embag.layers import Tokenizer, inventory
from tf_embag.retraining import layer_weights, vocabularies
from tf_embag.retraining.settings import settings_of
from tf_embag.tables import optimizer_state
from tf_embag.tables.state import TableState
from tf_embag.tables.store import Store

_DESCRIPTION_VERSION = 1


@dataclass
class LayerContents:
    """The weights of a layer, other than tables."""

    names: list[str]
    variables: list[Any]
    recipe: dict[str, Any] | None = None  # how Keras quantized them, if it did
    layer: keras.Layer | None = None


@dataclass
class Contents:
    tables: dict[str, TableState]
    layers: dict[str, LayerContents]
    # Entries of a full file's header: "vocabularies", a digest for each Tokenizer, and "settings".
    meaning: Callable[[], dict[str, Any]]
    # An export has neither of these.
    stores: dict[str, Store] = field(default_factory=dict)
    vocabulary_layers: list[keras.Layer] = field(default_factory=list)
    # What only training needs, besides the tables' slots.
    training: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_model(cls, model: keras.Layer) -> Contents:
        stores = inventory.stores_of(model)
        layers = inventory.layers_of(model)
        owners = [(layer, own) for layer in layers if (own := inventory.other_weights(layer))]
        weights = inventory.numbered(
            (type(one).__name__, LayerContents(_names(own), own, layer_weights.recipe(one), one))
            for one, own in owners
        )
        for name, weight in inventory.position_weights_of(model).items():
            weights[name] = LayerContents([weight.name], [weight])

        def meaning() -> dict[str, Any]:
            digests = [vocabularies.digest(one) for one in layers if isinstance(one, Tokenizer)]
            return {"vocabularies": digests, "settings": settings_of(model)}

        tables = {name: store.state() for name, store in stores.items()}
        return cls(tables, weights, meaning, stores, vocabularies.layers_in(model))

    @classmethod
    def of_export(cls, loaded: Any) -> Contents:
        """From what `describe` left in a SavedModel."""
        described = json.loads(loaded.contents.numpy())
        if described["version"] > _DESCRIPTION_VERSION:
            raise ValueError("The export was written by a newer tf_embag. Upgrade this one.")
        tables, layers, state = {}, {}, loaded.state
        for name, own in described["tables"].items():
            parts = {part: state[i] for part, i in own["key_map"].items()}
            key_map = KeyMap.from_variables(parts) if parts else None
            rows = VariableRows([state[i] for i in own["shards"]])
            tables[name] = TableState(own["form"], own["quantized"], rows, key_map)
        for name, own in described["layers"].items():
            variables = [state[i] for i in own["variables"]]
            layers[name] = LayerContents(own["names"], variables, own["recipe"])
        return cls(tables, layers, lambda: described)

    def describe(self, state: Sequence[Any]) -> tf.Variable:
        """For an export: JSON that says which of the variables in `state` is what."""
        places = {id(variable): i for i, variable in enumerate(state)}

        def place(variable: Any) -> int:
            return places[id(keras_weights.unwrap(variable))]

        tables = {}
        for name, table in self.tables.items():
            parts = {} if table.key_map is None else table.key_map.variables()
            tables[name] = {
                "form": table.form,
                "quantized": table.quantized,
                "shards": list(map(place, table.rows.shards)),
                "key_map": {part: place(variable) for part, variable in parts.items()},
            }
        layers = {
            name: {"names": x.names, "variables": list(map(place, x.variables)), "recipe": x.recipe}
            for name, x in self.layers.items()
        }
        described = {"tables": tables, "layers": layers} | self.meaning()
        text = json.dumps({"version": _DESCRIPTION_VERSION} | described)
        return tf_variables.unmirrored_variable(text, "contents")

    def add_training_state(self, model: keras.Layer, optimizer: Any) -> None:
        """Adds the state of a built optimizer, and of the layers that draw random numbers."""
        taken: set[int] = set()
        for name, store in self.stores.items():
            self.tables[name] = state = store.state(optimizer)
            self.training |= {f"{name}/{slot}": one for slot, one in state.other_slots.items()}
            taken.update(id(one) for own in store.slots(optimizer).values() for one in own)
        for name, layer in self.layers.items():
            for i, weight in enumerate(layer.variables):
                if (own := optimizer_state.optimizer_of(weight, optimizer)) is not None:
                    for slot, (variable,) in optimizer_state.slots_of([weight], own).items():
                        self.training[f"{name}/{i}/{slot}"] = variable
                        taken.add(id(variable))
        rest = [variable for variable in optimizer.variables if id(variable) not in taken]
        self.training |= inventory.numbered(("optimizer", variable) for variable in rest)
        seeds = (x for layer in inventory.layers_of(model) for x in keras_layers.own_seeds(layer))
        self.training |= inventory.numbered(("seed", variable) for variable in seeds)

    def training_form(self) -> dict[str, list[int]]:
        """The shape of every piece of training state."""
        slots = {
            f"{n}/{slot}": x for n, own in self.tables.items() for slot, x in own.slots.items()
        }
        return {name: list(one.shape) for name, one in (slots | self.training).items()}

    def layer_values(self) -> dict[str, list[np.ndarray]]:
        return {
            name: [np.asarray(variable.numpy(), order="C") for variable in layer.variables]
            for name, layer in self.layers.items()
        }

    def checksum(self, layer_values: dict[str, list[np.ndarray]] | None = None) -> int:
        """Of the weights other than tables."""
        checksum = 0
        for values in itertools.chain(*(layer_values or self.layer_values()).values()):
            checksum = zlib.crc32(values.reshape(-1).view(np.uint8).data, checksum)
        return checksum

    def vocabulary_checksums(self) -> list[int]:
        return list(map(vocabularies.checksum, self.vocabulary_layers))


def _names(weights: Sequence[keras.Variable]) -> list[str]:
    return [weight.name for weight in weights]
