"""The rule for row splits, in stock ops. cc/core/checks.cc has the same one for the kernels."""

from __future__ import annotations

import tensorflow as tf

from tf_embag import _gpu


def are_valid(splits: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Whether the splits run from 0 to `count`, a vector of one number, without falling."""
    if _gpu.is_target():  # which cannot reduce int64
        least, most = tf.concat([splits, [1]], 0)[:1], tf.concat([[0], splits], 0)[-1:]
    else:
        least, most = (end(splits, 0, keepdims=True) for end in (tf.reduce_min, tf.reduce_max))
    # [least, 0, *splits, count, most] rises only then, and never if there are no splits.
    before, after = [least, [0], splits, count], [[0], splits, count, most]
    return tf.reduce_all(tf.concat(before, 0) <= tf.concat(after, 0))


def first_bad(splits: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """For an error message, the position of the first bad one among splits that are not valid."""
    good = (splits >= tf.concat([[0], splits], 0)[:-1]) & (splits <= count)
    good &= (tf.range(tf.size(splits)) > 0) | (splits == 0)
    # If all before it are good, the last one falls short of the count.
    return tf.argmin(tf.concat([tf.cast(good[:-1], tf.int32), [0]], 0))
