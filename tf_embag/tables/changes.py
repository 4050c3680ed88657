"""Which rows of a table have changed, for each reader that asks."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embag._internals import keras_optimizers
from tf_embag.backends.marks import RowMarks, bits_of, rows_of, take_joined
from tf_embag.distribute import replicas
from tf_embag.tables.claims import Claims


class Changes:
    """A store's record of its writers.

    The backends mark the rows that they write. Any other writer counts as a change of every row,
    and so does all training that no row optimizer has claimed.
    """

    def __init__(self, rows: int, claims: Claims, trainable: Callable[[], bool]) -> None:
        self.rows, self._claims, self._trainable = rows, claims, trainable
        self.assignments = 0  # how often the whole table has been overwritten
        self._marks: list[RowMarks] = []  # one for each shard; without them, every row has changed
        self._readers: weakref.WeakSet[ChangeReader] = weakref.WeakSet()
        self._watching = False
        # Step counters of optimizers whose traced steps may write any row, and their last values.
        self._counters: dict[int, tuple[Any, int | None]] = {}
        self.lock = threading.RLock()

    def follow(self, variables: Sequence[Any]) -> None:
        """Makes `variables` the table's shards."""
        with self.lock:
            self._watch(False)
            self._marks = []
            strategy = getattr(variables[0], "distribute_strategy", None)
            if not isinstance(strategy, tf.distribute.TPUStrategy):
                # Replicas make the same writes, so the first copy speaks for all.
                self._marks = [RowMarks(replicas.copies_of(one)[0]) for one in variables]
            self._watch(bool(self._readers))
        self.note_all()

    def reader(self, claimed: bool = True) -> ChangeReader:
        """Rows are recorded until the last reader is closed.

        With `claimed=False`, as for a server, a table that no optimizer has claimed counts as
        changed only after a sign of training.
        """
        reader = ChangeReader(self, claimed)
        with self.lock:
            self._readers.add(reader)
            self._watch(True)
        return reader

    def note_all(self) -> None:
        with self.lock:
            for reader in self._readers:
                reader.everything = True

    def note_rows(self, rows: np.ndarray) -> None:
        if self._readers:
            self._hand_out(bits_of(rows, self.rows))

    def note_unmarked_step(self, optimizer: Any) -> None:
        """`optimizer` takes a step that may write any row, now or whenever this trace is run."""
        if tf.executing_eagerly():
            self.note_all()
            return
        counter = keras_optimizers.step_counter(optimizer)
        with self.lock:
            self._counters.setdefault(id(counter), (counter, None))

    def note_assignment(self) -> None:
        self.assignments += 1
        self.note_all()
        if not (tf.executing_eagerly() or self._claims.at_work):
            self._claims.note_other_writer()

    def flags(self) -> list[tf.Variable]:
        """The variables in which portable graphs mark rows."""
        return [marks.flags for marks in self._marks if marks.flags is not None]

    def collect(self) -> None:
        """Hands every reader what has changed since the last call."""
        with self.lock:
            for key, (counter, last) in list(self._counters.items()):
                self._counters[key] = counter, (steps := int(counter.numpy()))
                if steps != last:
                    self.note_all()
            if self._marks:
                self._hand_out(take_joined(self._marks))
            if not (self._claims.have_held() and self._marks):
                self.note_all()
            elif self._trainable() and not self._claims.claimed:
                for reader in self._readers:
                    reader.everything |= reader.needs_claim

    def release(self, reader: ChangeReader) -> None:
        with self.lock:
            self._readers.discard(reader)
            self._watch(bool(self._readers))

    def _hand_out(self, bits: np.ndarray) -> None:
        with self.lock:
            for reader in self._readers:
                reader.add(bits)

    def _watch(self, watching: bool) -> None:
        if watching != self._watching:
            for marks in self._marks:
                marks.watch(watching)
            self._watching = watching


class ChangeReader:
    """One reader's view of a table's changes. At first, every row has changed."""

    def __init__(self, changes: Changes, needs_claim: bool) -> None:
        self._changes, self.needs_claim = changes, needs_claim
        self.everything = True
        self.bits: np.ndarray | None = None

    def take(self) -> np.ndarray | None:
        """The rows that have changed since the last call, in order, or None for all of them."""
        with self._changes.lock:
            self._changes.collect()
            everything, bits = self.everything, self.bits
            self.everything, self.bits = False, None
        return None if everything or bits is None else rows_of(bits)

    def put_back(self, rows: np.ndarray | None) -> None:
        """Undoes `take`, when the rows could not be saved."""
        with self._changes.lock:
            if rows is None:
                self.everything = True
            else:
                self.add(bits_of(rows, self._changes.rows))

    def add(self, bits: np.ndarray) -> None:
        self.bits = bits if self.bits is None else self.bits | bits

    def close(self) -> None:
        self._changes.release(self)
