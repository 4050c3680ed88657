"""A table's entries in a `.keras` or weights file."""

from __future__ import annotations

from typing import Any

import numpy as np

from tf_embag.keys.map_state import MapState
from tf_embag.tables.store import Store


def names(store: Store) -> list[str]:
    return [store.file_key, *(() if store.keys is None else _map_names(store))]


def save(store: Store, entries: Any) -> None:
    parts = store.state().rows.shards
    if store.keys is not None:
        snapshot = store.keys.files.snapshot(entries)
        parts = list(map(snapshot.of, parts))
        for name, values in zip(_map_names(store), snapshot.map_state(), strict=True):
            entries[name] = values
    entries[store.file_key] = parts[0] if len(parts) == 1 else np.concatenate(parts)


def check(store: Store, entries: Any) -> None:
    """Raises `ValueError` unless `load` can succeed."""
    saved = entries[store.file_key]
    if tuple(saved.shape) != store.shape or (saved.dtype == np.uint8) != bool(store.quantized):
        raise ValueError(
            f"Table '{store.table.name}' is {'uint8' if store.quantized else 'floats'} "
            f"{store.shape}, but the file holds {saved.dtype} {saved.shape}. Build the layer "
            "with the sizes, and the quantization, that it was saved with."
        )
    if store.keys is not None:
        store.keys.check_counters(read_map(entries, store).counters)
    elif _map_names(store)[0] in set(entries.keys()):
        raise ValueError(
            f"Table '{store.table.name}' was saved with keys=Keys(...), so its rows stand for "
            "other ids. Build it as it was saved."
        )


def load(store: Store, entries: Any) -> None:
    store.write(entries[store.file_key])
    if store.keys is not None:
        store.keys.files.restoration(entries).rows_are_loaded(read_map(entries, store))


def read_map(entries: Any, store: Store) -> MapState:
    return MapState(*(np.asarray(entries[name]) for name in _map_names(store)))


def _map_names(store: Store) -> list[str]:
    return [f"keys_{part}_of_{store.file_key}" for part in MapState._fields]
