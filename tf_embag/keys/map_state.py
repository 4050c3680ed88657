"""A key map as files hold it, free of shards, and how it is laid out over a table's shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_embag.keys import layout
from tf_embag.keys.hashing import spread, top_bits
from tf_embag.keys.layout import COUNTERS, LINE_WORDS
from tf_embag.keys.settings import Keys

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


class MapState(NamedTuple):
    entries: np.ndarray  # int64 [rows, 2], beside the table's rows; zeros for a row without a key
    counters: np.ndarray  # int64: layout.COUNTERS, and then the number of oov_buckets
    waiting: np.ndarray  # int32 [blocks, 16]: the counts of keys that have no row yet
    samples: np.ndarray  # [n, width], from which new rows take their values

    def arrays(self) -> dict[str, np.ndarray]:
        return self._asdict()

    def counter(self, name: str) -> int:
        return int(self.counters[(*COUNTERS, "oov_buckets").index(name)])

    def counting(self, **more: Any) -> MapState:
        """A copy in which the named counters are higher by these amounts."""
        added = [more.get(name, 0) for name in (*COUNTERS, "oov_buckets")]
        return self._replace(counters=self.counters + added)


def waiting_blocks(keys: Keys, rows: int) -> int:
    """Four cells for each row, and a million at least. A block is then hardly ever full."""
    return 0 if keys.min_count == 1 else max(rows // 4, 2**16)


def even_bounds(capacities: Sequence[int]) -> np.ndarray:
    """The `spread` at which each shard but the first begins, for shares in step with their rows."""
    total, ends = sum(capacities), np.cumsum(capacities[:-1]).tolist()
    return np.array([_LOWEST + 2**64 * end // total for end in ends], np.int64)


def arrange(
    state: MapState, keys: Keys, shard_rows: Sequence[range], coming: Any = ()
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of a table, the row of `state` that it takes over or -1; and the shards' bounds.

    `shard_rows` has the rows that each shard can give to keys. A key keeps its row where it can.
    The bounds also leave room for the keys that are `coming`.
    """
    capacities = list(map(len, shard_rows))
    old_rows = _survivors(state, keys.evict, sum(capacities))
    owners, bounds = np.zeros(len(old_rows), np.int64), even_bounds(capacities)
    if len(shard_rows) > 1:
        spreads = spread(state.entries[old_rows, 0])
        expected = np.append(spreads, spread(np.asarray(coming, np.int64)))
        bounds = _fitting_bounds(np.sort(expected), bounds, capacities)
        owners = np.searchsorted(bounds, spreads, side="right")
    remap = np.full(shard_rows[-1].stop, -1, np.int64)
    if state.counter("oov_buckets") == keys.oov_buckets:
        remap[: keys.oov_buckets] = np.arange(keys.oov_buckets)
    for shard, rows in enumerate(shard_rows):
        own = old_rows[owners == shard]
        stays = (own >= rows.start) & (own < rows.stop)
        remap[own[stays]] = own[stays]
        vacant = rows.start + np.flatnonzero(remap[rows.start : rows.stop] < 0)
        remap[vacant[: np.count_nonzero(~stays)]] = own[~stays]
    return remap, bounds


def bounds_between(spreads: Sequence[np.ndarray], near: np.ndarray) -> np.ndarray | None:
    """The bounds closest to `near` that give each shard its `spreads`, if there are any."""
    bounds = near.copy()
    for i in range(len(bounds)):
        lowest = max((int(x.max()) + 1 for x in spreads[: i + 1] if len(x)), default=_LOWEST)
        highest = min((int(x.min()) for x in spreads[i + 1 :] if len(x)), default=_HIGHEST)
        if lowest > highest:
            return None
        bounds[i] = min(max(int(near[i]), lowest), highest)
    return bounds


def best_first(state: MapState, rows: np.ndarray, evict: str | None) -> np.ndarray:
    """The rows, with those whose keys the policy would evict first at the end."""
    ranks = [layout.ages_of(state.entries[rows], state.counter("steps"))]
    if evict == "lfu":
        ranks.append(-layout.counts_of(state.entries[rows]))
    return rows[np.lexsort(ranks)]


def blocks_of_shards(bounds: np.ndarray, blocks: int) -> list[np.ndarray]:
    """The blocks of `waiting` that each shard's keys fall into. Neighbours share one."""
    ends = np.concatenate([[_LOWEST], bounds, [_HIGHEST]]).astype(np.int64)
    at = (top_bits(ends, 32) ^ 2**31) * blocks >> 32
    return [np.arange(at[i], min(at[i + 1] + 1, blocks)) for i in range(len(bounds) + 1)]


def join_waiting(parts: Sequence[np.ndarray], bounds: np.ndarray, blocks: int) -> np.ndarray:
    """The table's `waiting` from each shard's."""
    if len(parts) == 1 or not blocks:
        return parts[0]
    waiting = np.zeros((blocks, LINE_WORDS), np.int32)
    for part, own in zip(parts, blocks_of_shards(bounds, blocks), strict=True):
        shared = np.concatenate([waiting[own[0]], part[own[0] % len(part)]])
        waiting[own] = part[own % len(part)]
        waiting[own[0]] = _highest_counts(shared)
    return waiting


def _highest_counts(cells: np.ndarray) -> np.ndarray:
    """One block from the cells of two. Where both have a key, its higher count is found first."""
    distinct = np.unique(cells[cells != 0])
    kept = distinct[np.argsort(-(distinct & 0xFFFF), kind="stable")][:LINE_WORDS]
    return np.pad(kept, (0, LINE_WORDS - len(kept)))


def _survivors(state: MapState, evict: str | None, capacity: int) -> np.ndarray:
    """The rows of the keys that the policy keeps. Without eviction, those are the first rows."""
    rows = np.flatnonzero(layout.have_keys(state.entries))
    if len(rows) <= capacity or evict is None:
        return rows[:capacity]
    return np.sort(best_first(state, rows, evict)[:capacity])


def _fitting_bounds(spreads: np.ndarray, even: np.ndarray, capacities: list[int]) -> np.ndarray:
    """The even bounds, moved as little as lets every one of the sorted `spreads` have a row."""
    bounds, placed = even.copy(), 0
    for shard, bound in enumerate(even):
        wanted = int(np.searchsorted(spreads, bound))
        least = max(placed, len(spreads) - sum(capacities[shard + 1 :]))
        placed = min(max(wanted, least), placed + capacities[shard])
        if placed != wanted:
            bounds[shard] = spreads[placed] if placed < wanted else spreads[placed - 1] + 1
    return np.maximum.accumulate(bounds)
