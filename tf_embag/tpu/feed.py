"""Turns a feature's bags into what an engine takes. This work runs on the host."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_embag import _assertions
from tf_embag.backends.portable.screening import screen
from tf_embag.backends.source import Source
from tf_embag.ids.bags import Bags, size
from tf_embag.tables.table import Table


class Request(NamedTuple):
    """What a layer asks for one feature."""

    bags: Bags
    output: keras.KerasTensor
    combiner: str | None

    def with_tensors(self, ids: tf.Tensor, splits: tf.Tensor, weights: Any = None) -> Request:
        return self._replace(bags=replace(self.bags, ids=ids, splits=splits, weights=weights))

    def bag_count(self) -> tf.Tensor:
        """The number of rows that the engine pools for this batch."""
        return tf.size(self.bags.ids) if self.combiner is None else tf.size(self.bags.splits) - 1

    def batch_shape(self, batch_size: int) -> list[int]:
        """The output's shape without the width. An unknown first size is the largest that fits."""
        name, (first, *rest) = self.bags.name, self.output.shape[:-1]
        if self.output.ragged or None in rest:
            raise ValueError(
                f"Feature '{name}' would have an output of changing shape, {self.output.shape}, "
                "but the TPU embedding engine needs a fixed shape. Give the Feature a max_length, "
                "or make its ids dense with ids.to_tensor(tf_embag.NO_ID, shape=...)."
            )
        shape = [max(batch_size // max(math.prod(rest), 1), 1) if first is None else first, *rest]
        if math.prod(shape) > batch_size:
            raise ValueError(
                f"Feature '{name}' has {math.prod(shape)} bags on one replica, but TPUEngine's "
                f"batch_size is {batch_size}. Increase it, or use smaller batches."
            )
        return shape


class Feed(NamedTuple):
    """The ids that count, in the order of their bags."""

    ids: tf.Tensor  # [n], int32
    bag: tf.Tensor  # [n], int32
    weights: tf.Tensor  # [n], float32, already divided as the combiner asks
    invalid: tf.Tensor  # [bags]: held bad data, and so has no ids here

    @classmethod
    def empty(cls) -> Feed:
        return cls(*(tf.zeros([0], dtype) for dtype in (tf.int32, tf.int32, tf.float32, tf.bool)))

    @classmethod
    def of(cls, table: Table, request: Request, count: int, may_be_short: bool) -> Feed:
        """Removes what the engines cannot take: padding, bad ids, and bags with a zero divisor.

        The engines only ever sum. They keep a combiner for each table, not for each feature, and
        V1's kernel gives every table the last one (tpu_embedding_enqueue_ops.cc).
        """
        bags, combiner = request.bags, request.combiner
        options = replace(table.options, combiner=combiner or "sum")
        bags = _fitting(count, bags.singletons() if combiner is None else bags, may_be_short)
        source = Source(table.name, None, options, "float32", table.input_dim, table.output_dim)
        screened = screen(source, bags, combiner or "sum")
        kept = _assertions.after(screened.assertions, screened.kept)
        weights = tf.cast(kept if bags.weights is None else bags.weights, tf.float32)
        if screened.divisors is not None:
            kept &= screened.has_divisor()
            weights /= tf.gather(tf.pad(screened.divisors, [[0, 1]]), screened.bag)
        places = tf.reshape(tf.where(kept), [-1])
        invalid = tf.concat([screened.invalid, tf.ones([count], tf.bool)], 0)[:count]
        return cls(
            tf.cast(tf.gather(bags.ids, places), tf.int32),
            tf.gather(screened.bag, places),
            tf.gather(weights, places),
            tf.reshape(invalid, [count]),
        )


def first_examples(rows: tf.Tensor, bags: tf.Tensor) -> tf.Tensor:
    """The examples of a short batch of that many bags, out of an engine's full one.

    A slice would keep the full batch as XLA's bound on its size, where the step's other inputs have
    the short one's, and could not then be concatenated with them.
    """
    examples = tf.range(bags // max(math.prod(rows.shape[1:-1]), 1))
    # The reshape turns the gather's IndexedSlices gradient into a dense one.
    return tf.gather(tf.reshape(rows, rows.shape), tf.minimum(examples, rows.shape[0] - 1))


def _fitting(count: int, bags: Bags, may_be_short: bool) -> Bags:
    found = size(bags.splits) - 1
    fits = found <= count if may_be_short else found == count
    assertions = _assertions.require(
        fits,
        f"Feature '{bags.name}' has {{found}} bags on one replica. When their number is not known "
        f"while tracing, it must be {'at most ' * may_be_short}TPUEngine's batch_size, {count}.",
        lambda: {"found": found},
    )
    return bags.only_if(fits, assertions)
