"""The one form that every kind of ids takes before a backend sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tf_embag import _assertions, _gpu
from tf_embag._internals import (
    tf_functions,
)
from tf_embag.ids.limits import NO_ID
from tf_embag.ids.splits import are_valid, first_bad


def _unchanged(rows: tf.Tensor) -> tf.Tensor:
    return rows


@dataclass(frozen=True, eq=False)
class Bags:
    """One feature's ids. Bag `b` holds `ids[splits[b]:splits[b + 1]]`.

    The backends check the ids and the splits. A fault in the layout that is found earlier, and
    cannot be raised because of XLA, is passed on as bad splits.
    """

    name: str
    ids: tf.Tensor  # [n], int32 or int64
    splits: tf.Tensor  # [bags + 1], int64
    weights: tf.Tensor | None = None  # [n], any float type
    shape_bags: Callable[[tf.Tensor], Any] = _unchanged  # [bags, width] -> the user's batch shape
    shape_ids: Callable[[tf.Tensor], Any] = _unchanged  # [n, width] -> the shape of the user's ids

    def tensors(self) -> list[tf.Tensor]:
        return [x for x in (self.ids, self.splits, self.weights) if x is not None]

    def static_count(self) -> int | None:
        """The number of bags, if it is known while tracing."""
        return self.splits.shape[0] - 1 if self.splits.shape[0] else None

    def well_formed(self) -> tf.Tensor:
        """Whether the splits run from 0 to the number of ids without falling."""
        return are_valid(self.splits, tf.shape(self.ids, self.splits.dtype))

    def check_splits(self) -> list[Any]:
        """Raises unless the splits are well formed, naming the first that is not."""
        rule = (
            f"the offsets (row splits) of feature '{self.name}' must start at 0, never fall, and "
            "end at the number of ids"
        )

        def details() -> dict[str, Any]:
            count = tf.size(self.ids, self.splits.dtype)
            position = first_bad(self.splits, count)
            offset = tf.gather(tf.pad(self.splits, [[0, 1]]), position)
            return {"offset": offset, "position": position, "count": count}

        some = _assertions.require(tf.size(self.splits) > 0, f"There are no offsets, but {rule}.")
        with tf.control_dependencies(some):
            message = f"Bad offset {{offset}} at position {{position}}: {rule}, {{count}}."
            return some + _assertions.require(self.well_formed(), message, details)

    def bag_of_each_id(self, dtype: tf.DType = tf.int32) -> tf.Tensor:
        """[n]; from 0 to the number of bags, whatever the splits hold."""
        count = tf.size(self.ids)
        ends = tf.maximum(tf.minimum(self.splits[1:], tf.shape(self.ids, tf.int64)), 0)
        ends = tf.cast(ends, dtype)
        bags = tf.cumsum(tf.math.unsorted_segment_sum(_gpu.ones_for(ends), ends, count + 1))
        return tf.cast(bags, dtype)[:count]

    def only_if(self, ok: tf.Tensor, assertions: list[Any]) -> Bags:
        """These bags once the `assertions` hold, and with bad splits unless `ok`."""
        splits = tf.where(ok, self.splits, tf.constant(-1, tf.int64))
        return replace(self, splits=_assertions.after(assertions, splits))

    def without(self, left_out: tf.Tensor) -> Bags:
        return replace(self, ids=tf.where(left_out, tf.constant(NO_ID, self.ids.dtype), self.ids))

    def singletons(self) -> Bags:
        """A bag for each id, which is how a lookup without pooling is done."""
        single = replace(self, splits=one_each(self.ids), shape_bags=self.shape_ids)
        return single.only_if(self.well_formed(), self.check_splits())


def size(vector: tf.Tensor) -> tf.Tensor:
    return tf.size(vector, tf.int64)


def one_each(ids: tf.Tensor) -> tf.Tensor:
    """The splits that put each id in a bag of its own."""
    return tf.cast(tf.range(tf.size(ids, index_type()) + 1), tf.int64)


def index_type() -> tf.DType:
    """The type to count in. A TPU only emulates 64 bits, and XLA's sizes have 32."""
    return tf.int32 if tf_functions.tracing_for_xla() else tf.int64
