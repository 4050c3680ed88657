"""Reads a table's keys out, and puts given keys in, between training steps."""

from __future__ import annotations

from collections.abc import ValuesView
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tf_embag.backends import library
from tf_embag.distribute.rows import in_blocks
from tf_embag.ids.limits import NO_ID
from tf_embag.keys import layout, map_state
from tf_embag.keys.encoding import encode_keys
from tf_embag.keys.hashing import spread
from tf_embag.keys.keyed_rows import KeyedRows
from tf_embag.keys.map_state import MapState

if TYPE_CHECKING:
    from tf_embag.keys.key_map import KeyMap


def items(key_map: KeyMap, rows: KeyedRows) -> tuple[np.ndarray, np.ndarray]:
    version, entries = key_map.version(), key_map.state().entries
    held = np.flatnonzero(layout.have_keys(entries))
    vectors = rows.store.read_floats(held)
    # Another thread may have given some rows to other keys meanwhile.
    kept = ~np.isin(held, key_map.changed_since(version))
    return entries[held[kept], 0], vectors if kept.all() else vectors[kept]


def assign(key_map: KeyMap, rows: KeyedRows, given_keys: Any, given_vectors: Any) -> None:
    keys, vectors = _checked(rows, given_keys, given_vectors)
    library.ops()  # without it, nothing may change
    state, found = key_map.state(), _rows_of(key_map, keys)
    is_new, count = found < 0, key_map.settings.min_count
    counts = np.maximum(np.where(is_new, 0, layout.counts_of(state.entries[found])), count)
    _evict(key_map, state.entries[_victims(key_map, rows, state, found), 0])
    if (free := _free_rows(key_map, keys[is_new])) is None:
        _move_bounds(key_map, rows, keys[is_new])
        found, free = _rows_of(key_map, keys), _free_rows(key_map, keys[is_new])
    found[is_new] = free

    def write_values() -> None:
        table = rows.store.rows()
        for places in in_blocks(np.arange(len(found)), [table]):
            table.write(found[places], vectors[places])
        rows.forget(found)

    entries = layout.build_entries(keys, state.counter("steps"), counts)
    key_map.write_entries(found, entries, write_values)


def replace_keys(
    key_map: KeyMap, rows: KeyedRows, keys: np.ndarray, has_key: np.ndarray
) -> np.ndarray:
    """Makes `keys` those of the rows, and returns the rows whose key has changed."""
    state = key_map.state()
    had_key = layout.have_keys(state.entries)
    stays = had_key & has_key & (state.entries[:, 0] == keys)
    comes, goes = has_key & ~stays, had_key & ~stays
    if not len(changed := np.flatnonzero(comes | goes)):
        return changed
    spreads = [spread(keys[x.rows.start : x.rows.stop][has_key[x.rows]]) for x in key_map.shards]
    bounds = map_state.bounds_between(spreads, key_map.bounds())
    if bounds is None or len(np.unique(keys[has_key])) < np.count_nonzero(has_key):
        raise ValueError(
            f"These cannot be the keys of table '{rows.store.table.name}': some are repeated, or "
            "are in the rows of another shard. Pass them as get_weights gave them."
        )
    entries = np.where(stays[:, None], state.entries, 0)
    last_step = state.counter("steps") - 1
    entries[comes] = layout.build_entries(keys[comes], last_step, key_map.settings.min_count)
    state = state.counting(admitted=np.count_nonzero(comes), removed=np.count_nonzero(goes))
    key_map.rebuild(state._replace(entries=entries), bounds)
    return changed


