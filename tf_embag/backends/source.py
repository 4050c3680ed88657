"""What the backends are asked to read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_embag._internals import (
    keras_weights,
    tf_variables,
)
from tf_embag.backends import arrays
from tf_embag.backends.options import FLOAT_TYPES, Options
from tf_embag.ids.bags import Bags


@dataclass(frozen=True, eq=False)
class Source:
    """A table's values, and how this call reads them."""

    name: str
    values: Any  # [rows, width], or [rows, bytes] when packed; sharded only above the backends
    options: Options
    storage: str  # a float type, "int8" or "int4"
    rows: int | None
    width: int | None
    frozen: bool = False  # the table gets no gradient
    clip_gradient: bool = True  # whether the gradient passes through max_norm's clip, or around it

    @classmethod
    def of(cls, name: str, table: Any, options: Options) -> Source:
        """From a table of floats, as a user may give it."""
        values = keras_weights.unwrap(table)
        if isinstance(values, np.ndarray):
            values = arrays.as_table(name, values)
        # Converting a tensor would capture it, and a captured tensor has no device.
        elif not isinstance(values, tf.Tensor | tf.Variable | tf_variables.ShardedVariable):
            values = tf.convert_to_tensor(values)
        if values.dtype.name not in FLOAT_TYPES:
            raise TypeError(
                f"Table '{name}' must be one of {', '.join(FLOAT_TYPES)}; got {values.dtype.name}."
            )
        if values.shape.rank not in (2, None):
            raise ValueError(f"Table '{name}' must be [rows, width]; got the shape {values.shape}.")
        rows, width = values.shape.with_rank(2)
        options.check_table(name, rows, width)
        return cls(name, values, options, values.dtype.name, rows, width)

    @property
    def math_type(self) -> tf.DType:
        return math_type(self.storage)

    def row_count(self) -> tf.Tensor:
        if self.rows is None:
            return tf.shape(self.values, tf.int64)[0]
        return tf.constant(self.rows, tf.int64)


class Lookup(NamedTuple):
    """One feature's bags, and the table that they are pooled over."""

    source: Source  # features that share a table hold the same object
    bags: Bags
    combiner: str | None  # None only above the backends


class DirectFeature(NamedTuple):
    """A feature of a lookup that reads its ids as they were given."""

    name: str
    table: int  # its position among the lookup's tables
    combiner: str
    max_length: int | None


def math_type(storage: str) -> tf.DType:
    """The type of sums, and of optimizer state."""
    return tf.float64 if storage == "float64" else tf.float32


def sources_of(features: list[Lookup]) -> list[Source]:
    return list(dict.fromkeys(feature.source for feature in features))


def check_one_count(sources: list[Source]) -> None:
    """Refuses `scale_grad_by_freq` on a table that one call has to read in several passes."""
    for source in sources:
        if source.options.scale_grad_by_freq and sources.count(source) > 1:
            raise ValueError(
                f"Table '{source.name}' has scale_grad_by_freq and features with different "
                "combiners, which its shards or its GPU kernels would count apart. Give those "
                "features one combiner, or do without scale_grad_by_freq."
            )
