"""The updates of a keyed table, each of which ends the step that a lookup began."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_embag._internals import tf_functions
from tf_embag.backends import library
from tf_embag.distribute import row_access
from tf_embag.keys import layout
from tf_embag.keys import ops as native
from tf_embag.keys.key_map import KeyMap
from tf_embag.keys.keyed_rows import KeyedRows

# Without an update, before the table takes it that something else is training it.
_MOST_LOOKUPS_IN_A_BATCH = 5_000


class Updates:
    def __init__(self, key_map: KeyMap, rows: KeyedRows) -> None:
        self.key_map, self.rows = key_map, rows
        # Whether some call of the layer trained: in each traced function that calls it, among the
        # eager calls since the last update (None without any), and ever.
        self._in_trace: weakref.WeakKeyDictionary[tf.Graph, bool] = weakref.WeakKeyDictionary()
        self._eagerly: bool | None = None
        self._ever = False
        self.taped = False  # whether the last call was recorded for a gradient
        # Where a lookup for a gradient has begun a step: in these functions, or eagerly.
        self._begun_in: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
        self._begun_eagerly = False

    def note_call(self, trains: bool, taped: bool) -> None:
        self._ever, self.taped = self._ever or trains, taped
        if graphs := tf_functions.enclosing_graphs():
            self._in_trace[graphs[-1]] = self._in_trace.get(graphs[-1]) or trains
        elif trains or taped:
            self._eagerly = self._eagerly or trains

    def note_step_begun(self) -> None:
        if graphs := tf_functions.enclosing_graphs():
            self._begun_in.add(graphs[-1])
        else:
            self._begun_eagerly = True

    def step_has_begun(self) -> bool:
        if graphs := tf_functions.enclosing_graphs():
            return graphs[-1] in self._begun_in
        return self._begun_eagerly

    def expect(self, batches: int) -> None:
        """A row optimizer has been built, which ends a step after this many batches."""
        with tf.init_scope():
            self.key_map.set_control(layout.MOST_LOOKUPS, batches * _MOST_LOOKUPS_IN_A_BATCH)

    def trainer(self) -> Any:
        """Workers that share a server each have a running step of their own."""
        return library.ops().embag_trainer(0) if self.rows.store.placement.served else 0

    def check_that_a_call_trained(self) -> None:
        if graphs := tf_functions.enclosing_graphs():
            trained = self._in_trace.get(graphs[-1])
        else:
            trained, self._eagerly, self._begun_eagerly = self._eagerly, None, False
        if not (self._ever if trained is None else trained) and self.key_map.admitting:
            raise ValueError(
                f"Table '{self.rows.store.table.name}' is being trained, but its layer was not "
                "called with training=True, so it would admit no keys. Pass training=True, or give "
                "your model's call method a `training` argument for fit to set."
            )


@contextlib.contextmanager
def ending_steps(shards: Sequence[tuple[Updates, int]]) -> Iterator[None]:
    """Goes around an update of these shards of keyed tables. Maps on one device share their ops."""
    by_device: dict[str, list[tuple[Updates, int]]] = {}
    for updates, shard in shards:
        updates.check_that_a_call_trained()
        device = updates.key_map.shards[shard].variables.entries.device
        by_device.setdefault(device, []).append((updates, shard))
    with contextlib.ExitStack() as stack:
        for own in by_device.values():
            stack.enter_context(_ending_steps_on_device(own))
        yield


@contextlib.contextmanager
def _ending_steps_on_device(shards: list[tuple[Updates, int]]) -> Iterator[None]:
    maps = [updates.key_map.shards[shard] for updates, shard in shards]
    handles, ops = native.handles(*(one.variables for one in maps)), library.ops()
    trainer = shards[0][0].trainer()
    with maps[0].on_device():
        fresh, abandoned, versions = ops.embag_begin_updates(handles, trainer, M=len(maps))
    resets, wipes = [], []
    for (updates, shard), new, old in zip(shards, fresh, abandoned, strict=True):
        resets += updates.rows.first_state(shard, new)
        wipes += updates.rows.wiping(shard, old)
    row_access.write_each(resets)
    yield
    wiped = row_access.write_each(wipes)
    with maps[0].on_device(), tf.control_dependencies(wiped):
        ops.embag_end_steps(handles, abandoned, versions, trainer)
