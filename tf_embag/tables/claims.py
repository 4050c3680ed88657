"""Whether row optimizers, which mark the rows that they write, are all that trains a table."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from tf_embag._internals import keras_weights, tf_functions


class _Trace(NamedTuple):
    """A traced function that may write any row whenever it runs, for as long as it lives."""

    graphs: list[weakref.ref[tf.Graph]]  # from the innermost function to the outermost
    claimable: bool  # a lookup, which a row optimizer's update in the same trace accounts for


class Claims:
    """Nothing reports what other optimizers write, so whatever is not claimed counts as written.

    A row optimizer claims a table when it is built for it. Each of its updates then claims one
    eager lookup that could be differentiated, or all such lookups of the function being traced.
    """

    def __init__(self) -> None:
        self.claimed = False
        self._eager_lookups = 0
        self._traces: list[_Trace] = []
        self._lapsed = False
        self._at_work, self._lock = 0, threading.Lock()

    @property
    def at_work(self) -> bool:
        return self._at_work > 0

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Goes around all that a row optimizer does with a gradient of the table."""
        graphs = tf_functions.enclosing_graphs()
        with self._lock:  # replicas and threads overlap
            self._at_work += 1
            if graphs:
                self._traces = [
                    x for x in self._traces if not (x.claimable and x.graphs[-1]() is graphs[-1])
                ]
            else:
                self._lapsed |= self._eager_lookups > 1
                self._eager_lookups = 0
        try:
            yield
        finally:
            with self._lock:
                self._at_work -= 1

    def note_lookup(self) -> None:
        """A lookup whose gradient some optimizer may apply."""
        if not self._note_trace(claimable=True):
            self._eager_lookups += 1

    def note_other_writer(self) -> None:
        """Something else writes the table, now or whenever the function being traced runs."""
        if not self._note_trace(claimable=False):
            self._lapsed = True

    def have_held(self) -> bool:
        """Whether the marks tell all that has been written since the last call."""
        with self._lock:
            held = not (self._lapsed or self._traces or self._eager_lookups)
            self._lapsed = False
            self._drop_dead_traces()
        return held and keras_weights.restores_are_reported()

    def _note_trace(self, claimable: bool) -> bool:
        if graphs := tf_functions.enclosing_graphs():
            with self._lock:
                self._lapsed |= self._drop_dead_traces()
                self._traces.append(_Trace(list(map(weakref.ref, graphs)), claimable))
        return bool(graphs)

    def _drop_dead_traces(self) -> bool:
        count = len(self._traces)
        self._traces = [x for x in self._traces if any(graph() is not None for graph in x.graphs)]
        return len(self._traces) < count
