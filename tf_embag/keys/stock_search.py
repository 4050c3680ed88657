"""Reads a key map in stock ops."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_embag.ids.limits import NO_ID
from tf_embag.keys import layout
from tf_embag.keys.hashing import mix, top_bits
from tf_embag.keys.layout import SLOTS, MapVariables


def version(variables: MapVariables) -> tf.Tensor:
    return tf.gather(variables.control, [layout.VERSION])


def find(
    variables: MapVariables, keys: tf.Tensor, as_of: Any = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """The row of each key of a vector, or `NO_ID`; and the map's version before the search.

    Rows that changed hands after the version `as_of` are not found.
    """
    before = version(variables)
    with tf.control_dependencies([before]):
        rows = _search(variables, keys)
    if as_of is not None:
        last_change = tf.cast(tf.gather(variables.versions, tf.maximum(rows, 0)), tf.int64)
        with tf.control_dependencies([last_change]):
            changes = _low_bits(version(variables) - as_of)
        changed = _low_bits(last_change - as_of - 1) < changes
        rows = tf.where(changed, tf.constant(NO_ID, tf.int64), rows)
    return rows, before


def _search(variables: MapVariables, keys: tf.Tensor) -> tf.Tensor:
    """Each turn reads one bucket for each key that is still sought."""
    count, hashes = variables.buckets.shape[0], mix(keys)
    tags = tf.cast(tf.bitwise.bitwise_or(hashes, 1), tf.int32)

    def read_buckets(rows: tf.Tensor, sought: tf.Tensor, at: tf.Tensor) -> tuple[Any, ...]:
        lines = tf.gather(variables.buckets, at)
        matches = tf.where(tf.equal(lines[:, :SLOTS], tf.gather(tags, sought)[:, None]))
        candidates = _low_bits(tf.cast(tf.gather_nd(lines[:, SLOTS + 1 :], matches), tf.int64))
        seekers = tf.gather(sought, matches[:, 0])
        entries = tf.gather(variables.entries, candidates)
        state = tf.bitwise.bitwise_and(top_bits(entries[:, 1], 32), 3)
        has_key = tf.equal(state, layout.HELD) | tf.equal(state, layout.FRESH)
        right = tf.where(has_key & tf.equal(entries[:, 0], tf.gather(keys, seekers)))
        rows = tf.tensor_scatter_nd_update(
            rows, tf.gather(seekers, right), tf.gather_nd(candidates, right)
        )
        goes_on = tf.where((tf.gather(rows, sought) < 0) & tf.not_equal(lines[:, -1], 0))
        return rows, tf.gather_nd(sought, goes_on), (tf.gather_nd(at, goes_on) + 1) % count

    start = (
        tf.fill(tf.shape(keys), tf.constant(NO_ID, tf.int64)),
        tf.range(tf.size(keys, tf.int64)),
        layout.home_bucket(hashes, count),
    )
    return tf.while_loop(
        lambda rows, sought, at: tf.size(sought) > 0,
        read_buckets,
        start,
        shape_invariants=(tf.TensorShape([None]),) * 3,
        maximum_iterations=count,
    )[0]


def _low_bits(values: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.bitwise_and(values, 2**32 - 1)
