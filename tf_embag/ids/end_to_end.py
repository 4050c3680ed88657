"""Many features' tensors as one vector, so that a graph of stock ops hardly grows with them.

The shapes depend on the data, so this is not for XLA.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_embag import _assertions

# Fewer features are faster one by one, since most requests then need no id moved or left out.
FEWEST_TOGETHER = 8


class EndToEnd:
    """Tensors of one type, flattened and laid end to end."""

    def __init__(self, tensors: Sequence[tf.Tensor]) -> None:
        self._tensors = tensors
        self._vectors = [one if one.shape.rank == 1 else tf.reshape(one, [-1]) for one in tensors]
        self.values = tf.concat(self._vectors, 0)
        self.sizes = sizes_of(self._vectors)

    @functools.cached_property
    def starts(self) -> tf.Tensor:
        return tf.cumsum(self.sizes, exclusive=True)

    @functools.cached_property
    def positions(self) -> tf.Tensor:
        return tf.range(tf.size(self.values, tf.int64))

    @functools.cached_property
    def owner(self) -> tf.Tensor:
        """For each value, the number of its tensor."""
        return tf.searchsorted(self.starts + self.sizes, self.positions, "right", tf.int64)

    def split(self, vector: tf.Tensor) -> list[tf.Tensor]:
        """A vector with an entry for each value, as tensors of the shapes that were given."""
        parts = tf.split(vector, self.sizes, num=len(self._tensors))
        return [
            part if like.shape.rank == 1 else tf.reshape(part, tf.shape(like))
            for part, like in zip(parts, self._tensors, strict=True)
        ]


def sizes_of(vectors: Sequence[tf.Tensor]) -> tf.Tensor:
    """The int64 sizes of vectors of one type."""
    return tf.concat(tf.shape_n(vectors, tf.int64), 0)


def check_splits(splits: EndToEnd, counts: tf.Tensor, subjects: Sequence[str]) -> list[Any]:
    """Raises unless each vector of int64 splits runs from 0 to its count without falling."""
    values, owner = splits.values, splits.owner
    is_first = splits.positions == tf.gather(splits.starts, owner)
    is_last = splits.positions == tf.gather(splits.starts + splits.sizes - 1, owner)
    good = tf.where(is_first, values == 0, values >= tf.roll(values, 1, 0))
    good &= ~is_last | (values == tf.gather(counts, owner))
    faults = tf.math.unsorted_segment_sum(tf.cast(~good, tf.int32), owner, len(subjects))
    at_fault = tf.where((faults > 0) | (splits.sizes == 0))[:1, 0]
    return _assertions.require(
        tf.size(at_fault) == 0,
        "{subject} must start at 0, never fall, and end at {count}, the number of values that it "
        "splits.",
        lambda: {"subject": tf.gather(subjects, at_fault), "count": tf.gather(counts, at_fault)},
    )
