"""A row optimizer's entries in a `.keras` or weights file."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tf_embag._internals import (
    keras_files,
)
from tf_embag.distribute import devices
from tf_embag.optimizers.weights import tables_among
from tf_embag.tables.optimizer_state import saved_state
from tf_embag.tables.store import Store, store_of

BY_NAME = "by_name"
"""An entry that marks our files. Those without it, such as Keras's optimizers', go by position."""


def variables_by_entry(optimizer: Any) -> dict[str, list[Any]]:
    """The shards that each entry of the file holds, joined into one array."""
    state = saved_state(optimizer)
    return {str(i): shards for i, shards in enumerate(state.by_position)} | state.by_name


def save(optimizer: Any, entries: Any) -> None:
    readers = [store.state_reader(entries, optimizer) for store in _stores(optimizer)]

    def read(values: Any) -> np.ndarray:
        for reader in readers:
            values = reader(values)
        return values.numpy()

    entries[BY_NAME] = np.ones((), np.uint8)
    for key, shards in variables_by_entry(optimizer).items():
        values = list(map(read, shards))
        entries[key] = values[0] if len(values) == 1 else np.concatenate(values)


def load(optimizer: Any, entries: Any) -> None:
    """Loads a file that has `BY_NAME`."""
    wanted, saved = variables_by_entry(optimizer), set(entries.keys()) - {BY_NAME}
    if _kinds(wanted) != _kinds(saved):
        # Keras does the same, in the same words, for a file with another number of variables.
        warnings.warn(
            f"Skipping variable loading for optimizer '{optimizer.name}', because the file holds "
            "the state of another kind of optimizer or of other weights, or because one of the "
            "two was not built. To resume training, compile the model as it was saved, and call "
            "optimizer.build(model.trainable_variables) before loading.",
            stacklevel=2,
        )
        return
    if missing := [key for key in wanted if key not in saved]:
        warnings.warn(
            f"The file has no state of optimizer '{optimizer.name}' for "
            f"{sorted({_weight(key) for key in missing})}, so that state stays as it is.",
            stacklevel=2,
        )
    loaded, errors, skipped = [], [], _slots_of_skipped_tables(optimizer)
    for key, shards in wanted.items():
        if key in missing or id(shards[0]) in skipped:
            continue
        values = entries[key]
        if values.shape == _joined_shape(shards):
            _assign(shards, values)
            loaded += shards
            continue
        errors.append(
            f"'{shards[0].name}' has the shape {_joined_shape(shards)}, but the file holds "
            f"{values.shape}."
        )
        if not keras_files.skipping_mismatches():
            break
    for store in _stores(optimizer):
        if {id(own[0]) for own in store.slots(optimizer).values()} <= set(map(id, loaded)):
            store.on_slots_loaded(entries, optimizer)
    if not errors:
        return
    problem = f"The state of optimizer '{optimizer.name}' does not fit: {' '.join(errors)}"
    if not keras_files.skipping_mismatches():
        raise ValueError(
            f"{problem} Build the model as it was saved, or pass skip_mismatch=True to load the "
            "rest."
        )
    # After an error, Keras would try again under another path, and report that it loaded nothing.
    warnings.warn(f"{problem} The rest of its state was loaded.", stacklevel=2)


def _stores(optimizer: Any) -> list[Store]:
    return list(dict.fromkeys(store for _, store in tables_among(optimizer.known_variables())))


def _slots_of_skipped_tables(optimizer: Any) -> set[int]:
    """Their state may fit all the same: row-wise state does, whatever the table's width."""
    weights = optimizer.known_variables() if keras_files.skipping_mismatches() else ()
    skipped = [one for one in weights if (store := store_of(one)) and store.skipped]
    return {id(slot) for one in skipped for slot in optimizer.slots_for(one).values()}


def _kinds(keys: Iterable[str]) -> set[str]:
    """The positions, and the names of the slots."""
    return {key.rpartition(".")[2] for key in keys}


def _weight(key: str) -> str:
    return key.partition(".")[2].rpartition(".")[0]


def _joined_shape(shards: Sequence[Any]) -> tuple[int, ...]:
    shape = tuple(shards[0].shape)
    return shape if len(shards) == 1 else (sum(x.shape[0] for x in shards), *shape[1:])


def _assign(shards: Sequence[Any], values: np.ndarray) -> None:
    ends = np.cumsum([shard.shape[0] for shard in shards[:-1]], dtype=np.int64)
    for shard, part in zip(shards, np.split(values, ends) if len(ends) else [values], strict=True):
        with devices.on_host_of(shard):
            shard.assign(part)
