"""Fills a new model from an earlier one."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from tf_embag._internals import (
    keras_layers,
)
from tf_embag.layers import inventory
from tf_embag.retraining import earlier_model, layer_weights
from tf_embag.retraining.embedding_store import EmbeddingStore
from tf_embag.retraining.renumbering import Renumbering, TablePair
from tf_embag.retraining.state_moves import StateMove
from tf_embag.retraining.table_moves import TableMove
from tf_embag.retraining.weight_moves import WeightMove
from tf_embag.retraining.wiring import Wiring, is_unnamed
from tf_embag.tables.optimizer_state import built_optimizer
from tf_embag.tables.store import Store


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

    Tables are matched by name, also with a Keras `Embedding`. A longer table keeps its old rows, a
    table with `Keys` keeps as many keys as fit, and rows follow their tokens when a vocabulary in
    the model has changed. Other layers are matched as `load_weights` matches them, and the rows of
    a kernel follow the features that they read. If both models are compiled with the same kind of
    optimizer, its state and step count are copied too. Tables are copied a block at a time.

    ```python
    today = build_model(items=120_000)
    today.compile(optimizer=tf_embag.optimizers.Adagrad(0.05), loss="mse")
    report = tf_embag.warm_start(today, "yesterday.keras")
    ```

    Args:
        model: The new model. It must be built.
        source: The earlier model, or the path of its `.keras` file.
        remap: For each table whose rows you have renumbered yourself, the old row of each new row,
            or -1 for a row that is new. Rows past the end of the vector are new too.
        custom_objects: As for `keras.saving.load_model`. The classes of `model`'s own layers are
            known without it.

    Raises:
        ValueError: A table has another width, would lose rows, or needs a `remap`. Nothing has
            been written then.
    """
    inventory.check_built(model, "model")
    if not isinstance(remap, Mapping | None):
        raise TypeError(f"remap must be a dict by table name; got a {type(remap).__name__}.")
    if not tf.executing_eagerly():
        raise ValueError("warm_start cannot run within a tf.function.")
    report = WarmStartReport()
    with earlier_model.opened(source, model, custom_objects) as old:
        ours, theirs = Wiring(model), Wiring(old.model)
        tables, left_fresh = _match_tables(ours, theirs, old, dict(remap or {}), report)
        weights, fresh_weights = _match_weights(ours, theirs, report)
        state = StateMove(built_optimizer(model), getattr(old.model, "optimizer", None), old)
        for table in tables:
            table.copy_table()
        for weight in weights:
            weight.copy(weight.new, old.value(weight.old))
        for layer in inventory.layers_of(model):
            layer_weights.finish_loading(layer)
        state.start_averages()
        for table in tables:
            if state.copy(table.new.weights, table.old.weights, table):
                report.optimizer_state.append(_reported(table.name, table.new))
        for weight in weights:
            if state.copy([weight.new], [weight.old], weight):
                report.optimizer_state.append(weight.new.path)
        state.finish()
        _copy_seeds(ours, theirs, old)
    if left_fresh := left_fresh + fresh_weights:
        warnings.warn(
            f"The source has no weights of the same shape for {left_fresh}, or none that read the "
            "same features, so they keep their initial values. The model needs training before it "
            "predicts as the source did.",
            stacklevel=2,
        )
    return report


