"""Which keys a table holds, and in which rows."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_embag._arguments import check_choice, check_count
from tf_embag.backends import library
from tf_embag.backends.choice import is_native
from tf_embag.distribute import row_access
from tf_embag.ids.conversion import map_values, values_of
from tf_embag.ids.id_tensor import IdTensor
from tf_embag.ids.limits import NO_ID
from tf_embag.keys import editing, layout, map_state
from tf_embag.keys import ops as native
from tf_embag.keys import stock_search as portable
from tf_embag.keys.encoding import encode_keys
from tf_embag.keys.hashing import spread
from tf_embag.keys.keyed_rows import KeyedRows
from tf_embag.keys.layout import COUNTERS, KeyedTable, KeyFeature, MapVariables
from tf_embag.keys.map_state import MapState
from tf_embag.keys.settings import Keys

_COUNTER_PLACES = np.arange(len(COUNTERS)) + layout.FIRST_COUNTER


class MapShard(NamedTuple):
    """The map of one shard's rows, which it numbers from 0."""

    variables: MapVariables  # with an empty `waiting`, so that no export holds the counts
    waiting: Any
    samples: Any  # [n, width], from which new rows take their values
    rows: range  # in the table

    def on_device(self) -> Any:
        """A scope that places ops with the map."""
        return tf.device(self.variables.entries.device)


