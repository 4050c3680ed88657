"""What a change file is made from or applied to: the variables of a model or a loaded export."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from tf_embag._internals import (
    keras_layers,
    keras_weights,
    tf_variables,
)
from tf_embag.distribute.rows import Rows, VariableRows
from tf_embag.keys.key_map import KeyMap
from tf_embag.layers import Tokenizer, inventory
from tf_embag.retraining import layer_weights
from tf_embag.tables import optimizer_state
from tf_embag.tables.store import Store

_DESCRIPTION_VERSION = 1


@dataclass
class TableContents:
    rows: Rows
    form: dict[str, Any]  # "rows", "width" and "keys": what a file and its target must agree on
    quantized: str | None
    key_map: KeyMap | None
    store: Store | None = None  # an export has none
    slots: dict[str, Rows] = field(default_factory=dict)


@dataclass
class LayerContents:
    """The weights of a layer, other than tables."""

    names: list[str]
    variables: list[Any]
    recipe: dict[str, Any] | None = None  # how Keras quantized them, if it did
    layer: keras.Layer | None = None


@dataclass
class Contents:
    tables: dict[str, TableContents]
    layers: dict[str, LayerContents]
    vocabularies: Callable[[], list[str]]  # a digest for each Tokenizer
    # What only training needs, besides the tables' slots.
    training: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_model(cls, model: keras.Layer) -> Contents:
        tables = {name: _table(store) for name, store in inventory.stores_of(model).items()}
        layers = inventory.layers_of(model)
        owners = [(layer, own) for layer in layers if (own := inventory.other_weights(layer))]
        weights = inventory.numbered(
            (type(one).__name__, LayerContents(_names(own), own, layer_weights.recipe(one), one))
            for one, own in owners
        )
        for name, weight in inventory.position_weights_of(model).items():
            weights[name] = LayerContents([weight.name], [weight])
        tokenizers = [one for one in layers if isinstance(one, Tokenizer)]
        return cls(tables, weights, lambda: list(map(_digest, tokenizers)))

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
            tables[name] = TableContents(rows, own["form"], own["quantized"], key_map)
        for name, own in described["layers"].items():
            variables = [state[i] for i in own["variables"]]
            layers[name] = LayerContents(own["names"], variables, own["recipe"])
        return cls(tables, layers, lambda: described["vocabularies"])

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
                "shards": list(map(place, table.store.weights if table.store else ())),
                "key_map": {part: place(variable) for part, variable in parts.items()},
            }
        layers = {
            name: {"names": x.names, "variables": list(map(place, x.variables)), "recipe": x.recipe}
            for name, x in self.layers.items()
        }
        described = {"tables": tables, "layers": layers, "vocabularies": self.vocabularies()}
        text = json.dumps({"version": _DESCRIPTION_VERSION} | described)
        return tf_variables.unmirrored_variable(text, "contents")

    def add_training_state(self, model: keras.Layer, optimizer: Any) -> None:
        """Adds the state of a built optimizer, and of the layers that draw random numbers."""
        taken: set[int] = set()
        for name, table in self.tables.items():
            assert table.store is not None
            state = table.store.state(optimizer)
            table.slots |= state.slots
            self.training |= {f"{name}/{slot}": one for slot, one in state.other_slots.items()}
            taken.update(id(one) for own in table.store.slots(optimizer).values() for one in own)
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


def _table(store: Store) -> TableContents:
    state = store.state()
    return TableContents(state.rows, state.form, state.quantized, state.key_map, store)


def _names(weights: Sequence[keras.Variable]) -> list[str]:
    return [weight.name for weight in weights]


def _digest(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(json.dumps(tokenizer.get_vocabulary()).encode()).hexdigest()
