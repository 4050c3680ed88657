"""Steps from bags to bags that depend on each id's place in its bag."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from tf_embag.ids.bags import Bags
from tf_embag.ids.limits import NO_ID


class Window(NamedTuple):
    """The places of each bag that a feature with a `max_length` uses."""

    length: int
    keep_last: bool = False
    padding: int | None = None  # at the end of a bag this id, like `NO_ID`, takes up no place


def truncate(bags: Bags, window: Window) -> Bags:
    """Leaves out the ids outside the window."""
    place = _place_of_each_id(bags, window)
    late = place >= window.length
    return bags.without((place < 0) | late if window.keep_last else late)


def weigh_places(bags: Bags, window: Window, position_weights: tf.Tensor) -> Bags:
    """Multiplies the weight of each id within the window by that of its place."""
    place = tf.clip_by_value(_place_of_each_id(bags, window), 0, window.length)
    weights = tf.gather(tf.pad(position_weights, [[0, 1]]), place)
    if bags.weights is not None:
        weights *= tf.cast(bags.weights, weights.dtype)
    return replace(bags, weights=weights)


def to_sequences(bags: Bags, window: Window) -> Bags:
    """Cuts or fills each bag to the window, so that its ids have the shape `[..., length]`."""
    bags = bags.only_if(bags.well_formed(), bags.check_splits())
    splits, count, length = tf.cast(bags.splits, tf.int32), tf.size(bags.ids), window.length
    positions = _firsts(bags, window)[:-1, None] + tf.range(length)
    # The position after the last id stands for the filler.
    positions = tf.where(positions < splits[1:, None], positions, count)
    positions = tf.reshape(tf.clip_by_value(positions, 0, count), [-1])

    def take(values: tf.Tensor, filler: int) -> tf.Tensor:
        return tf.gather(tf.pad(values, [[0, 1]], constant_values=filler), positions)

    sequences = replace(
        bags,
        ids=take(bags.ids, NO_ID),
        splits=tf.cast(tf.range(tf.size(splits)) * length, bags.splits.dtype),
        weights=None if bags.weights is None else take(bags.weights, 0),
        shape_ids=lambda rows: shape_sequences(bags, rows, length),
    )
    return sequences.only_if(bags.well_formed(), [])


def shape_sequences(bags: Bags, rows: tf.Tensor, length: int) -> Any:
    """From `length` rows for each of the bags to the user's batch shape + `[length, width]`."""
    width = rows.shape[-1]
    shaped = bags.shape_bags(tf.reshape(rows, [-1, length * width]))
    return tf.ragged.map_flat_values(lambda flat: _split_last_axis(flat, length, width), shaped)


def _firsts(bags: Bags, window: Window) -> tf.Tensor:
    """Where each bag's window begins among the ids, and one entry more, as in the splits."""
    splits = tf.cast(bags.splits, tf.int32)
    if not window.keep_last:
        return splits
    is_place = bags.ids != NO_ID
    if window.padding is not None:
        is_place &= tf.cast(bags.ids, tf.int64) != window.padding
    after = tf.where(is_place, tf.range(tf.size(bags.ids)) + 1, 0)
    ends = tf.math.unsorted_segment_max(after, bags.bag_of_each_id(), tf.size(splits))
    return tf.maximum(splits, tf.maximum(ends, 0) - window.length)


def _place_of_each_id(bags: Bags, window: Window) -> tf.Tensor:
    firsts = tf.gather(tf.pad(_firsts(bags, window), [[0, 1]]), bags.bag_of_each_id())
    return tf.range(tf.size(bags.ids)) - firsts


def _split_last_axis(values: tf.Tensor, length: int, width: int) -> tf.Tensor:
    split = tf.reshape(values, tf.concat([tf.shape(values)[:-1], [length, width]], 0))
    split.set_shape(values.shape[:-1].concatenate([length, width]))
    return split
