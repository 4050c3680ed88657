"""A sharded table in Keras, whose weights cannot be sharded: one weight for each shard."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_embag._internals import (
    keras_layers,
)
from tf_embag.distribute.shards import place, shards_of
from tf_embag.tables.table import Table

_CHUNK_BYTES = 2**26  # far below the 2 GiB that one message can carry


def add_weights(
    layer: keras.Layer,
    name: str,
    shape: tuple[int, int],
    dtype: str,
    trainable: bool,
    draw: Callable[[int, int], tf.Tensor],
) -> tuple[Any, list[keras.Variable]]:
    """The variable that the strategy makes of a table, and a new weight for each of its shards.

    `draw(first_row, rows)` gives first values. A strategy calls it on each shard's server.
    """

    def initial_value(shard_info: Any = None) -> tf.Tensor:
        if shard_info is None:
            return draw(0, shape[0])
        return draw(shard_info.offset[0], shard_info.shape[0])

    variable = tf.Variable(initial_value, trainable, name=name, dtype=dtype, shape=shape)
    shards, weights = shards_of(variable), []
    for i, shard in enumerate(shards):
        adopt = tf.variable_creator_scope(lambda _, shard=shard, **kwargs: shard)
        with keras_layers.outside_stateless_scope(), adopt:
            weight = layer.add_weight(
                name=f"{name}.shard_{i}_of_{len(shards)}" if len(shards) > 1 else name,
                shape=tuple(shard.shape),
                dtype=dtype,
                trainable=trainable,
                autocast=False,  # mixed precision would cast the whole table at every step
            )
        weights.append(weight)
    return variable, weights


def regularize_and_constrain(weights: Sequence[keras.Variable], table: Table) -> None:
    """Both are functions of the whole table, so the first shard's stand for all."""
    regularizer, constraint = table.embeddings_regularizer, table.embeddings_constraint
    if len(weights) == 1 or (regularizer is None and constraint is None):
        weights[0].regularizer, weights[0].constraint = regularizer, constraint
        return
    warnings.warn(
        f"Table '{table.name}' is sharded, and its regularizer or constraint brings all of it to "
        "the worker at every step. An optimizer's weight_decay, and max_norm, stay on the servers.",
        stacklevel=2,
    )

    def constrain(first: keras.Variable) -> tf.Tensor:
        parts = tf.split(constraint(tf.concat(weights, 0)), [w.shape[0] for w in weights])
        for weight, part in zip(weights[1:], parts[1:], strict=True):
            weight.assign(part)
        return parts[0]

    if regularizer is not None:
        weights[0].regularizer = lambda first: regularizer(tf.concat(weights, 0))
    if constraint is not None:
        weights[0].constraint = constrain


def assign(table: Any, values: Any) -> None:
    """Copies `values` a piece at a time, so that a file mapped into memory is never read whole."""
    if tuple(values.shape) != tuple(table.shape):
        raise ValueError(f"The values must have the shape {table.shape}; got {values.shape}.")
    step = max(_CHUNK_BYTES // (table.shape[1] * table.dtype.size), 1)
    for shard in shards_of(table):
        first_row = place(shard).first_row
        for start in range(0, shard.shape[0], step):
            end = min(start + step, shard.shape[0])
            piece = tf.cast(values[first_row + start : first_row + end], table.dtype)
            begin, stop, strides = (tf.constant([x], tf.int64) for x in (start, end, 1))
            tf.raw_ops.ResourceStridedSliceAssign(
                ref=shard.handle, begin=begin, end=stop, strides=strides, value=piece
            )
