"""Reads key maps in stock ops. Each further map adds only the ops that read its variables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_embag.ids.limits import NO_ID
from tf_embag.keys import layout
from tf_embag.keys.hashing import mix, top_bits
from tf_embag.keys.layout import SLOTS, MapVariables


def versions(maps: Sequence[MapVariables]) -> tf.Tensor:
    place = tf.constant([layout.VERSION])
    return tf.concat([_gather(one.control, place) for one in maps], 0)


def find(maps: Sequence[MapVariables], keys: tf.Tensor, owner: tf.Tensor) -> tf.Tensor:
    """The row of each key of a vector, or `NO_ID`. `owner` gives each key's map, as int32.

    Each turn reads one bucket for each key that is still sought.
    """
    sizes = [one.buckets.shape[0] for one in maps]
    counts, hashes = tf.gather(tf.constant(sizes, tf.int64), owner), mix(keys)
    tags = tf.cast(tf.bitwise.bitwise_or(hashes, 1), tf.int32)

    def read_buckets(rows: tf.Tensor, sought: tf.Tensor, at: tf.Tensor) -> tuple[Any, ...]:
        lines = _gather_each([one.buckets for one in maps], tf.gather(owner, sought), at)
        matches = tf.where(tf.equal(lines[:, :SLOTS], tf.gather(tags, sought)[:, None]))
        candidates = _low_bits(tf.cast(tf.gather_nd(lines[:, SLOTS + 1 :], matches), tf.int64))
        seekers = tf.gather(sought, matches[:, 0])
        entries = _gather_each([one.entries for one in maps], tf.gather(owner, seekers), candidates)
        state = tf.bitwise.bitwise_and(top_bits(entries[:, 1], 32), 3)
        has_key = tf.equal(state, layout.HELD) | tf.equal(state, layout.FRESH)
        right = tf.where(has_key & tf.equal(entries[:, 0], tf.gather(keys, seekers)))
        rows = tf.tensor_scatter_nd_update(
            rows, tf.gather(seekers, right), tf.gather_nd(candidates, right)
        )
        goes_on = tf.where((tf.gather(rows, sought) < 0) & tf.not_equal(lines[:, -1], 0))
        sought = tf.gather_nd(sought, goes_on)
        return rows, sought, (tf.gather_nd(at, goes_on) + 1) % tf.gather(counts, sought)

    # Of no static size, which TensorFlow's optimizer would take to hold in every turn.
    wanted = tf.where(tf.not_equal(keys, NO_ID))[:, 0]
    start = (
        tf.fill(tf.shape(keys), tf.constant(NO_ID, tf.int64)),
        wanted,
        tf.gather(layout.home_bucket(hashes, counts), wanted),
    )
    return tf.while_loop(
        lambda rows, sought, at: tf.size(sought) > 0,
        read_buckets,
        start,
        shape_invariants=(tf.TensorShape([None]),) * 3,
        maximum_iterations=max(sizes),
    )[0]


def unchanged(
    maps: Sequence[MapVariables], rows: tf.Tensor, owner: tf.Tensor, as_of: tf.Tensor
) -> tf.Tensor:
    """The rows, with `NO_ID` for those that have changed hands after the versions `as_of`."""
    last_change = _gather_each([one.versions for one in maps], owner, tf.maximum(rows, 0))
    with tf.control_dependencies([last_change]):
        changes = tf.gather(_low_bits(versions(maps) - as_of), owner)
    changed = _low_bits(tf.cast(last_change, tf.int64) - tf.gather(as_of, owner) - 1) < changes
    return tf.where(changed, tf.constant(NO_ID, tf.int64), rows)


def _gather_each(variables: Sequence[Any], owner: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """For each index, the row of the variable that `owner` names."""
    if len(variables) == 1:
        return _gather(variables[0], indices)
    own = tf.dynamic_partition(indices, owner, len(variables))
    places = tf.dynamic_partition(tf.range(tf.size(owner)), owner, len(variables))
    return tf.dynamic_stitch(places, list(map(_gather, variables, own)))


def _gather(variable: Any, indices: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ResourceGather(
        resource=variable.handle, indices=indices, dtype=variable.dtype
    )


def _low_bits(values: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.bitwise_and(values, 2**32 - 1)
