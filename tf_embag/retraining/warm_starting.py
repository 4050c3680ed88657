"""Fills a new model from an earlier one."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag._internals import (
    keras_files,
    keras_layers,
)
from tf_embag.layers import Tokenizer, inventory
from tf_embag.layers.base import BagLayer
from tf_embag.retraining import earlier_model, layer_weights
from tf_embag.retraining.state_moves import StateMove
from tf_embag.retraining.table_moves import TableMove
from tf_embag.tables.optimizer_state import built_optimizer


@dataclass
class WarmStartReport:
    """What `warm_start` did. Tables go by their names, and other weights by their paths.

    Attributes:
        copied: What took values from the source.
        fresh: What the source had no match for, and so keeps its initial values.
        dropped: What the source has and the model does not.
        optimizer_state: Those of `copied` whose optimizer state came along.
    """

    copied: list[str] = field(default_factory=list)
    fresh: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    optimizer_state: list[str] = field(default_factory=list)


def warm_start(
    model: keras.Layer,
    source: keras.Layer | str | os.PathLike[str],
    *,
    remap: Mapping[str, Any] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
) -> WarmStartReport:
    """Copies an earlier model into a new one whose tables may have grown, or been added or dropped.

    Tables are matched by name. A longer table keeps its old rows, and a table with `Keys` keeps as
    many keys as fit. Other layers are matched as `load_weights` matches them, and their weights are
    copied where the shapes agree. If both models are compiled with the same kind of optimizer, its
    state and step count are copied too. Tables are copied a block at a time.

    ```python
    today = build_model(items=120_000)
    today.compile(optimizer=tf_embag.optimizers.Adagrad(0.05), loss="mse")
    report = tf_embag.warm_start(today, "yesterday.keras")
    ```

    Args:
        model: The new model. It must be built.
        source: The earlier model, or the path of its `.keras` file.
        remap: For each table whose rows were renumbered, the old row of each new row, or -1 for
            a row that is new. Rows past the end of the vector are new too.
        custom_objects: As for `keras.saving.load_model`. The classes of `model`'s own layers are
            known without it.

    Raises:
        ValueError: A table has another width, or would lose rows. Nothing has been written then.
    """
    inventory.check_built(model, "model")
    if not isinstance(remap, Mapping | None):
        raise TypeError(f"remap must be a dict by table name; got a {type(remap).__name__}.")
    if not tf.executing_eagerly():
        raise ValueError("warm_start cannot run within a tf.function.")
    report = WarmStartReport()
    with earlier_model.opened(source, model, custom_objects) as old:
        tables = _match_tables(model, old, dict(remap or {}), report)
        pairs, left_fresh = _match_weights(model, old.model, report)
        state = StateMove(built_optimizer(model), getattr(old.model, "optimizer", None), old)
        for table in tables:
            table.copy_table()
        for weight, old_weight in pairs:
            weight.assign(tf.cast(old.value(old_weight), weight.dtype))
        for layer in inventory.layers_of(model):
            layer_weights.finish_loading(layer)
        state.start_averages()
        for table in tables:
            if state.copy(table.new.weights, table.old.weights, table):
                report.optimizer_state.append(table.name)
        for weight, old_weight in pairs:
            if state.copy([weight], [old_weight]):
                report.optimizer_state.append(weight.path)
        state.finish()
        _copy_seeds(model, old)
        _warn_if_columns_have_moved(model, old.model)
        if tables and not remap:
            _warn_if_tokens_have_moved(model, old.model)
    if left_fresh:
        warnings.warn(
            f"The source has no weights of the same shape for {left_fresh}, so they keep their "
            "initial values. The model needs training before it predicts as the source did.",
            stacklevel=2,
        )
    return report


def _match_tables(
    model: keras.Layer,
    source: earlier_model.EarlierModel,
    remap: dict[str, Any],
    report: WarmStartReport,
) -> list[TableMove]:
    new, old = inventory.stores_of(model), inventory.stores_of(source.model)
    moves, matched = [], [name for name in new if name in old]
    for name, store in new.items():
        # An unnamed layer is known to its user by the name that Keras gave it.
        shown = store.table.name if store.table.name not in new.keys() - {name} else name
        if name not in old:
            report.fresh.append(shown)
            continue
        rows = remap.pop(shown, None)
        if store is old[name] and rows is not None:
            raise ValueError(
                f"Both models share table '{shown}', which cannot be remapped in place."
            )
        if store is not old[name]:
            moves.append(TableMove(shown, store, old[name], source, rows))
        report.copied.append(shown)
    if remap:
        raise ValueError(
            f"remap names {list(remap)}, but the tables that both models have are {report.copied}."
        )
    report.dropped += [store.table.name for name, store in old.items() if name not in matched]
    return moves


def _match_weights(
    model: keras.Layer, source: keras.Layer, report: WarmStartReport
) -> tuple[list[tuple[Any, Any]], list[str]]:
    """The pairs of a new weight and an old one, and the dense weights that have no pair."""
    new, old = _weights_by_place(model), _weights_by_place(source)
    pairs, left_fresh = [], []
    for place, weight in new.items():
        if place in old and _form(weight) == _form(old[place]):
            pairs.append((weight, old.pop(place)))
            report.copied.append(weight.path)
        else:
            report.fresh.append(weight.path)
            left_fresh.append(weight.path)
    report.dropped += [weight.path for place, weight in old.items() if place not in new]
    return pairs, left_fresh


def _weights_by_place(model: keras.Layer) -> dict[Any, Any]:
    weights: dict[Any, Any] = dict(inventory.position_weights_of(model))
    for path, layer in _layers_by_path(model).items():
        weights |= {(path, i): weight for i, weight in enumerate(inventory.other_weights(layer))}
    return weights


def _layers_by_path(model: keras.Layer) -> dict[str, keras.Layer]:
    parts = keras_files.parts_by_path(model)
    return {path: part for path, part in parts if isinstance(part, keras.Layer)}


def _form(weight: keras.Variable) -> tuple[Any, ...]:
    dtype = tf.as_dtype(weight.dtype)
    return tuple(weight.shape), "float" if dtype.is_floating else dtype


def _warn_if_columns_have_moved(model: keras.Layer, source: keras.Layer) -> None:
    """The next layer's kernel then keeps its shape, and is copied although it no longer fits."""
    old = _layers_by_path(source)
    for path, layer in _layers_by_path(model).items():
        pair = [x for x in (layer, old.get(path)) if isinstance(x, BagLayer) and x.concatenate]
        orders = [[(n, x.table.output_dim) for n, x in one.plan().features.items()] for one in pair]
        if len(pair) == 2 and orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]):
            warnings.warn(
                f"Layer '{layer.name}' concatenates {list(dict(orders[0]))}, and concatenated "
                f"{list(dict(orders[1]))}. The weights of the next layer were copied as they were, "
                "so they now meet other features. Declare the features in the old order.",
                stacklevel=3,
            )


