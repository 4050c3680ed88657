"""The combiners' divisors and maxima, for every graph of stock ops.

Each function takes `bag`, the bag of each id, and `bags`, their number.
"""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from tf_embag import _gpu
from tf_embag.backends.portable.clipping import divide_by_scale


def count(flags: tf.Tensor, bag: tf.Tensor, bags: tf.Tensor) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(tf.cast(flags, tf.int32), bag, bags)


def any_in_bag(flags: tf.Tensor, bag: tf.Tensor, bags: tf.Tensor) -> tf.Tensor:
    return _gpu.widened(count(flags, bag, bags)) > 0


def divisors(
    combiner: str, weights: Any, bag: tf.Tensor, bags: tf.Tensor, dtype: tf.DType, kept: Any = None
) -> tf.Tensor | None:
    """What each bag's sum is divided by, or None. Only the `kept` ids count, by default all."""
    if combiner not in ("mean", "sqrtn"):
        return None
    if weights is None:
        counts = tf.cast(count(tf.ones_like(bag) if kept is None else kept, bag, bags), dtype)
        return counts if combiner == "mean" else tf.sqrt(counts)
    one, zero, weights = tf.ones([], dtype), tf.zeros([], dtype), tf.cast(weights, dtype)
    weights = weights if kept is None else tf.where(kept, weights, zero)
    if combiner == "mean":
        return tf.math.unsorted_segment_sum(weights, bag, bags)
    # Scaled by the largest weight, so that the squares neither overflow nor vanish.
    largest = tf.stop_gradient(tf.math.unsorted_segment_max(tf.abs(weights), bag, bags))
    scale = tf.where(largest > 0, largest, one)
    squares = tf.math.unsorted_segment_sum(
        tf.square(divide_by_scale(weights, tf.gather(scale, bag))), bag, bags
    )
    return tf.where(squares == 0, zero, scale * tf.sqrt(tf.where(squares == 0, one, squares)))


def divide(sums: tf.Tensor, divisors: tf.Tensor | None) -> tf.Tensor:
    """`[bags, width]` sums over their divisors, and zeros where a divisor is zero."""
    return sums if divisors is None else tf.math.divide_no_nan(sums, divisors[:, None])


def largest(values: tf.Tensor, bag: tf.Tensor, bags: tf.Tensor) -> tf.Tensor:
    """Each column's maximum. The segment op alone would lose NaN and -inf, and fill empty bags."""
    lowest, nan, zero = (tf.constant(x, values.dtype) for x in (-math.inf, math.nan, 0))
    rank = tf.where(tf.math.is_nan(values), 3, tf.where(values > lowest, 2, 1))
    best = _gpu.widened(tf.math.unsorted_segment_max(rank, bag, bags))
    special = tf.where(best == 3, nan, tf.where(best == 1, lowest, zero))
    return tf.where(best == 2, tf.math.unsorted_segment_max(values, bag, bags), special)


def first_largest(
    values: tf.Tensor, bag: tf.Tensor, bags: tf.Tensor, positions: tf.Tensor | None = None
) -> tf.Tensor:
    """Marks, in each column of each bag, the first NaN, or else the first largest value.

    The rows of `values` are in the order of their ids, unless int32 `positions` say otherwise.
    """
    values = tf.stop_gradient(values)
    positions = _gpu.positions_in(bag[:, None]) if positions is None else positions
    best = tf.math.is_nan(values) | (values == tf.gather(largest(values, bag, bags), bag))
    rank = tf.where(best, positions, tf.int32.max)
    first = _gpu.widened(tf.math.unsorted_segment_min(rank, bag, bags))
    return _gpu.widened(rank) == tf.gather(first, bag)