class KeyMap:
    """The keys that a table with `Keys` holds. A layer has it as `key_map`.

    `len(key_map)` is their number, and `key in key_map` asks for one. Other threads may train or
    read the table meanwhile.

    ```python
    layer = tf_embag.layers.EmbeddingBag(1000, 8, keys=tf_embag.Keys())
    layer(tf.constant([["ann", "bo"]]), training=True)
    layer.key_map.contains(["ann", "cy"])  # [True, False]
    layer.key_map.remove(["ann"])
    ```
    """

    def __init__(
        self,
        reading: Mapping[str, Any],
        settings: Keys,
        training: Mapping[str, Any] | None = None,
        rows: KeyedRows | None = None,
    ) -> None:
        self._variables, self._rows = dict(reading), rows
        self.settings, self.shared_rows = settings, settings.oov_buckets
        self._editing = threading.Lock()
        self.shards: list[MapShard] = []
        both = {**reading, **(training or {})}
        while f"entries_{(i := len(self.shards))}" in reading:
            own = MapVariables(*(reading[f"{part}_{i}"] for part in MapVariables._fields))
            first = self.shards[-1].rows.stop if self.shards else 0
            places = range(first, first + own.entries.shape[0])
            self.shards.append(
                MapShard(own, both[f"waiting_{i}"], both.get(f"samples_{i}"), places)
            )
        self.waiting_blocks = map_state.waiting_blocks(settings, self.shards[-1].rows.stop)

    def __len__(self) -> int:
        return self.stats()["held"]

    def __contains__(self, key: Any) -> bool:
        return bool(self.contains([key])[0])

    def __repr__(self) -> str:
        return f"KeyMap({self.stats()})"

    @property
    def admitting(self) -> bool:
        """Whether training counts, admits and evicts keys. It is not saved with the table.

        Set it to False, and training goes on for the keys that have a row, also in steps that were
        traced before.
        """
        with tf.init_scope():
            return not tf.gather(self.shards[0].variables.control, layout.CLOSED).numpy()

    @admitting.setter
    def admitting(self, admitting: bool) -> None:
        check_choice("admitting", admitting, (True, False))
        if not tf.executing_eagerly():
            raise ValueError("admitting cannot be set within a tf.function: do it between steps.")
        self.set_control(layout.CLOSED, not admitting)

    def contains(self, keys: Any) -> Any:
        """Whether each key has a row of its own, as booleans in the form of `keys`."""
        return map_values(lambda values: self.find(values)[0] >= 0, encode_keys(keys))

    def items(self) -> tuple[np.ndarray, np.ndarray]:
        """The int64 keys that have a row, `[n]`, and their vectors, `[n, width]`, as arrays.

        A string's key is `encode_keys` of it. A quantized table gives float32 vectors.
        """
        return editing.items(self, self._between_steps("listed"))

    def assign(self, keys: Any, vectors: Any) -> None:
        """Gives each key a row at once, whatever `min_count` is, with fresh optimizer state.

        In a full table they evict other keys as training would, but none that has been assigned
        or trained on since the last update. Call it between training steps.

        Args:
            keys: A vector of distinct strings or integers.
            vectors: Their values, `[len(keys), width]`.

        Raises:
            ValueError: The keys cannot all fit. Nothing has changed then.
        """
        editing.assign(self, self._between_steps("assigned"), keys, vectors)

    def remove(self, keys: Any) -> int:
        """Frees the keys' rows, and wipes their values and optimizer state. Returns how many."""
        flat = tf.reshape(values_of(encode_keys(keys)), [-1])
        return self._remove(library.ops().embag_unlink_keys, self.divide(flat)[0])

    def remove_idle(self, steps: int) -> int:
        """Removes the keys that none of the last `steps` steps has used. Returns how many.

        A step is one update of the table by its optimizer.
        """
        steps = check_count("steps", steps, 0, 2**63 - 1)
        return self._remove(library.ops().embag_unlink_idle_keys, [steps] * len(self.shards))

    def stats(self) -> dict[str, int]:
        """What the table holds, and totals over all its training.

        Returns:
            `held` is the number of keys, and `capacity` the most there can be. `admitted`,
            `evicted` and `removed` count rows given and taken. `missed` counts each use, in
            training, of a key that had no row and got none. `steps` counts the updates.
        """
        counters = [tf.gather(shard.variables.control, _COUNTER_PLACES) for shard in self.shards]
        stats = dict(zip(COUNTERS, _totals(counters).tolist(), strict=True))
        return stats | {"capacity": self.shards[-1].rows.stop - self.shared_rows}

    # The rest is for the package's own use.

    @classmethod
    def from_variables(cls, variables: Mapping[str, Any]) -> KeyMap:
        # For a loaded export, which only `apply_changes` writes to.
        return cls(variables, Keys())

    def variables(self) -> dict[str, Any]:
        # Those that lookups read, which are all that an export holds.
        return dict(self._variables)

    def divide(self, keys: tf.Tensor) -> tuple[list[tf.Tensor], Callable[[list[Any]], tf.Tensor]]:
        # Each shard's part of a vector of keys, and a function from their rows to the table's.
        if len(self.shards) == 1:
            return [keys], lambda rows: rows[0]
        owners = tf.searchsorted(self._variables["bounds"], spread(keys), side="right")
        owners = tf.where(tf.equal(keys, NO_ID), 0, owners + 1)  # these go to no shard
        _, *parts = tf.dynamic_partition(keys, owners, len(self.shards) + 1)
        positions = tf.dynamic_partition(tf.range(tf.size(keys)), owners, len(self.shards) + 1)

        def join(rows: list[Any]) -> tf.Tensor:
            pairs = zip(rows, self.shards, strict=True)
            in_table = [tf.where(own < 0, own, own + shard.rows.start) for own, shard in pairs]
            return tf.dynamic_stitch(positions, [tf.gather(keys, positions[0]), *in_table])

        return parts, join

    def find(self, keys: tf.Tensor, as_of: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
        # The rows of a vector of keys, or NO_ID; and each shard's version, for a later `as_of`.
        parts, join = self.divide(keys)
        found = []
        for i, (shard, part) in enumerate(zip(self.shards, parts, strict=True)):
            earlier = None if as_of is None else as_of[i : i + 1]
            with shard.on_device():
                found.append(_find(shard.variables, part, earlier))
        return join([rows for rows, _ in found]), tf.concat([version for _, version in found], 0)

    def versions(self) -> tf.Tensor:
        return portable.versions([shard.variables for shard in self.shards])

    def version(self) -> np.ndarray:
        # Each shard's version and steps, for `changed_since`.
        places = [layout.VERSION, layout.FIRST_COUNTER]
        return np.array([tf.gather(shard.variables.control, places) for shard in self.shards])

    def changed_since(self, earlier: np.ndarray, used: bool = False) -> np.ndarray:
        # The rows that have changed hands and, with `used`, those whose keys training has used.
        changed = []
        for shard, (version, steps) in zip(self.shards, earlier, strict=True):
            last = np.asarray(shard.variables.versions.read_value_no_copy()).view(np.uint32)
            own = (last - np.uint32((version + 1) % 2**32)).view(np.int32) >= 0
            if used:
                entries = np.asarray(shard.variables.entries.read_value_no_copy())
                own |= layout.have_keys(entries) & ((entries[:, 1] - steps).astype("i4") >= 0)
            changed.append(shard.rows.start + np.flatnonzero(own))
        return np.concatenate(changed)

    def read_entries(self, rows: np.ndarray) -> np.ndarray:
        entries = np.zeros((len(rows), 2), np.int64)
        for shard, own in self._by_shard(rows):
            entries[own] = tf.gather(shard.variables.entries, rows[own] - shard.rows.start)
        return entries

    def write_entries(
        self, rows: np.ndarray, entries: np.ndarray, write_values: Callable[[], Any]
    ) -> None:
        # No reader finds a row that changes hands while `write_values` runs.
        old = self.read_entries(rows)
        had, has = layout.have_keys(old), layout.have_keys(entries)
        stays = had & has & (old[:, 0] == entries[:, 0])
        self.remove(np.concatenate([old[had & ~stays, 0], entries[has & ~stays, 0]]))
        write_values()
        for shard, own in self._by_shard(rows):
            with shard.on_device():
                library.ops().embag_place_keys(
                    *native.handles(shard.variables), rows[own] - shard.rows.start, entries[own]
                )

    def layout(self) -> dict[str, list[int]]:
        # Which rows and keys each shard has. Entries fit a map of that layout, or of one shard.
        return {"rows": [len(one.rows) for one in self.shards], "bounds": self.bounds().tolist()}

    def adopt_layout(self, layout: Mapping[str, list[int]]) -> None:
        # For a map with the same rows in each shard. Keys that would be in the wrong one must go.
        if len(self.shards) > 1 and layout["bounds"] != self.bounds().tolist():
            self.remove_all()
            self._variables["bounds"].assign(layout["bounds"])

    def remove_all(self) -> None:
        entries = self.read_entries(np.arange(self.shards[-1].rows.stop))
        self.remove(entries[layout.have_keys(entries), 0])

    def state(self, entries: bool = True, values: Sequence[MapVariables] = ()) -> MapState:
        # From the variables, or from a snapshot of their `values`.
        maps = values or [x.variables._replace(waiting=x.waiting) for x in self.shards]
        parts = [np.asarray(one.entries) for one in maps if entries]
        counters = _totals([tf.gather(one.control, _COUNTER_PLACES) for one in maps])
        waiting = [np.asarray(one.waiting) for one in maps]
        return MapState(
            np.concatenate(parts or [np.zeros((0, 2), np.int64)]),
            np.append(counters, self.shared_rows),
            map_state.join_waiting(waiting, self.bounds(), self.waiting_blocks),
            np.asarray(self.shards[0].samples),
        )

    def set_state(self, state: MapState) -> None:
        # All but the entries, and the number of keys that follows from them.
        self._set_counts(state)
        self.set_samples(state.samples)

    def set_samples(self, samples: np.ndarray) -> None:
        for shard in self.shards:
            if samples.shape == tuple(shard.samples.shape):  # or the initializer is another
                with shard.on_device():
                    shard.samples.assign(tf.cast(samples, shard.samples.dtype))

    def set_stats(self, stats: Mapping[str, int]) -> None:
        # Every shard counts the steps, and the first keeps the other totals. `held` follows from
        # the entries.
        for i, shard in enumerate(self.shards):
            own = {
                place: stats[name] if i == 0 or name == "steps" else 0
                for name, place in zip(COUNTERS, _COUNTER_PLACES, strict=True)
                if name != "held"
            }
            update = tf.IndexedSlices(np.array([*own.values()], np.int64), np.array([*own]))
            shard.variables.control.scatter_update(update)

    def set_control(self, place: int, value: int) -> None:
        for shard in self.shards:
            update = tf.IndexedSlices(np.array([value], np.int64), np.array([place]))
            shard.variables.control.scatter_update(update)

    def _set_counts(self, state: MapState) -> None:
        self.set_stats({name: state.counter(name) for name in COUNTERS})
        blocks = map_state.blocks_of_shards(self.bounds(), self.waiting_blocks)
        for shard, own in zip(self.shards, blocks, strict=True):
            waiting = np.zeros(shard.waiting.shape, np.int32)
            if len(state.waiting) == self.waiting_blocks > 0:
                waiting[own % len(waiting)] = state.waiting[own]
            shard.waiting.assign(waiting)

    def take_over(self, state: MapState, coming: Any = ()) -> np.ndarray:
        # Holds the keys of another table from now on. Returns the old row of each row, or -1.
        own_rows = [x.rows[max(self.shared_rows - x.rows.start, 0) :] for x in self.shards]
        remap, bounds = map_state.arrange(state, self.settings, own_rows, coming)
        entries = np.where(remap[:, None] < 0, 0, state.entries[remap])
        before, after = (np.count_nonzero(layout.have_keys(x)) for x in (state.entries, entries))
        self.rebuild(state.counting(evicted=before - after)._replace(entries=entries), bounds)
        return remap

    def rebuild(self, state: MapState, bounds: np.ndarray) -> None:
        # From a state whose keys are in the rows of the shards that these bounds give them.
        if len(self.shards) > 1:
            self._variables["bounds"].assign(bounds)
        for shard, (version, _) in zip(self.shards, self.version(), strict=True):
            entries, variables = state.entries[shard.rows.start : shard.rows.stop], shard.variables
            shared = max(self.shared_rows - shard.rows.start, 0)
            control = layout.build_control(layout.states_of(entries), shared, version + 1)
            settings = [layout.CLOSED, layout.MOST_LOOKUPS]
            control[settings] = tf.gather(variables.control, settings)
            variables.entries.assign(entries)
            variables.buckets.assign(layout.build_buckets(entries))
            variables.versions.assign(np.full(len(entries), version + 1).astype(np.int32))
            variables.control.assign(control)
        self._set_counts(state)

    def bounds(self) -> np.ndarray:
        return np.asarray(self._variables.get("bounds", ()), np.int64)

    def _between_steps(self, action: str) -> KeyedRows:
        if not tf.executing_eagerly():
            raise ValueError(f"Keys cannot be {action} within a tf.function: do it between steps.")
        assert self._rows is not None
        return self._rows

    def _by_shard(self, rows: np.ndarray) -> list[tuple[MapShard, np.ndarray]]:
        return [(one, (rows >= one.rows.start) & (rows < one.rows.stop)) for one in self.shards]

    def _remove(self, unlink: Callable[..., tf.Tensor], arguments: Sequence[Any]) -> int:
        if not tf.executing_eagerly():
            raise ValueError("Keys cannot be removed within a tf.function: do it between steps.")
        removed = 0
        for i, shard, argument in zip(itertools.count(), self.shards, arguments):
            handles = native.handles(shard.variables)
            with self._editing, shard.on_device():
                rows = unlink(*handles, argument)
                try:
                    if self._rows is not None:
                        row_access.write_each(self._rows.wiping(i, rows))
                finally:
                    library.ops().embag_release_rows(*handles, rows)
            removed += rows.shape[0]
        return removed


def _find(variables: MapVariables, keys: tf.Tensor, as_of: Any) -> tuple[tf.Tensor, tf.Tensor]:
    if not is_native("/CPU:0"):
        maps, owner = [variables], tf.zeros_like(keys, tf.int32)
        with tf.control_dependencies([version := portable.versions(maps)]):
            rows = portable.find(maps, keys, owner)
        return rows if as_of is None else portable.unchanged(maps, rows, owner, as_of), version
    tensor = IdTensor(keys)
    rows, version = native.find([KeyedTable(variables)], [KeyFeature("", tensor, None, 0)], as_of)
    return rows[tensor], version


def _totals(counters: Sequence[Any]) -> np.ndarray:
    """The shards' counters as the table's. All shards take the same steps."""
    return np.append(np.max(counters, 0)[0], np.sum(counters, 0)[1:])
