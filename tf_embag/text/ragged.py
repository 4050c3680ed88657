"""Ragged operations in linear time.

TensorFlow's own go through `tf.repeat`, which takes memory for rows times the longest row: one very
long text in a large batch would exhaust it.
"""

import tensorflow as tf


def from_rows(values: tf.Tensor, rows: tf.Tensor, count: tf.Tensor) -> tf.RaggedTensor:
    """Returns `count` rows, given the row of each value in rising order."""
    lengths = tf.raw_ops.DenseBincount(input=rows, size=count, weights=tf.zeros([0], tf.int64))
    splits = tf.pad(tf.cumsum(lengths), [[1, 0]])
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


def keep(rows: tf.RaggedTensor, mask: tf.Tensor) -> tf.RaggedTensor:
    """Returns `rows` `[batch, None]` with only the values for which the flat `mask` is true."""
    places = tf.reshape(tf.where(mask), [-1])
    splits = tf.searchsorted(places, rows.row_splits, out_type=tf.int64)
    return tf.RaggedTensor.from_row_splits(tf.gather(rows.values, places), splits, validate=False)
