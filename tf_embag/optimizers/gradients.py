"""Operations on gradients that keep the sparse ones sparse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_embag.backends.source import math_type


class _DivisibleSlices(tf.IndexedSlices):
    def __truediv__(self, scale: Any) -> tf.IndexedSlices:
        return tf.IndexedSlices(self.values / scale, self.indices, self.dense_shape)


def divisible(gradient: Any) -> Any:
    """A gradient that Keras can divide by the loss scale, without underflow in half precision."""
    if gradient is None:
        return None
    gradient = tf.cast(gradient, math_type(tf.as_dtype(gradient.dtype).name))
    if isinstance(gradient, tf.IndexedSlices):
        return _DivisibleSlices(gradient.values, gradient.indices, gradient.dense_shape)
    return gradient


def map_values(function: Callable[[list[Any]], list[Any]], gradients: list[Any]) -> list[Any]:
    """Applies a function of a list of dense gradients, with slices' values standing for them."""
    values = function([g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients])
    return [
        tf.IndexedSlices(new, old.indices, old.dense_shape)
        if isinstance(old, tf.IndexedSlices)
        else new
        for old, new in zip(gradients, values, strict=True)
    ]


def all_rows(dense: tf.Tensor) -> tf.IndexedSlices:
    return tf.IndexedSlices(dense, tf.range(dense.shape[0], dtype=tf.int64))


def combine_replicas(gradients: list[Any]) -> list[Any]:
    """Sums dense gradients over the replicas, and lays sparse ones end to end."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return gradients
    slices = [g for g in gradients if isinstance(g, tf.IndexedSlices)]
    dense = [g for g in gradients if not isinstance(g, tf.IndexedSlices)]
    sums = iter(context.all_reduce("SUM", dense) if dense else [])
    # Gathered, since a TPU's all_reduce would make slices dense.
    parts = [part for g in slices for part in (g.values, g.indices)]
    gathered = iter(context.all_gather(parts, 0) if parts else [])
    return [
        tf.IndexedSlices(next(gathered), next(gathered), g.dense_shape)
        if isinstance(g, tf.IndexedSlices)
        else next(sums)
        for g in gradients
    ]
