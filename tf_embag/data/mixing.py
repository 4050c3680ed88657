"""Reads several pieces at once on other threads, in an order that doesn't depend on their speed."""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tf_embag.data import shutdown
from tf_embag.data.records import Records

MOST_OPEN_PIECES = 8


class Progress(NamedTuple):
    """How far a `Mixer` has come."""

    started: int = 0  # how many pieces
    open: Sequence[Sequence[int]] = ()  # the unfinished ones, each with its number of rows taken


class Mixer:
    """Takes rows from `width` open pieces in turn or, without `mixes`, one piece after another."""

    def __init__(
        self,
        read: Callable[[int], Iterator[Records]],
        order: Sequence[int],
        width: int,
        mixes: bool,
        progress: Progress,
    ) -> None:
        self._read, self._order, self._width, self._mixes = read, order, width, mixes
        self._started = progress.started
        self._open = deque(_OpenPiece(piece, read(piece), taken) for piece, taken in progress.open)

    def progress(self) -> Progress:
        return Progress(self._started, [(one.piece, one.taken) for one in self._open])

    def take(self, rows: int, nbytes: int) -> tuple[int, Records] | None:
        """A piece's number and at least one of its records, within the limits. None at the end."""
        while True:
            while len(self._open) < self._width and self._started < len(self._order):
                piece = self._order[self._started]
                self._open.append(_OpenPiece(piece, self._read(piece), 0))
                self._started += 1
            if not self._open:
                return None
            first = self._open[0]
            if (records := first.take(rows, nbytes)) is not None:
                self._open.rotate(-self._mixes)
                return first.piece, records
            self._open.popleft()


class _OpenPiece:
    """Always has its next part on the way."""

    def __init__(self, piece: int, parts: Iterator[Records], taken: int) -> None:
        self.piece, self.taken = piece, taken
        self._parts = _after(parts, taken)
        self._held: Records | None = None
        self._next = _read_ahead(self._parts)

    def take(self, rows: int, nbytes: int) -> Records | None:
        shutdown.check_running()
        held = self._held
        if held is None:
            if (held := self._next()) is None:
                return None
            self._next = _read_ahead(self._parts)
        fitting = int(np.searchsorted(held.offsets, held.offsets[0] + nbytes, "right")) - 1
        count = max(1, min(rows, fitting))
        self._held = held.slice(count, len(held)) if count < len(held) else None
        self.taken += count
        return held.slice(0, count)


def _after(parts: Iterator[Records], rows: int) -> Iterator[Records]:
    for part in parts:
        if rows < len(part):
            yield part.slice(rows, len(part))
        rows = max(0, rows - len(part))


def _read_ahead(parts: Iterator[Records]) -> Callable[[], Records | None]:
    read = functools.partial(next, parts, None)
    try:
        return _threads().submit(read).result
    except RuntimeError:  # Python's thread pools take no work in an exit handler
        return read


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_OPEN_PIECES), "tf_embag.dataset")
