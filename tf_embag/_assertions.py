"""Checks of data in stock ops. They raise eagerly and in graphs; under XLA nothing can."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_embag._internals import (
    tf_functions,
)


def require(ok: tf.Tensor, message: str, details: Callable[[], dict[str, Any]] = dict) -> list[Any]:
    """Raises `message` unless `ok`, with each `{name}` in it filled from `details()`.

    Returns the ops that later work must wait for, to be given to `after`.
    """
    if tf_functions.tracing_for_xla() or (tf.executing_eagerly() and ok):
        return []
    pieces: list[Any] = [message]
    for name, value in details().items():
        pieces = [part for piece in pieces for part in _fill(piece, f"{{{name}}}", value)]
    if tf.executing_eagerly():
        text = "".join(str(p.numpy() if tf.is_tensor(p) else p) for p in pieces)
        raise tf.errors.InvalidArgumentError(None, None, text)
    # Formatting the message would take a string op, and XLA could no longer compile the graph.
    return [tf.raw_ops.Assert(condition=ok, data=pieces, summarize=8)]


def require_none(bad: tf.Tensor, message: str, **values: tf.Tensor) -> list[Any]:
    """Raises if any of the vector `bad` holds; the first gives `{position}` and the `values`."""

    def details() -> dict[str, Any]:
        position = tf.argmax(tf.concat([tf.cast(bad, tf.int32), [1]], 0))
        found = {"position": position}
        for name, value in values.items():  # the padding stands in when nothing is bad
            found[name] = tf.gather(
                tf.pad(value, [[0, 1]] + [[0, 0]] * (len(value.shape) - 1)), position
            )
        return found

    return require(~tf.reduce_any(bad), message, details)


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
