"""Reads, writes and moves chosen rows of a variable, in every copy and on its own device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_embag.backends import library
from tf_embag.backends.portable.indexing import gather_rows, scatter_rows
from tf_embag.distribute import replicas
from tf_embag.distribute.shards import place, shards_of

_BLOCK_BYTES = 2**25
_PIECE_BYTES = 2**26  # far below the 2 GiB that one message can carry


class Write(NamedTuple):
    """Distinct rows of a variable, and their values. One row of values may serve for all."""

    variable: Any
    rows: tf.Tensor
    values: tf.Tensor


def write_rows(writes: Sequence[tuple[Any, tf.Tensor]], rows: tf.Tensor) -> list[Any]:
    """`write_each`, where all the variables get the same rows."""
    return write_each([Write(variable, rows, values) for variable, values in writes])


def write_each(writes: Sequence[Write]) -> list[Any]:
    """Writes every copy of each variable. Returns the ops that later work must wait for."""
    by_device: dict[str, list[Write]] = {}
    for write in writes:
        for copy in replicas.copies_of(write.variable):
            by_device.setdefault(copy.device, []).append(write._replace(variable=copy))
    done = []
    for device, own in by_device.items():
        with tf.device(device):
            if tf.DeviceSpec.from_string(device).device_type == "CPU" and not library.PROBLEM:
                copies, *lists = map(list, zip(*own, strict=True))
                done.append(library.ops().embag_write_row_lists([x.handle for x in copies], *lists))
                continue
            for copy, rows, values in own:
                shape = tf.concat([tf.shape(rows), tf.shape(values)[1:]], 0)
                done.append(scatter_rows(copy, rows, tf.broadcast_to(values, shape)))
    return [op for op in done if op is not None]


def read_rows(variable: Any, rows: Any) -> tf.Tensor:
    copy = replicas.copies_of(variable)[0]
    with tf.device(copy.device):
        return gather_rows(copy, rows)


def move_rows(shards: Sequence[Any], old_rows: np.ndarray) -> None:
    """Gives each row the values of its old row, unless that is -1. Only a block is ever held."""
    ends = np.cumsum([shard.shape[0] for shard in shards])
    starts = np.append(0, ends[:-1])
    block = max(_BLOCK_BYTES // (shards[0].shape[1:].num_elements() * shards[0].dtype.size), 1)
    place_of, content_of = np.arange(len(old_rows)), np.arange(len(old_rows))
    moving = np.flatnonzero((old_rows >= 0) & (old_rows != place_of))

    def parts(rows: np.ndarray) -> list[tuple[Any, np.ndarray, np.ndarray]]:
        owners = np.searchsorted(ends, rows, side="right")
        return [(x, owners == i, rows[owners == i] - starts[i]) for i, x in enumerate(shards)]

    for first in range(0, len(moving), block):
        wanted = moving[first : first + block]
        sources = place_of[old_rows[wanted]]
        # What is overwritten goes to the places that are given up, and is found there later.
        displaced, given_up = np.setdiff1d(wanted, sources), np.setdiff1d(sources, wanted)
        sources, targets = np.append(sources, displaced), np.append(wanted, given_up)
        values = np.empty((len(sources), *shards[0].shape[1:]), shards[0].dtype.as_numpy_dtype)
        for shard, own, rows in parts(sources):
            values[own] = read_rows(shard, rows)
        for shard, own, rows in parts(targets):
            write_rows([(shard, tf.constant(values[own]))], tf.constant(rows))
        content_of[targets] = content_of[sources]
        place_of[content_of[targets]] = targets


def assign_in_pieces(table: Any, values: Any) -> None:
    """Copies `values` a piece at a time, so that a file mapped into memory is never read whole."""
    if tuple(values.shape) != tuple(table.shape):
        raise ValueError(f"The values must have the shape {table.shape}; got {values.shape}.")
    step = max(_PIECE_BYTES // (table.shape[1] * table.dtype.size), 1)
    for shard in shards_of(table):
        first_row = place(shard).first_row
        for start in range(0, shard.shape[0], step):
            end = min(start + step, shard.shape[0])
            piece = tf.cast(values[first_row + start : first_row + end], table.dtype)
            begin, stop, strides = (tf.constant([x], tf.int64) for x in (start, end, 1))
            tf.raw_ops.ResourceStridedSliceAssign(
                ref=shard.handle, begin=begin, end=stop, strides=strides, value=piece
            )