def _checked(rows: KeyedRows, given_keys: Any, given_vectors: Any) -> tuple[np.ndarray, np.ndarray]:
    table = rows.store.table
    if rows.store.quantized:
        raise ValueError(
            f"Table '{table.name}' is quantized, so its keys can only be read and removed. Assign "
            "them before quantize."
        )
    if isinstance(given_keys, set | frozenset):
        raise ValueError(
            "keys is a set, which has no order to pair its keys with the vectors. Pass a list."
        )
    if isinstance(given_vectors, ValuesView):
        given_vectors = list(given_vectors)
    encoded, vectors = encode_keys(given_keys), np.asarray(given_vectors)
    if not isinstance(encoded, tf.Tensor) or encoded.shape.rank != 1:
        raise ValueError(f"keys must be a vector; got the shape {encoded.shape}.")
    keys = encoded.numpy()
    numbers = vectors.dtype.kind in "fiu" or vectors.dtype.name == "bfloat16"
    if not numbers or vectors.shape != (len(keys), table.output_dim):
        raise ValueError(
            f"Table '{table.name}' takes floats of shape {(len(keys), table.output_dim)} for these "
            f"keys; got {vectors.dtype} of shape {vectors.shape}."
        )
    if len(bad := np.flatnonzero(np.isin(keys, [NO_ID, table.left_out_key]))):
        raise ValueError(
            f"The key at position {bad[0]} is empty, NO_ID or the padding key of table "
            f"'{table.name}', which lookups leave out. Drop it, and its vector."
        )
    order = np.argsort(keys, kind="stable")
    if len(repeats := np.flatnonzero(keys[order[1:]] == keys[order[:-1]])):
        first, second = order[repeats[0] : repeats[0] + 2]
        raise ValueError(
            f"The keys at positions {first} and {second} are the same. Give each key one vector."
        )
    return keys, vectors


def _rows_of(key_map: KeyMap, keys: np.ndarray) -> np.ndarray:
    return np.maximum(key_map.find(tf.constant(keys))[0].numpy(), -1)


def _victims(key_map: KeyMap, rows: KeyedRows, state: MapState, found: np.ndarray) -> np.ndarray:
    """The rows to take from other keys. As in training, those of the running step are safe."""
    free = np.count_nonzero(layout.states_of(state.entries) == layout.FREE) - key_map.shared_rows
    wanted, evict = int(np.count_nonzero(found < 0)), key_map.settings.evict
    if wanted <= free:
        return np.zeros(0, np.int64)
    may_go = layout.have_keys(state.entries) & (evict is not None)
    may_go &= layout.ages_of(state.entries, state.counter("steps")) > 0
    may_go[found[found >= 0]] = False
    if wanted > (room := free + np.count_nonzero(may_go)):
        raise ValueError(
            f"Table '{rows.store.table.name}' has room for {room} more keys, and {wanted} of these "
            "are new, so nothing was assigned. Give it a larger input_dim, or remove keys first."
        )
    return map_state.best_first(state, np.flatnonzero(may_go), evict)[free - wanted :]


def _evict(key_map: KeyMap, keys: np.ndarray) -> None:
    if len(keys):
        before = key_map.stats()
        key_map.set_stats(before | {"evicted": before["evicted"] + key_map.remove(keys)})


def _free_rows(key_map: KeyMap, keys: np.ndarray) -> np.ndarray | None:
    """A free row for each key in its own shard, or None if some shard has too few."""
    is_free = layout.states_of(key_map.state().entries) == layout.FREE
    is_free[: key_map.shared_rows] = False
    owners = np.searchsorted(key_map.bounds(), spread(keys), side="right")
    chosen = np.zeros(len(keys), np.int64)
    for i, shard in enumerate(key_map.shards):
        free = shard.rows.start + np.flatnonzero(is_free[shard.rows.start : shard.rows.stop])
        if len(free) < (wanted := np.count_nonzero(owners == i)):
            return None
        chosen[owners == i] = free[:wanted]
    return chosen


def _move_bounds(key_map: KeyMap, rows: KeyedRows, coming: np.ndarray) -> None:
    """Divides the keys among the shards anew, so that the coming ones fit too."""
    old_rows = key_map.take_over(key_map.state(), coming)
    rows.move_values(old_rows)
    for optimizer in list(rows.slots):
        rows.move_slots(old_rows, optimizer)
    rows.store.changes.note_all()