def _match_tables(
    ours: Wiring,
    theirs: Wiring,
    source: earlier_model.EarlierModel,
    remap: dict[str, Any],
    report: WarmStartReport,
) -> tuple[list[TableMove], list[str]]:
    """The moves, and the weights of the Keras `Embedding` layers that have none."""
    matches = _pair_tables(ours, theirs)
    pairs = [TablePair(name, x, y, source.table(y).shape[0]) for name, x, y in matches if y]
    if unknown := [name for name in remap if name not in {pair.name for pair in pairs}]:
        both = [pair.name for pair in pairs]
        raise ValueError(f"remap names {unknown}, but the tables that both models have are {both}.")
    renumbering, moves, copied = Renumbering(ours, theirs, pairs, remap), [], set()
    for pair in pairs:
        name, new, old, _ = pair
        rows = remap[name] if remap.get(name) is not None else renumbering.remap(pair)
        if new is old and rows is not None:
            raise ValueError(
                f"Both models share table '{name}', which cannot be remapped in place."
            )
        if not _is_misfit_of_keras(pair, rows):
            moves += [] if new is old else [TableMove(name, new, old, source, rows)]
            copied.add(new)
    for name, new, _ in matches:
        (report.copied if new in copied else report.fresh).append(_reported(name, new))
    taken = {pair.old for pair in pairs}
    old_tables = (*theirs.tables.values(), *theirs.embeddings.values())
    report.dropped += [_reported(x.table.name, x) for x in old_tables if x not in taken]
    return moves, [x.weights[0].path for x in ours.embeddings.values() if x not in copied]


def _pair_tables(ours: Wiring, theirs: Wiring) -> list[tuple[str, Store, Store | None]]:
    """Each new table with the name that its user knows, and the old one if there is any."""
    new, old = _tables_by_name(ours), _tables_by_name(theirs)
    matches = {store: old.get(name) for name, store in new.items()}
    for path, layer in ours.layers.items():  # without a name, an Embedding goes by its place
        in_its_place = theirs.layers.get(path)
        earlier = theirs.embeddings.get(in_its_place)
        if (own := ours.embeddings.get(layer)) and not matches.get(own):
            is_replaced = earlier and not (is_unnamed(layer) or is_unnamed(in_its_place))
            matches[own] = None if is_replaced or earlier in matches.values() else earlier
    # An unnamed layer is known to its user by the name that Keras gave it.
    clashing = {x: name for name, x in new.items() if x.table.name in new.keys() - {name}}
    return [(clashing.get(x, x.table.name), x, matches[x]) for x in matches]


def _tables_by_name(wiring: Wiring) -> dict[str, Store]:
    named = ((x.name, store) for x, store in wiring.embeddings.items() if not is_unnamed(x))
    return inventory.numbered([*wiring.tables.items(), *named])


def _is_misfit_of_keras(pair: TablePair, remap: Any) -> bool:
    """Between two of Keras's layers, another shape is no error, as for any other weight."""
    new, old = pair.new.table, pair.old.table
    misfit = new.output_dim != old.output_dim or (remap is None and new.input_dim < old.input_dim)
    return misfit and isinstance(pair.new, EmbeddingStore) and isinstance(pair.old, EmbeddingStore)


def _reported(name: str, table: Store) -> str:
    return table.weights[0].path if isinstance(table, EmbeddingStore) else name


def _match_weights(
    ours: Wiring, theirs: Wiring, report: WarmStartReport
) -> tuple[list[WeightMove], list[str]]:
    """The moves, and the weights that have none."""
    new, old = _weights_by_place(ours), _weights_by_place(theirs)
    moves, left_fresh = [], []
    for place, weight in new.items():
        if place in old and (move := WeightMove.between(weight, old[place], ours, theirs)):
            moves.append(move)
            report.copied.append(weight.path)
        else:
            left_fresh.append(weight.path)
    report.fresh += left_fresh
    report.dropped += [weight.path for place, weight in old.items() if place not in new]
    return moves, left_fresh


def _weights_by_place(wiring: Wiring) -> dict[Any, Any]:
    weights: dict[Any, Any] = dict(inventory.position_weights_of(wiring.layers[""]))
    for path, layer in wiring.layers.items():
        own = [] if layer in wiring.embeddings else inventory.other_weights(layer)
        weights |= {(path, i): weight for i, weight in enumerate(own)}
    return weights


def _copy_seeds(ours: Wiring, theirs: Wiring, source: earlier_model.EarlierModel) -> None:
    """So that dropout goes on where it was. A file holds no seeds."""
    for path, layer in ours.layers.items():
        old_seeds = keras_layers.own_seeds(theirs.layers[path]) if path in theirs.layers else []
        for seed, old_seed in zip(keras_layers.own_seeds(layer), old_seeds, strict=False):
            if source.has(old_seed):
                seed.assign(source.value(old_seed))
