"""How a key map lies in its variables, and how to build them. cc/core/key_*.h define the same."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tf_embag.ids.id_tensor import IdTensor
from tf_embag.ids.limits import NO_ID
from tf_embag.ids.places import Window
from tf_embag.keys.hashing import mix, top_bits

# An entry is a key, and a word of 32 bits of its last step, 2 of its row's state, and 30 of count.
FREE, HELD, FRESH, IN_TRANSIT = range(4)
# Places in `control`.
VERSION = 0
COUNTERS = ("steps", "held", "admitted", "evicted", "removed", "missed")
FIRST_COUNTER = 2
_HEADER_WORDS = FIRST_COUNTER + len(COUNTERS) + 256
CLOSED, MOST_LOOKUPS = _HEADER_WORDS - 3, _HEADER_WORDS - 1
# A bucket of the index is 7 tags and a zero, then 7 rows and the number of keys that passed it.
SLOTS = 7
LINE_WORDS = 16
_ROWS_PER_BUCKET = 4  # one key in fifty then lies beyond its own bucket


class MapVariables(NamedTuple):
    """The map of a table, or of one shard. All but `entries` and `waiting` can be rebuilt."""

    entries: Any  # int64 [rows, 2]
    versions: Any  # int32 [rows]: the map's version when each row last changed hands
    control: Any  # int64: the counters, and the sets of free rows, fresh rows and rows in transit
    buckets: Any  # int32 [buckets, 16]
    waiting: Any  # int32 [blocks, 16]: the counts of keys that have no row yet


@dataclass(frozen=True, eq=False)
class KeyedTable:
    """What the backends need to know to turn a table's keys into its rows."""

    map: MapVariables | None  # without one, every key is hashed
    hashed_rows: int = 0  # keys without a row are hashed to this many first rows, or left out
    padding: int = NO_ID  # a key that is left out
    evict: str | None = None
    min_count: int = 1
    waiting_blocks: int = 0  # over all shards
    waiting: Any = None  # the counts, which only a call that admits takes in place of the map's


class KeyFeature(NamedTuple):
    name: str
    keys: IdTensor
    column: int | None  # in a joined batch
    table: int
    window: Window | None = None


def states_of(entries: np.ndarray) -> np.ndarray:
    return (entries[:, 1] >> 32) & 3


def have_keys(entries: np.ndarray) -> np.ndarray:
    return np.isin(states_of(entries), (HELD, FRESH))


def counts_of(entries: np.ndarray) -> np.ndarray:
    return top_bits(entries[:, 1], 30)


def build_entries(keys: np.ndarray, last_step: int, counts: Any) -> np.ndarray:
    """The entries of keys whose rows need no reset before their next update."""
    words = np.asarray(counts, np.int64) << 34 | HELD << 32 | last_step % 2**32
    return np.stack([keys, np.broadcast_to(words, keys.shape)], 1)


def ages_of(entries: np.ndarray, step: int) -> np.ndarray:
    """How many steps have ended since each entry's key was last used."""
    return (step - entries[:, 1]) & 0xFFFFFFFF


def bucket_count(rows: int) -> int:
    return rows // _ROWS_PER_BUCKET + 1


def home_bucket(hashes: Any, buckets: int) -> Any:
    return top_bits(top_bits(hashes, 32) * buckets, 32)


def build_buckets(entries: np.ndarray) -> np.ndarray:
    """The index of the entries' keys."""
    count = bucket_count(len(entries))
    buckets, filled = np.zeros((count, LINE_WORDS), np.int32), np.zeros(count, np.int64)
    rows = np.flatnonzero(have_keys(entries))
    hashes = mix(entries[rows, 0])
    at = home_bucket(hashes, count)
    while len(rows):  # each round places the keys that fit, and sends the rest one bucket on
        order = np.argsort(at)
        rows, hashes, at = rows[order], hashes[order], at[order]
        slot = filled[at] + np.arange(len(at)) - np.searchsorted(at, at)
        fits = slot < SLOTS
        buckets[at[fits], slot[fits]] = (hashes[fits] | 1).astype(np.int32)
        buckets[at[fits], SLOTS + 1 + slot[fits]] = rows[fits].astype(np.int32)
        np.add.at(filled, at[fits], 1)
        np.add.at(buckets[:, -1], at[~fits], 1)
        rows, hashes, at = rows[~fits], hashes[~fits], (at[~fits] + 1) % count
    return buckets


def build_control(states: np.ndarray, shared_rows: int, version: int = 0) -> np.ndarray:
    """`control` for rows in these states. The first `shared_rows` are never given to a key."""
    header = np.zeros(_HEADER_WORDS, np.int64)
    header[VERSION] = version
    header[FIRST_COUNTER + COUNTERS.index("held")] = np.isin(states, (HELD, FRESH)).sum()
    free = states == FREE
    free[:shared_rows] = False
    parts = [header]
    for members in (free, states == FRESH, states == IN_TRANSIT):
        bits = _words(members)
        parts += [bits, _words(bits != 0)]
    return np.concatenate(parts)


def _words(bits: np.ndarray) -> np.ndarray:
    packed = np.packbits(bits, bitorder="little")
    return np.pad(packed, (0, -len(packed) % 8)).view(np.int64)
