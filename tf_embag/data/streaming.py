"""An epoch over files, as chunks of whole batches, which can start again from any chunk."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tf_embag.data.mixing import MOST_OPEN_PIECES, Mixer, Progress
from tf_embag.data.outputs import Output
from tf_embag.data.pieces import Piece, read_piece, reader_bytes, spread_order
from tf_embag.data.records import Records

# Each chunk costs a call of Python, and a checkpoint of an iterator holds up to three.
CHUNK_BYTES = 8 * 2**20
# For the pieces that are open at once, beside the buffer. At least two are.
READER_BYTES = 256 * 2**20
# A row in a buffer also has an offset, a place in the files and a place in the epoch.
_INDEX_BYTES = 24
_HALF_OF_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2


class Position(NamedTuple):
    """A place in an epoch."""

    buffer: int = 0
    progress: Progress = Progress()  # before that buffer was filled
    given: int = 0  # how many of its rows


@dataclass(frozen=True)
class Limits:
    batch_size: int
    buffer_bytes: int
    buffer_rows: int | None


class Stream:
    def __init__(
        self, pieces: list[Piece], outputs: Sequence[Output], limits: Limits, native: bool
    ) -> None:
        self._pieces, self._outputs, self._limits, self._native = pieces, outputs, limits, native
        fitting = READER_BYTES // max(1, reader_bytes(pieces, outputs))
        self._width = min(max(2, fitting), MOST_OPEN_PIECES)
        # If one buffer holds all the rows, they and their order in the files serve later epochs.
        self._whole: tuple[Records, np.ndarray] | None = None

    def forget(self) -> None:
        self._whole = None

    def chunks(self, seed: int | None, at: Position) -> Iterator[tuple[Records, Position]]:
        """The rest of an epoch, with the position after each chunk. No seed means no shuffle."""
        if seed is not None and (whole := self._whole):
            yield from self._chunks_of(whole[0], _shuffled(whole[1], seed, 0), at)
            return
        mixer = self._mixer(seed, at.progress)
        buffer = self._buffer(mixer, seed, at.buffer)
        while len(records := buffer.finish()):
            order = np.arange(len(records))
            if seed is not None and not at.buffer and buffer.holds_the_rest:
                order = buffer.order_in_files()
                self._whole = records, order
            if seed is not None:
                order = _shuffled(order, seed, at.buffer)
            following = Position(at.buffer + 1, mixer.progress())
            buffer = self._buffer(mixer, seed, following.buffer)
            for chunk, position in self._chunks_of(records, order, at):
                yield chunk, position
                if at.buffer:
                    buffer.fill(position.given / len(records))
            at = following
            del records, order

    def _mixer(self, seed: int | None, progress: Progress) -> Mixer:
        order: Sequence[int] = range(len(self._pieces))
        if seed is not None:
            order = spread_order(len(order), self._width, np.random.default_rng(seed)).tolist()

        def read(piece: int) -> Iterator[Records]:
            return read_piece(self._pieces[piece], self._outputs, self._native)

        return Mixer(read, order, self._width, seed is not None, progress)

    def _buffer(self, mixer: Mixer, seed: int | None, number: int) -> _Buffer:
        size, nbytes = self._limits.batch_size, self._limits.buffer_bytes
        rows = max(1, (self._limits.buffer_rows or 2**62) // size) * size
        if seed is None:
            return _Buffer(mixer, size, rows, min(nbytes, CHUNK_BYTES), 1)
        # The first has all the room, in case the data fits. A later one is filled during another.
        return _Buffer(mixer, size, rows, nbytes // 2 if number else nbytes, 2 * self._width)

    def _chunks_of(
        self, records: Records, order: np.ndarray, at: Position
    ) -> Iterator[tuple[Records, Position]]:
        size, row_bytes = self._limits.batch_size, records.nbytes / len(records) + _INDEX_BYTES
        step = math.ceil(CHUNK_BYTES / row_bytes / size) * size
        for start in range(at.given, len(records), step):
            rows = order[start : start + step]
            yield records.take(rows, self._native), at._replace(given=start + len(rows))


def _shuffled(order: np.ndarray, seed: int, buffer: int) -> np.ndarray:
    return np.random.default_rng([seed, buffer + 1]).permutation(order)


class _Buffer:
    """Takes records until it is full and holds whole batches, in at least `turns` turns."""

    def __init__(self, mixer: Mixer, batch_size: int, rows: int, nbytes: int, turns: int) -> None:
        self._mixer, self._batch_size, self._turns = mixer, batch_size, turns
        self._most_rows, self._most_bytes = rows, nbytes
        self._rows = self._bytes = 0
        self._data = np.empty(0, np.uint8)
        self._ends = [np.zeros(1, np.int64)]
        self._pieces: list[tuple[int, int]] = []  # of each turn, with its number of rows
        self._ended = False

    @property
    def holds_the_rest(self) -> bool:
        return self._ended and self._fullness() < 1

    def order_in_files(self) -> np.ndarray:
        pieces, counts = np.array(self._pieces).T
        starts, turns = counts.cumsum() - counts, np.argsort(pieces, kind="stable")
        return np.concatenate([np.arange(starts[t], starts[t] + counts[t]) for t in turns])

    def fill(self, fraction: float) -> None:
        while not self._ended and self._fullness() < fraction:
            self._take(min(-(-self._most_rows // self._turns), self._most_rows - self._rows))

    def finish(self) -> Records:
        self.fill(1)
        while not self._ended and self._rows % self._batch_size:
            self._take(-self._rows % self._batch_size)
        return Records(self._data[: self._bytes], np.concatenate(self._ends))

    def _fullness(self) -> float:
        used = self._bytes + _INDEX_BYTES * self._rows
        return max(used / self._most_bytes, self._rows / self._most_rows)

    def _take(self, rows: int) -> None:
        if (taken := self._mixer.take(rows, self._most_bytes // self._turns)) is None:
            self._ended = True
            return
        piece, records = taken
        start, stop = self._bytes, self._bytes + records.nbytes
        if stop > len(self._data):
            # The system provides no page until it is written, so spare room costs nothing.
            grown = np.empty(
                max(2 * stop, min(self._most_bytes * 9 // 8, _HALF_OF_MEMORY)), np.uint8
            )
            grown[:start] = self._data[:start]
            self._data = grown
        first = records.offsets[0]
        self._data[start:stop] = records.data[first : first + records.nbytes]
        self._ends.append(records.offsets[1:] + (start - first))
        self._pieces.append((piece, len(records)))
        self._rows, self._bytes = self._rows + len(records), stop
