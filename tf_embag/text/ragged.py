"""Ragged filtering in linear space.

TensorFlow's own goes through `tf.repeat`, which takes memory for rows times the longest row: one
very long text in a large batch would exhaust it.
"""

import tensorflow as tf


def keep(rows: tf.RaggedTensor, mask: tf.Tensor) -> tf.RaggedTensor:
    """Returns `rows` `[batch, None]` with only the values for which the flat `mask` is true."""
    places = tf.reshape(tf.where(mask), [-1])
    splits = tf.searchsorted(places, rows.row_splits, out_type=tf.int64)
    return tf.RaggedTensor.from_row_splits(tf.gather(rows.values, places), splits, validate=False)
