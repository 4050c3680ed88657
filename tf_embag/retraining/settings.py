"""What gives a model's weights their meaning, and so must agree between a log and its target."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras

from tf_embag.layers import Tokenizer, inventory
from tf_embag.retraining import columns, vocabularies
from tf_embag.retraining.wiring import Wiring
from tf_embag.tables.table import Table

_Settings = Iterator[tuple[str, Any]]


def settings_of(model: keras.Layer) -> dict[str, Any]:
    """As JSON, under names that read well in an error. Only names that both have are compared."""
    wiring = Wiring(model)
    return dict([*_lookups(model, wiring), *_ids(model), *_columns(model, wiring)])


def _lookups(model: keras.Layer, wiring: Wiring) -> _Settings:
    for layer in inventory.bag_layers(model):
        plan = layer.plan()
        names = {own: wiring.name_of(store) for own, store in plan.stores.items()}
        if layer.concatenate:
            yield f"the order of the features beside '{min(names.values())}'", list(plan.features)
        for own, name in names.items():
            features = {x: one for x, one in plan.features.items() if one.table.name == own}
            yield f"the list of features of '{name}'", sorted(features)
            for option, value in _table_options(plan.stores[own].table).items():
                yield f"the {option} of '{name}'", value
            for feature_name, feature in features.items():
                for option in ("combiner", "max_length", "keep"):
                    yield f"the {option} of '{name}' for '{feature_name}'", getattr(feature, option)


def _table_options(table: Table) -> dict[str, Any]:
    options = table.options
    padding = table.padding_row if table.keys is None else table.padding_idx
    norms = {"max_norm": options.max_norm, "norm_type": options.max_norm and options.norm_type}
    return {"padding_idx": padding} | {name: str(value) for name, value in norms.items()}


def _ids(model: keras.Layer) -> _Settings:
    """A server may hold such layers where its trainer's dataset does, so counts must agree too."""
    by_kind: dict[str, list[dict[str, Any]]] = {}
    for layer in inventory.layers_of(model):
        if isinstance(layer, Tokenizer):
            own = layer.id_options()
        elif vocabularies.is_lookup(layer):
            own = {"checksum of the vocabulary": vocabularies.checksum(layer)}
        elif isinstance(layer, keras.layers.Hashing):
            own = {name: str(getattr(layer, name)) for name in ("num_bins", "mask_value", "salt")}
        else:
            continue
        by_kind.setdefault(type(layer).__name__, []).append(own)
    for kind, layers in by_kind.items():
        for i, own in enumerate(layers, 1):
            yield from ((f"the {x} of {kind} {i} of {len(layers)}", own[x]) for x in own)


def _columns(model: keras.Layer, wiring: Wiring) -> _Settings:
    dense = (x for x in inventory.layers_of(model) if isinstance(x, keras.layers.Dense))
    for name, layer in inventory.numbered(("Dense", x) for x in dense if x.weights).items():
        reads = wiring.reads(layer.weights[0])
        layout = reads[0].layout if [read.axis for read in reads] == [0] else ()
        for span, start in zip(layout, columns.starts_of(layout), strict=True):
            if isinstance(own := span.names[0], columns.FeatureName):
                yield f"the first column of '{own.table}' for '{own.feature}' in '{name}'", start
