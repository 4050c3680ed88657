"""Reads and writes chosen rows of a variable in stock ops, without moving it off its device."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tf_embag.backends.choice import device_kind
from tf_embag.backends.portable.grouping import safe_indices

_SPAN_BYTES = 2**25  # rewriting a span takes about eight times this much of the GPU's memory


def gather_rows(variable: tf.Variable, rows: Any) -> tf.Tensor:
    rows = safe_indices(tf.convert_to_tensor(rows), variable)
    if _holds_bytes_on_a_gpu(variable):  # which has no kernel to gather them from a tensor
        return variable.sparse_read(rows)
    # `sparse_read` would make every later plain read of the variable copy it.
    return tf.gather(variable.read_value_no_copy(), rows)


def scatter_rows(variable: tf.Variable, rows: tf.Tensor, values: tf.Tensor) -> tf.Operation | None:
    """Overwrites distinct rows."""
    if _holds_bytes_on_a_gpu(variable) and tf.executing_eagerly():
        _rewrite_spans(variable, np.asarray(rows, np.int64), np.asarray(values))
        return None
    return tf.raw_ops.ResourceScatterUpdate(
        resource=variable.handle, indices=safe_indices(rows, variable), updates=values
    )


def _holds_bytes_on_a_gpu(variable: tf.Variable) -> bool:
    return variable.dtype == tf.uint8 and device_kind(variable.device) == "GPU"


def _rewrite_spans(variable: tf.Variable, rows: np.ndarray, values: np.ndarray) -> None:
    """A GPU scatters integers by copying the whole variable to the host and back.

    So each span of consecutive rows is merged with its new rows on the GPU, and assigned whole.
    """
    order = np.argsort(rows)
    spans = rows[order] // max(_SPAN_BYTES // variable.shape[1], 1)
    for own in np.split(order, np.flatnonzero(np.diff(spans)) + 1) if len(rows) else ():
        start, stop = rows[own[0]], rows[own[-1]] + 1
        # Zero stands for a row that stays. float16 holds every number up to 256.
        marked = tf.cast(tf.constant(values[own]), tf.float16) + 1
        new = tf.math.unsorted_segment_sum(marked, rows[own] - start, stop - start)
        old = variable.sparse_read(tf.range(start, stop, dtype=tf.int64))
        merged = tf.where(new > 0, tf.cast(tf.maximum(new - 1, 0), tf.uint8), old)
        begin, end, strides = (tf.constant([x], tf.int64) for x in (start, stop, 1))
        tf.raw_ops.ResourceStridedSliceAssign(
            ref=variable.handle, begin=begin, end=end, strides=strides, value=merged
        )
