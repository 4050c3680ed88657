"""Checks of data in stock ops. They raise eagerly and in graphs; under XLA nothing can."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from tf_embag import _gpu
from tf_embag._internals import tf_functions

_failing = ContextVar("failing", default=False)  # within what `unless` runs for bad data


def require(ok: tf.Tensor, message: str, details: Callable[[], dict[str, Any]] = dict) -> list[Any]:
    """Raises `message` unless `ok`, with each `{name}` in it filled from `details()`.

    Returns the ops that later work must wait for, to be given to `after`.
    """
    if tf_functions.tracing_for_xla() or (tf.executing_eagerly() and ok):
        return []
    if details is not dict and _gpu.is_target() and not _failing.get():
        return unless(ok, lambda: require(ok, message, details))
    pieces: list[Any] = [message]
    for name, value in details().items():
        pieces = [part for piece in pieces for part in _fill(piece, f"{{{name}}}", value)]
    if tf.executing_eagerly():
        text = "".join(str(p.numpy() if tf.is_tensor(p) else p) for p in pieces)
        raise tf.errors.InvalidArgumentError(None, None, text)
    # Formatting the message would take a string op, and XLA could no longer compile the graph.
    return [tf.raw_ops.Assert(condition=ok, data=pieces, summarize=256)]


def unless(ok: tf.Tensor, refuse: Callable[[], list[Any]]) -> list[Any]:
    """Runs the checks that `refuse` makes only if `ok` is false. Only `ok` has to leave a GPU."""

    def fail() -> tf.Tensor:
        token = _failing.set(True)
        try:
            with tf.device("CPU:0"):
                return after(refuse(), tf.constant(0))
        finally:
            _failing.reset(token)

    if tf.executing_eagerly():
        if not ok:
            fail()
        return []
    return [tf.cond(ok, lambda: tf.constant(0), fail)]


def require_none(bad: tf.Tensor, message: str, **values: tf.Tensor) -> list[Any]:
    """Raises if any of the vector `bad` holds; the first gives `{position}` and the `values`."""

    def details() -> dict[str, Any]:
        position = first_of(bad)
        return {"position": position} | {name: entry(x, position) for name, x in values.items()}

    return require(~tf.reduce_any(bad), message, details)


def first_of(flags: tf.Tensor) -> tf.Tensor:
    """For a message: the position of the first flag that is set, or else the one past the last."""
    return tf.argmax(tf.concat([tf.cast(flags, tf.int32), [1]], 0))


def entry(values: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
    """The entry at a position from `first_of`, or those at a vector of positions."""
    if position.shape.rank:
        return tf.gather(values, position)
    return tf.gather(tf.pad(values, [[0, 1]] + [[0, 0]] * (len(values.shape) - 1)), position)


def after(assertions: Sequence[Any], tensor: tf.Tensor) -> tf.Tensor:
    """`tensor`, once the assertions hold."""
    if not assertions:
        return tensor
    with tf.control_dependencies(assertions):
        return tf.identity(tensor)


def _fill(piece: Any, slot: str, value: Any) -> list[Any]:
    if not isinstance(piece, str) or slot not in piece:
        return [piece]
    before, _, rest = piece.partition(slot)
    return [before, value, rest] if tf.is_tensor(value) else [f"{before}{value}{rest}"]
