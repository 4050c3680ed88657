"""Which rows a shard holds, and how to run ops on its server."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_embag._graphs import is_for_serving
from tf_embag._internals import (
    keras_weights,
    tf_gradients,
    tf_variables,
)
from tf_embag._weak import ByIdentity


@dataclass(frozen=True)
class Place:
    """Where a variable's rows lie in their table."""

    table: int  # the same for all shards of one table
    first_row: int


# An optimizer is handed the shards alone, also those of a `ShardedVariable` that no store owns.
_places: ByIdentity[Place] = ByIdentity()


def shards_of(table: Any) -> list[Any]:
    """A table's variables in the order of their rows, each of which now has its `place`."""
    if not isinstance(table, tf_variables.ShardedVariable):
        return [table]
    shards, first_row = list(table.variables), 0
    for shard in shards:
        _places[shard] = Place(id(shards[0]), first_row)
        first_row += shard.shape[0]
    return shards


def place(variable: Any) -> Place:
    """A variable that is not a shard counts as a whole table."""
    variable = keras_weights.unwrap(variable)
    return _places.get(variable) or Place(id(variable), 0)


def group_by_table(variables: Sequence[Any]) -> list[list[Any]]:
    """The shards of each table in the order of their rows, and every other variable alone."""
    tables: dict[int, list[Any]] = {}
    for variable in variables:
        tables.setdefault(place(variable).table, []).append(variable)
    return [sorted(own, key=lambda shard: place(shard).first_row) for own in tables.values()]


def is_served(table: Any) -> bool:
    """Whether a table is sharded, or lies whole on a parameter server."""
    if isinstance(table, tf.Variable):
        return server_of(table) is not None
    return isinstance(table, tf_variables.ShardedVariable)


def server_of(value: Any) -> str | None:
    """The device of a shard, or of a variable or gradient on a parameter server."""
    value = keras_weights.unwrap(value)
    device = value.device if tf.is_tensor(value) else ""  # a gradient may be an array
    served = _places.get(value) is not None or tf.DeviceSpec.from_string(device).job == "ps"
    return device if served else None


def on_server(value: Any) -> contextlib.AbstractContextManager[Any]:
    """Places ops on the value's server, if it has one. They would land on the worker."""
    server = server_of(value)
    return contextlib.nullcontext() if server is None else tf.device(server)


def run_on_server(
    shard: tf.Variable, function: Callable[[], Sequence[Any]], others: Sequence[tf.Tensor]
) -> list[Any]:
    """`function()`, with its forward and its backward ops on the shard's server.

    Only the first result has a gradient: for the shard, and for the tensors in `others`.
    """
    with on_server(shard):
        if is_for_serving():  # a SavedModel would have to hold the functions below, and may fail to
            return list(function())
        handle = tf_gradients.watched_handle(shard)
        (result, *rest), differentiate = _recorded(function, [handle, *others])

        def attach(value: tf.Tensor, source: tf.Tensor) -> tf.Tensor:
            # TensorFlow gives gradient ops no device, so we make them ourselves.
            def gradient(upstream: Any) -> Any:
                upstream = tf.convert_to_tensor(upstream)
                with on_server(shard):
                    return differentiate(result, source, upstream)

            return tf_gradients.with_gradient(value, source, gradient)

        # A term for each source, so that a gradient nobody asks for is never computed.
        total = attach(tf.stop_gradient(result), handle)
        for source in others:
            total += attach(tf.zeros_like(result), source)
    return [total, *rest]


def _recorded(function: Callable[[], Any], sources: list[tf.Tensor]) -> tuple[Any, Any]:
    """`function()`, and a function of `(result, source, upstream)` that gives its gradients."""
    if not tf.executing_eagerly():  # a tape would hold the graph, unseen by the garbage collector
        return function(), tf_gradients.graph_gradient
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(sources)
        return function(), tape.gradient
