"""Records which rows of a variable the two backends write.

The native kernels find a variable's bits themselves (cc/ops/watched_rows.h). A portable graph sets
flags in a variable of its own, which outside a cluster has a single flag until somebody watches.
Either way, a graph that was traced earlier reports to a watch that begins later.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embag._internals import (
    tf_gradients,
    tf_variables,
)
from tf_embag._weak import ByIdentity
from tf_embag.backends import library
from tf_embag.backends.choice import device_kind, is_native

# By handle, which is the same whichever of a strategy's wrappers the variable is reached through.
_marks: ByIdentity[weakref.ref[RowMarks]] = ByIdentity()


class RowMarks:
    """The rows of one variable, on one device, that have been written since the last `take`."""

    def __init__(self, variable: tf.Variable) -> None:
        self._variable, self.rows = variable, variable.shape[0]
        self.flags: tf.Variable | None = None  # made when the portable backend first needs it
        # A task of a cluster aborts when it is sent the handle of a variable of unknown length.
        self._resizes = tf.DeviceSpec.from_string(variable.device).job in (None, "localhost")
        # A GPU scatters booleans and integers by copying the whole variable to the host and back.
        self._type = tf.float16 if device_kind(variable.device) == "GPU" else tf.bool
        self._watched, self._native_watch, self._lock = False, None, threading.Lock()
        _marks[variable.handle] = weakref.ref(self)

    def watch(self, watched: bool) -> None:
        """Begins or ends the recording."""
        device = self._variable.device
        with self._lock, tf.init_scope(), tf.device(device):
            self._watched, self._native_watch = watched, None
            if watched and device_kind(device) == "CPU" and not library.PROBLEM:
                self._native_watch = library.ops().embag_watch_rows(self._variable.handle)
            if self.flags is not None:
                self.flags.assign(self._no_flags())

    def take(self) -> np.ndarray:
        """A bit for each row. Read the rows afterwards: a write is marked once it is done."""
        bits = np.zeros((self.rows + 7) // 8, np.uint8)
        with tf.device(self._variable.device):
            if self._native_watch is not None:
                bits |= library.ops().embag_take_changed_rows(self._native_watch).numpy()
            if self.flags is not None:
                rows = tf.where(tf.cast(self.flags.read_value(), tf.bool))[:, 0]
                self._set(rows, False)
                bits |= bits_of(rows.numpy(), self.rows)
        return bits

    def mark(self, rows: tf.Tensor) -> None:
        if tf.executing_eagerly() and not self._watched:
            return
        with self._lock, tf.init_scope(), tf.device(self._variable.device):
            if self.flags is None and self._resizes:
                self.flags = tf_variables.resizable_variable(self._no_flags())
            elif self.flags is None:
                self.flags = tf_variables.unmirrored_variable(self._no_flags(), "changed_rows")
        size = tf.raw_ops.VariableShape(
            input=tf_gradients.watched_handle(self.flags), out_type=tf.int64
        )[0]
        self._set(tf.minimum(tf.cast(rows, tf.int64), size - 1), True)

    def _set(self, rows: tf.Tensor, value: bool) -> None:
        assert self.flags is not None
        flag = tf.constant(self._type.as_numpy_dtype(value))
        tf.raw_ops.ResourceScatterUpdate(resource=self.flags.handle, indices=rows, updates=flag)

    def _no_flags(self) -> tf.Tensor:
        return tf.zeros([1 if self._resizes and not self._watched else self.rows], self._type)


def take_joined(shards: Sequence[RowMarks]) -> np.ndarray:
    """The bits of a table's shards as one array."""
    if len(shards) == 1:
        return shards[0].take()
    written = [np.unpackbits(one.take(), count=one.rows, bitorder="little") for one in shards]
    return np.packbits(np.concatenate(written), bitorder="little")


def bits_of(rows: np.ndarray, count: int) -> np.ndarray:
    """In the layout of cc/core/changed_rows.h."""
    chosen = np.zeros(count, bool)
    chosen[rows] = True
    return np.packbits(chosen, bitorder="little")


def rows_of(bits: np.ndarray) -> np.ndarray:
    if not bits.any():  # as on a server, which asks at every `apply_changes`
        return np.zeros(0, np.int64)
    return np.flatnonzero(np.unpackbits(bits, bitorder="little").view(bool))


def mark_written(variable: Any, rows: tf.Tensor, writes: Sequence[Any]) -> None:
    """For the portable backend, whose ops `writes` have written these rows of `variable`."""
    found = _marks.get(variable.handle)
    if found is not None and (marks := found()) is not None:
        with tf.control_dependencies([op for op in writes if op is not None]):
            marks.mark(rows)


def updates_are_marked(variable: Any) -> bool:
    """False where the GPU's kernels would update the variable, since they mark no rows."""
    device = variable.device
    return device_kind(device) != "GPU" or not is_native(device, variable.dtype.name)
