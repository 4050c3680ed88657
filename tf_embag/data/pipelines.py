"""The `tf.data` pipelines. A batch costs no Python, and an iterator's state is all in tensors."""

from __future__ import annotations

import json
import uuid
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tf_embag.data import shutdown
from tf_embag.data.mixing import Progress
from tf_embag.data.records import Records, new_bytes
from tf_embag.data.streaming import Position, Stream

Dataset: TypeAlias = tf.data.Dataset
_BATCHES_AHEAD = 2
_without_autograph = tf.autograph.experimental.do_not_convert


@dataclass(frozen=True)
class Batching:
    read: Callable[[tf.Tensor, tf.Tensor, tf.Tensor], Any]  # a batch from data, offsets and rows
    batch_size: int
    drop_remainder: bool
    seed: int | None  # None keeps the rows in order
    native: bool

    def from_memory(self, records: Records) -> Dataset:
        data = tf.constant(records.data if self.native else records.data.tobytes())
        offsets = tf.constant(records.offsets)

        def epoch(seed: tf.Tensor) -> Dataset:
            order = tf.range(len(records), dtype=tf.int64)
            if self.seed is not None:
                order = tf.random.experimental.stateless_shuffle(order, seed)
            return self._cut(order)

        rows = self._epoch_seed().flat_map(_without_autograph(epoch))
        return self._read(rows, len(records), lambda rows: self.read(data, offsets, rows))

    def from_files(self, stream: Stream, count: int | None, fingerprint: int) -> Dataset:
        cursors = _Cursors(stream, fingerprint, self.seed is not None, self.native)
        types = [tf.uint8, tf.uint8 if self.native else tf.string, tf.int64]

        def step(state: tf.Tensor, seed: tf.Tensor) -> Any:
            with tf.device("CPU"):
                state, data, offsets = tf.numpy_function(
                    cursors.step, [state, seed], types, stateful=False
                )
            data.set_shape([None] if self.native else [])
            return tf.ensure_shape(state, [None]), (data, tf.ensure_shape(offsets, [None]))

        def batches(data: tf.Tensor, offsets: tf.Tensor) -> Dataset:
            rows = self._cut(tf.range(tf.size(offsets, tf.int64) - 1))
            return rows.map(_without_autograph(lambda rows: (data, offsets, rows)))

        seeds = self._epoch_seed().flat_map(
            _without_autograph(lambda seed: Dataset.from_tensors(seed).repeat())
        )
        chunks = seeds.scan(tf.zeros([0], tf.uint8), _without_autograph(step))
        chunks = chunks.take_while(_without_autograph(lambda _, offsets: tf.size(offsets) > 1))
        # Older TensorFlows never free a numpy_function.
        weakref.finalize(chunks, stream.forget)
        return self._read(
            chunks.prefetch(1).flat_map(_without_autograph(batches)), count, self.read
        )

    def _read(self, batches: Dataset, rows: int | None, read: Callable[..., Any]) -> Dataset:
        if rows is not None:
            full, left = divmod(rows, self.batch_size)
            count = full + 1 if left and not self.drop_remainder else full
            batches = batches.apply(tf.data.experimental.assert_cardinality(count))
        # As the last stage, since each later one would add up the lengths of all the strings.
        return batches.map(_without_autograph(read), num_parallel_calls=_BATCHES_AHEAD)

    def _epoch_seed(self) -> Dataset:
        """One stateless seed, which is another for each iterator."""
        if self.seed is None:
            return Dataset.from_tensors(tf.zeros([2], tf.int64))
        seeds = Dataset.random(self.seed, rerandomize_each_iteration=True)
        return seeds.batch(2, drop_remainder=True).take(1)

    def _cut(self, order: tf.Tensor) -> Dataset:
        size, count = self.batch_size, tf.size(order, tf.int64)

        def batch(start: tf.Tensor) -> tf.Tensor:
            rows = order[start : start + size]
            rows.set_shape([size if self.drop_remainder else None])
            return rows

        end = count - count % size if self.drop_remainder else count
        return Dataset.range(0, end, size).map(_without_autograph(batch))


class _Cursors:
    """Gives the chunk that follows a state, which a checkpoint can hold.

    A state describes its position in full. It also has a ticket for the generator that is waiting
    there, without which the buffer is read again.
    """

    def __init__(self, stream: Stream, fingerprint: int, shuffles: bool, native: bool) -> None:
        self._stream, self._fingerprint = stream, fingerprint
        self._shuffles, self._native = shuffles, native
        self._waiting: dict[str, Iterator[tuple[Records, Position]]] = {}

    def step(self, state: np.ndarray, seed: np.ndarray) -> tuple[np.ndarray, Any, np.ndarray]:
        """The next state, and the chunk's data and offsets. At the end, the chunk is empty."""
        nothing = Records(np.zeros(0, np.uint8), np.zeros(1, np.int64))
        try:
            shutdown.check_running()
            chunks = self._chunks(state, int(seed[0]) << 32 | int(seed[1]))
            records, position = next(chunks, (nothing, None))
        except shutdown.ExitingError:
            records, position = nothing, None
        state = state.copy() if position is None else self._state(chunks, position)
        return state, records.data if self._native else _one_string(records.data), records.offsets

    def _chunks(self, state: np.ndarray, seed: int) -> Iterator[tuple[Records, Position]]:
        position = Position()
        if state.size:
            ticket, fingerprint, (buffer, progress, given) = json.loads(state.tobytes())
            if fingerprint != self._fingerprint:
                raise ValueError(
                    "This iterator was restored from one over other files, or with other "
                    "arguments to tf_embag.dataset. Make the dataset as before, or a new iterator."
                )
            if waiting := self._waiting.pop(ticket, None):
                return waiting
            position = Position(buffer, Progress(*progress), given)
        return self._stream.chunks(seed if self._shuffles else None, position)

    def _state(self, chunks: Iterator[tuple[Records, Position]], position: Position) -> np.ndarray:
        ticket = uuid.uuid4().hex
        text = json.dumps([ticket, self._fingerprint, position]).encode()
        # TensorFlow holds on to an aligned array in place of copying it. So the array
        # lives as long as the iterator is at this state, and the generator goes with it.
        state = new_bytes(len(text))
        state[:] = np.frombuffer(text, np.uint8)
        self._waiting[ticket] = chunks
        weakref.finalize(state, self._waiting.pop, ticket, None)
        return state


def _one_string(data: np.ndarray) -> np.ndarray:
    """As an object, since NumPy's own strings lose the zeros at their end."""
    return np.array(data.tobytes(), object)
