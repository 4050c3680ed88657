"""A table as one call reads it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_embag._internals import (
    keras_weights,
    tf_variables,
)
from tf_embag.backends import arrays
from tf_embag.backends.options import FLOAT_TYPES, Options

if TYPE_CHECKING:
    from tf_embag.backends.executor import Executor


class Rewrite(NamedTuple):
    """How a call that trains brings the rows that it uses within `max_norm`, before it pools."""

    max_norm: float
    variables: list[Any]  # the table, or each of its copies
    across_replicas: bool  # whether all copies need the ids of all replicas, or they would diverge
    on_server: bool = False  # whether other workers train the table meanwhile


@dataclass(frozen=True, eq=False)
class Source:
    """A table's values, and how this call reads them."""

    name: str
    values: Any  # [rows, width], or [rows, bytes] when packed
    options: Options
    storage: str  # a float type, "int8" or "int4"
    rows: int | None
    width: int | None
    frozen: bool = False  # the table gets no gradient
    clip_gradient: bool = True  # whether the gradient passes through max_norm's clip, or around it
    rewrite: Rewrite | None = None  # takes the place of `options.max_norm`
    on_host: bool = False  # whether it stays on the CPU, also on a machine with a GPU
    executor: Executor | None = None  # for a table that is not in TensorFlow's variables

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

    @property
    def padding_row(self) -> Any:
        """A number, or a tensor if the table's size is not known, or None."""
        padding = self.options.padding_idx
        if padding is None or padding >= 0:
            return padding
        return padding + (self.row_count() if self.rows is None else self.rows)

    def row_count(self) -> tf.Tensor:
        if self.rows is None:
            return tf.shape(self.values, tf.int64)[0]
        return tf.constant(self.rows, tf.int64)


def math_type(storage: str) -> tf.DType:
    """The type of sums, and of optimizer state."""
    return tf.float64 if storage == "float64" else tf.float32
