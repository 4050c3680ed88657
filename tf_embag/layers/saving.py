"""A bag layer's entries in a `.keras` or weights file."""

from __future__ import annotations

import json
import warnings
from typing import Any

import numpy as np

from tf_embag._internals import (
    keras_files,
    keras_optimizers,
)
from tf_embag._weak import ByIdentity
from tf_embag.lookup.plan import Plan
from tf_embag.tables import keras_entries, optimizer_state
from tf_embag.tables.state import check_same_keys, form_of

ORDER = "order"
"""The entry that lists the trainable weights in the layer's order, if there are several."""
KEYS = "keys"
"""The entry that says what each table's rows stand for: ids, hashes or `Keys`."""


def save(plan: Plan, entries: Any) -> None:
    plan.stores.save(entries)
    for weights in plan.position_weights.values():
        entries[weights.name] = weights
    if len(order := list(_trainable_weights(plan))) > 1:
        entries[ORDER] = _as_bytes(order)
    entries[KEYS] = _as_bytes({x.file_key: form_of(x.table)["keys"] for x in plan.stores.values()})


def load(layer_name: str, plan: Plan, entries: Any) -> None:
    """Loads everything or nothing; with `skip_mismatch=True`, every table that fits.

    What does not fit raises an error either way, which `skip_mismatch` turns into a warning.
    """
    saved = set(entries.keys()) - {ORDER, KEYS}
    if not saved:
        raise ValueError(_refusals.get(plan, entries) or _nothing_saved(layer_name))
    wanted = {key for store in plan.stores.values() for key in keras_entries.names(store)}
    wanted |= {weights.name for weights in plan.position_weights.values()}
    errors, tables, position_weights = [], [], []
    kinds = _from_bytes(entries[KEYS]) if KEYS in set(entries.keys()) else {}
    if saved != wanted:
        errors.append(
            f"The tables of layer '{layer_name}' do not match the file's. The layer needs "
            f"{len(wanted)} entries, {sorted(wanted)}, and the file has {len(saved)}, "
            f"{sorted(saved)}. Use the table names that were saved, or pass skip_mismatch=True to "
            "load the tables that match."
        )
    for name, store in plan.stores.items():
        if saved.issuperset(keras_entries.names(store)):
            try:
                keras_entries.check(store, entries)
                if store.file_key in kinds:
                    check_same_keys(store.table, kinds[store.file_key])
                tables.append(name)
            except ValueError as error:
                errors.append(str(error))
        store.skipped = name not in tables
    for weights in (one for one in plan.position_weights.values() if one.name in saved):
        if (shape := tuple(entries[weights.name].shape)) == tuple(weights.shape):
            position_weights.append(weights)
        else:
            errors.append(
                f"'{weights.name}' has the shape {weights.shape}, but the file holds {shape}. Give "
                "the feature the max_length that it was saved with."
            )
    if not errors or keras_files.skipping_mismatches():
        plan.stores.load(entries, tables)
        for weights in position_weights:
            weights.assign(entries[weights.name])
        _warn_if_state_is_misplaced(layer_name, plan, entries)
    else:
        errors.append("None of its tables was loaded.")
    if errors:
        _refusals.note(plan, entries, " ".join(errors))
        raise ValueError(" ".join(errors))


class _Refusals:
    """Why each layer last refused a file.

    Keras tries a failed layer again under each attribute that holds it, finds no entries there, and
    reports only the last error. It passes the same `entries` object for all of one file.
    """

    def __init__(self) -> None:
        self._by_file: ByIdentity[dict[int, str]] = ByIdentity()

    def get(self, plan: Plan, entries: Any) -> str | None:
        return (self._by_file.get(entries) or {}).get(id(plan))

    def note(self, plan: Plan, entries: Any, reason: str) -> None:
        if not isinstance(entries, dict):  # a user's plain dict cannot be weakly referenced
            self._by_file[entries] = (self._by_file.get(entries) or {}) | {id(plan): reason}


_refusals = _Refusals()


def _as_bytes(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _from_bytes(entry: Any) -> Any:
    return json.loads(np.asarray(entry).tobytes())


def _nothing_saved(layer_name: str) -> str:
    return (
        f"The file has no tables where Keras looks for those of layer '{layer_name}'. Either it "
        "was saved from a model with other layers, or several nested models share this layer, and "
        "Keras has made a copy for each of them while loading. In that case, build the model in "
        "code and call model.load_weights(path)."
    )


def _trainable_weights(plan: Plan) -> dict[str, Any]:
    tables = {x.file_key: one for x in plan.stores.values() for one in x.weights[:1] if x.trainable}
    return tables | {one.name: one for one in plan.position_weights.values()}


def _warn_if_state_is_misplaced(layer_name: str, plan: Plan, entries: Any) -> None:
    """Keras's own optimizers load their state by position, and offer no way to change that."""
    optimizer, weights = keras_files.optimizer_being_loaded(), _trainable_weights(plan)
    if optimizer is None or ORDER not in set(entries.keys()):
        return
    order = _from_bytes(entries[ORDER])
    for saved, (name, weight) in zip(order, weights.items(), strict=False):
        own = None if saved == name else optimizer_state.optimizer_of(weight, optimizer)
        if own is None or isinstance(own, keras_optimizers.OptimizerHooks):
            continue
        if optimizer_state.slots_of([weight], own):
            warnings.warn(
                f"Layer '{layer_name}' was saved with the order {order} and now has "
                f"{list(weights)}. The tables are loaded by name, but Keras's {type(own).__name__} "
                "loads its state by position, so it may now belong to the wrong tables. Declare "
                "the features in the saved order, use an optimizer from tf_embag.optimizers, or "
                "save with tf_embag.checkpoint.",
                stacklevel=2,
            )
            return
