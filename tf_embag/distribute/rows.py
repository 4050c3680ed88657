"""Reads and writes chosen rows of a table or a slot, wherever it lies."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embag._internals import (
    keras_weights,
)
from tf_embag.distribute import devices, row_access

# The most that is held, or sent to a server, at once. From 32 MiB, malloc maps new pages each time.
BLOCK_BYTES = 30 * 2**20


class Rows:
    """An array, or a dataset in a file, whose first axis runs over a table's rows."""

    shards: Sequence[Any] = ()  # the variables that hold them, if any do

    def __init__(self, values: Any) -> None:
        self._values = values
        self.shape: tuple[int, ...] = tuple(values.shape)
        self.dtype = np.dtype(values.dtype)

    def read(self, rows: np.ndarray) -> np.ndarray:
        """`rows` are in order. A file reads all that lies between the first and the last."""
        return self._values[rows[0] : rows[-1] + 1][rows - rows[0]]

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        """`rows` are distinct."""
        self._values[rows] = values

    def flush(self) -> None:
        """Ends a series of writes."""

    def rows_in_a_block(self) -> int:
        return max(BLOCK_BYTES // (int(np.prod(self.shape[1:])) * self.dtype.itemsize), 1)


class VariableRows(Rows):
    """A variable, or a table's shards. A row is written at one instant, in every replica."""

    def __init__(
        self, shards: Sequence[Any], on_write: Callable[[np.ndarray], None] = lambda rows: None
    ) -> None:
        self._on_write = on_write
        self.shards = [keras_weights.unwrap(shard) for shard in shards]
        self._starts = np.cumsum([0, *(shard.shape[0] for shard in self.shards)])
        self.shape = (int(self._starts[-1]), *self.shards[0].shape[1:])
        self.dtype = np.dtype(self.shards[0].dtype.as_numpy_dtype)

    def read(self, rows: np.ndarray) -> np.ndarray:
        parts = [np.asarray(row_access.read_rows(x, own)) for x, own, _ in self._by_shard(rows)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        values = values.astype(self.dtype, copy=False)
        for shard, own, places in self._by_shard(rows):
            with devices.on_host_of(shard):
                row_access.write_rows([(shard, tf.constant(values[places]))], tf.constant(own))
        self._on_write(rows)

    def _by_shard(self, rows: np.ndarray) -> Iterator[tuple[Any, np.ndarray, Any]]:
        """Each shard that has some of `rows`, its numbers for them, and their places in `rows`."""
        if len(self.shards) == 1:
            yield self.shards[0], rows, slice(None)
            return
        for shard, start, stop in zip(self.shards, self._starts, self._starts[1:], strict=False):
            if len(places := np.flatnonzero((rows >= start) & (rows < stop))):
                yield shard, rows[places] - start, places


def in_blocks(rows: np.ndarray | None, arrays: Sequence[Rows]) -> Iterator[np.ndarray]:
    """`rows`, or with None all rows, in parts of which no array has more than a block."""
    step = min(array.rows_in_a_block() for array in arrays)
    count = arrays[0].shape[0] if rows is None else len(rows)
    for start in range(0, count, step):
        stop = min(start + step, count)
        yield np.arange(start, stop) if rows is None else rows[start:stop]
