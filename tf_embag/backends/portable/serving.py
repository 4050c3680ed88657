"""The lookup of a portable SavedModel on a CPU: few nodes, and TensorFlow's fused segment ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_embag.backends.portable.exported import Column, Entries, Exported, Sorted, read_rows
from tf_embag.backends.portable.grouping import index_type
from tf_embag.backends.portable.screening import refuse_bad_ids
from tf_embag.backends.source import Source
from tf_embag.ids.bags import Bags
from tf_embag.quantization import PACKED_TYPES, TRAILER_BYTES, TRAILER_TYPES

_SEGMENT_OPS = {
    "sum": tf.sparse.segment_sum,
    "mean": tf.sparse.segment_mean,
    "sqrtn": tf.sparse.segment_sqrt_n,
}


class Serving(Exported):
    """Bad data is an error."""

    def read_table(self, source: Source) -> tf.Tensor:
        table = source.values
        if source.storage in PACKED_TYPES:  # a GPU can gather bytes only from a variable
            return table
        if isinstance(table, tf.Variable):  # a plain read copies it, once any sparse op has run
            table = table.read_value_no_copy()
        return tf.stop_gradient(table) if source.frozen else table

    def pool_columns(self, bags: Bags, columns: Sequence[Column | None]) -> dict[int, tf.Tensor]:
        # One op, which also refuses bad splits, and is faster than `value_rowids`.
        sparse = tf.raw_ops.RaggedTensorToSparse(
            rt_nested_splits=[bags.splits], rt_dense_values=bags.ids
        )
        bag, place = tf.unstack(sparse.sparse_indices, 2, axis=1)

        def screened() -> list[list[tf.Tensor]]:
            return _kept_by_column(Sorted.of(bags, columns, bag, place))

        first, ids = columns[0], tf.cast(bags.ids, tf.int64)
        if len(columns) == 1 and first is not None and _keeps_every_row(first):
            # Most requests have nothing to leave out, and one pass shows that. As unsigned
            # numbers, negative ids are past the end of the table.
            all_count = tf.reduce_max(tf.bitcast(ids, tf.uint64), 0) < first.source.rows
            as_given = [part for part in (ids, bag, bags.weights) if part is not None]
            kept = [tf.cond(all_count, lambda: as_given, lambda: screened()[0])]
        else:
            kept = screened()
        count, pooled = tf.size(bags.splits) - 1, {}
        count = count // len(columns) if len(columns) > 1 else count
        for i, (column, (ids, bag, *weights)) in enumerate(zip(columns, kept, strict=True)):
            if column is not None:
                own = tf.cast(weights[0], column.source.math_type) if weights else None
                pooled[i] = _pool_column(column, Entries(ids, bag, own, count))
        return pooled


def _keeps_every_row(column: Column) -> bool:
    return column.reader.max_length is None and column.source.options.padding_idx is None


def _kept_by_column(found: Sorted) -> list[list[tf.Tensor]]:
    """For each column: the ids that count, their bags, and their weights if there are any."""
    checks = []
    if found.bad is not None:
        checks = refuse_bad_ids(
            found.bad, found.ids, found.bag, found.readers, found.column, static_shapes=False
        )
    with tf.control_dependencies(checks):
        if found.column is None:
            part = tf.cast(found.kept, tf.int32)
        else:
            part = tf.where(found.kept, tf.cast(found.column, tf.int32) + 1, 0)
    whole = [one for one in (found.ids, found.bag, found.weights) if one is not None]
    parts = [tf.dynamic_partition(one, part, len(found.readers) + 1)[1:] for one in whole]
    return [list(own) for own in zip(*parts, strict=True)]


def _pool_column(column: Column, entries: Entries) -> tf.Tensor:
    source, combiner, weights = column.source, column.combiner, entries.weights
    if combiner == "max":
        return entries.largest(read_rows(column, entries.ids))
    unclipped = source.options.max_norm is None
    in_place = unclipped and source.storage == source.math_type.name
    segment_op = _SEGMENT_OPS[combiner if weights is None else "sum"]

    def reduce(rows: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        return segment_op(rows, indices, entries.bag, num_segments=entries.count)

    if in_place and weights is None:
        return reduce(column.table, entries.ids)
    # The bags are a sparse matrix of weights. A GPU's product takes no more than 2**31 values.
    if in_place and index_type(source.rows, source.width) == tf.int32:
        shape = tf.stack([tf.cast(entries.count, tf.int64), source.row_count()])
        matrix = tf.SparseTensor(tf.stack([entries.bag, entries.ids], 1), weights, shape)
        pooled = tf.sparse.sparse_dense_matmul(matrix, column.table)
    elif unclipped and source.storage in PACKED_TYPES:
        pooled = _pool_packed(column, entries, reduce)
    else:
        rows = entries.weighted(read_rows(column, entries.ids))
        pooled = reduce(rows, tf.range(tf.size(entries.ids)))
    return pooled if weights is None else entries.divided(pooled, combiner)


def _pool_packed(column: Column, entries: Entries, reduce: Any) -> tf.Tensor:
    """Pools the scaled codes and the minimums apart, which saves passes over ids x width.

    For the same reason the trailer's bytes are pooled along with the codes, and dropped after.
    """
    mode, width = column.source.storage, column.source.width
    assert width is not None
    packed, trailer = tf.gather(column.table, entries.ids), TRAILER_BYTES[mode]
    floats = tf.reshape(packed[:, -trailer:], [-1, 2, 1, trailer // 2])
    floats = tf.cast(tf.bitcast(floats, TRAILER_TYPES[mode]), tf.float32)
    if entries.weights is not None:
        floats *= entries.weights[:, None, None]
    scale, minimum = tf.unstack(floats, 2, axis=1)
    each = tf.range(tf.size(entries.ids))

    def pool_codes(codes: tf.Tensor) -> tf.Tensor:
        return reduce(tf.cast(codes, tf.float32) * scale, each)

    if mode == "int8":
        pooled = pool_codes(packed)
    else:
        halves = tf.bitwise.bitwise_and(packed, 15), tf.bitwise.right_shift(packed, 4)
        pooled = tf.reshape(tf.stack([*map(pool_codes, halves)], 2), [-1, 2 * packed.shape[1]])
    return pooled[:, :width] + reduce(minimum, each)
