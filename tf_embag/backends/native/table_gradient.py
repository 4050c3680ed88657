"""A table's gradient, from the sums that a gradient op gives for its touched rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Self

import tensorflow as tf

from tf_embag.backends import library
from tf_embag.backends.native import arguments
from tf_embag.backends.portable.clipping import clip_rows
from tf_embag.backends.source import math_type


@dataclass(frozen=True, eq=False)
class TableReading:
    """How a lookup op read one of its tables."""

    values: tf.Tensor  # or a variable's handle
    storage: str
    rows: int  # -1 where unknown, like the width
    width: int
    max_norm: str
    norm_type: str
    kind: str  # of its gradient: "none", "sparse" or "dense"
    clip_gradient: bool

    @classmethod
    def all_of(cls, op: Any) -> list[Self]:
        storage = tf.compat.as_str(op.get_attr("storage"))
        sizes = [op.get_attr(name) for name in ("rows", "widths")]
        texts = [
            map(tf.compat.as_str, op.get_attr(name))
            for name in ("max_norms", "norm_types", "gradients")
        ]
        columns = zip(op.inputs, *sizes, *texts, op.get_attr("clip_gradients"), strict=False)
        return [cls(values, storage, *fields) for values, *fields in columns]

    @property
    def trains(self) -> bool:
        return self.kind != "none"

    @property
    def sums_type(self) -> tf.DType:
        return math_type(self.storage) if self._clips() else tf.as_dtype(self.storage)

    def gradient(self, rows: tf.Tensor, sums: tf.Tensor) -> Any:
        if self._clips():  # the clip acts on each row alone, so its gradient can follow the sums
            unclipped = self.gather(rows)
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(unclipped)
                result = clip_rows(unclipped, float(self.max_norm), float(self.norm_type))
            sums = tf.cast(tape.gradient(result, unclipped, sums), self.storage)
        if self.kind == "dense":
            return tf.scatter_nd(rows[:, None], sums, self.shape())
        narrow = 0 <= self.rows < 2**31  # as in the zero slices of a tf.cond's other branch
        return tf.IndexedSlices(sums, rows, self.shape(tf.int32 if narrow else tf.int64))

    def _clips(self) -> bool:
        return self.clip_gradient and math.isfinite(float(self.max_norm))

    def shape(self, dtype: tf.DType = tf.int64) -> tf.Tensor:
        if min(self.rows, self.width) >= 0:
            return tf.constant([self.rows, self.width], dtype)
        return arguments.shape_of(self.values, dtype)

    def gather(self, rows: tf.Tensor) -> tf.Tensor:
        """Rows through our own op: after a stock gather, each dense read would copy the table."""
        shape = [None if size < 0 else size for size in (self.rows, self.width)]
        lookup = arguments.rows_of("table", self.values, self.storage, shape, rows)
        result = library.ops().embag_direct_lookup(
            tables=[self.values],
            **arguments.of_lookups([lookup]),
            **arguments.norm_attributes([lookup.source]),
            T=math_type(self.storage),
            storage=self.storage,
            N=1,
            shapes=[tf.TensorShape([None, shape[1]])],
            gradients=["sparse"],
            clip_gradients=[False],
        )
        return result.pooled[0]