def _warn_if_tokens_have_moved(model: keras.Layer, source: keras.Layer) -> None:
    """Rows are copied by number, whatever token has that number now."""
    old = _layers_by_path(source)
    for path, layer in _layers_by_path(model).items():
        if isinstance(layer, Tokenizer) and isinstance(earlier := old.get(path), Tokenizer):
            kept = layer.remap_from(earlier)[: earlier.vocabulary_size()]
            if moved := np.count_nonzero(kept != np.arange(len(kept))):
                warnings.warn(
                    f"Tokenizer '{layer.name}' gives {moved} of the source's ids another meaning, "
                    "and the rows were copied by number. To keep each token's row, pass "
                    "remap={table_name: new_tokenizer.remap_from(old_tokenizer)}.",
                    stacklevel=3,
                )


def _copy_seeds(model: keras.Layer, source: earlier_model.EarlierModel) -> None:
    """So that dropout goes on where it was. A file holds no seeds."""
    old = _layers_by_path(source.model)
    for path, layer in _layers_by_path(model).items():
        old_seeds = keras_layers.own_seeds(old[path]) if path in old else []
        for seed, old_seed in zip(keras_layers.own_seeds(layer), old_seeds, strict=False):
            if source.has(old_seed):
                seed.assign(source.value(old_seed))
