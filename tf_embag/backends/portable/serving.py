"""The lookup of a portable SavedModel on a CPU: few nodes, and TensorFlow's fused segment ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_embag.backends.lookup import Lookup
from tf_embag.backends.portable.exported import Column, Entries, Exported, Sorted, beside, read_rows
from tf_embag.backends.portable.grouping import index_type
from tf_embag.backends.portable.screening import Reader, classify, refuse_bad_ids
from tf_embag.backends.source import Source
from tf_embag.ids.bags import Bags
from tf_embag.ids.conversion import values_of
from tf_embag.ids.end_to_end import FEWEST_TOGETHER, EndToEnd, check_splits
from tf_embag.ids.id_tensor import Given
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
        with beside(source, table):
            if isinstance(table, tf.Variable):  # a plain read copies it, once any sparse op has run
                table = table.read_value_no_copy()
            return tf.stop_gradient(table) if source.frozen else table

    def pool_columns(self, bags: Bags, columns: Sequence[Column | None]) -> dict[int, tf.Tensor]:
        bag, place = _bags_and_places(bags.ids, bags.splits)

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
        count = tf.size(bags.splits) - 1
        count = count // len(columns) if len(columns) > 1 else count
        return _pool_each(columns, kept, [count] * len(columns))

    def pool_together(
        self, given: Mapping[Lookup, Given], columns: Mapping[Lookup, Column]
    ) -> dict[Lookup, tf.Tensor]:
        """Many features of one form are also screened together, end to end."""
        pooled = super().pool_together(given, columns)
        by_form: dict[Any, dict[Lookup, Any]] = {}
        for lookup, ids in given.items():
            if (form := _common_form(ids)) is not None:
                by_form.setdefault(form, {})[lookup] = ids.tensor.ids
        for own in by_form.values():
            if len(own) < FEWEST_TOGETHER:
                continue
            read = [columns[lookup] for lookup in own]
            found = _sorted_end_to_end(list(own.values()), [column.reader for column in read])
            outputs = _pool_each(read, _kept_by_column(found), tf.unstack(found.count, len(read)))
            for i, (lookup, ids) in enumerate(own.items()):
                pooled[lookup] = outputs[i]
                outputs[i].set_shape([ids.shape[0], lookup.source.width])
        return pooled


def _common_form(given: Given) -> tuple[bool, int] | None:
    """Whether the ids are ragged, and their rank. None unless each example has one plain bag."""
    tensor, ids = given.tensor, given.tensor.ids
    if given.column is not None or tensor.weights is not None or tensor.offsets is not None:
        return None
    if isinstance(ids, tf.SparseTensor) or ids.shape.rank > 2:
        return None
    return isinstance(ids, tf.RaggedTensor), ids.shape.rank


def _sorted_end_to_end(features: list[Any], readers: list[Reader]) -> Sorted:
    ids = EndToEnd([tf.cast(values_of(one), tf.int64) for one in features])
    column = ids.owner
    if isinstance(features[0], tf.RaggedTensor):
        splits = EndToEnd([tf.cast(one.row_splits, tf.int64) for one in features])
        subjects = [f"The row splits of feature '{reader.name}'" for reader in readers]
        with tf.control_dependencies(check_splits(splits, ids.sizes, subjects)):
            starts = splits.values + tf.gather(ids.starts, splits.owner)
        bag, place = _bags_and_places(ids.values, starts)
        bag, counts = bag - tf.gather(splits.starts, column), splits.sizes - 1
    else:
        shapes = tf.stack(tf.shape_n([tf.cast(one, tf.int64) for one in features], tf.int64))
        within = ids.positions - tf.gather(ids.starts, column)
        lengths = tf.gather(tf.reduce_prod(shapes[:, 1:], 1), column)
        bag, place, counts = within // lengths, within % lengths, shapes[:, 0]
    kept, bad = classify(ids.values, readers, column, place)
    counts = tf.cast(counts, tf.int32)
    return Sorted(readers, ids.values, None, bag, column, kept, bad, counts, ids.starts)


def _bags_and_places(ids: tf.Tensor, splits: tf.Tensor) -> list[tf.Tensor]:
    # One op, which also refuses bad splits, and is faster than `value_rowids`.
    sparse = tf.raw_ops.RaggedTensorToSparse(rt_nested_splits=[splits], rt_dense_values=ids)
    return tf.unstack(sparse.sparse_indices, 2, axis=1)


def _keeps_every_row(column: Column) -> bool:
    return column.reader.max_length is None and column.source.options.padding_idx is None


def _kept_by_column(found: Sorted) -> list[list[tf.Tensor]]:
    """For each column: the ids that count, their bags, and their weights if there are any."""
    checks = []
    if found.bad is not None:
        checks = refuse_bad_ids(
            found.bad,
            found.ids,
            found.bag,
            found.readers,
            found.column,
            found.starts,
            static_shapes=False,
        )
    with tf.control_dependencies(checks):
        if found.column is None:
            part = tf.cast(found.kept, tf.int32)
        else:
            part = tf.where(found.kept, tf.cast(found.column, tf.int32) + 1, 0)
    whole = [one for one in (found.ids, found.bag, found.weights) if one is not None]
    parts = [tf.dynamic_partition(one, part, len(found.readers) + 1)[1:] for one in whole]
    return [list(own) for own in zip(*parts, strict=True)]


def _pool_each(
    columns: Sequence[Column | None], kept: list[list[tf.Tensor]], counts: Sequence[tf.Tensor]
) -> dict[int, tf.Tensor]:
    """A table that a segment op reads in place takes few nodes. Other like ones share theirs."""
    pooled: dict[int, tf.Tensor] = {}
    alike: dict[Any, dict[int, tuple[Column, Entries]]] = {}
    for i, (column, (ids, bag, *weights)) in enumerate(zip(columns, kept, strict=True)):
        if column is None:
            continue
        source, options = column.source, column.source.options
        own = tf.cast(weights[0], source.math_type) if weights else None
        entries = Entries(ids, bag, own, counts[i])
        if _is_read_in_place(column):
            pooled[i] = _pool_column(column, entries)
        else:
            kind = (
                source.storage,
                source.width,
                column.combiner,
                options.max_norm,
                options.norm_type,
            )
            alike.setdefault(kind, {})[i] = column, entries
    for group in alike.values():
        if len(group) < FEWEST_TOGETHER:
            pooled |= {i: _pool_column(*pair) for i, pair in group.items()}
        else:
            pooled.update(zip(group, _pool_alike(list(group.values())), strict=True))
    return pooled


def _pool_alike(pairs: list[tuple[Column, Entries]]) -> list[tf.Tensor]:
    """The rows in use of like tables make one small table, whose bags are all of theirs."""
    rows = tf.concat([column.gather(entries.ids) for column, entries in pairs], 0)
    counts = tf.stack([entries.count for _, entries in pairs])
    bags = EndToEnd([entries.bag for _, entries in pairs])
    bag = bags.values + tf.gather(tf.cumsum(tf.cast(counts, tf.int64), exclusive=True), bags.owner)
    column, first = pairs[0]
    weights = None if first.weights is None else tf.concat([one.weights for _, one in pairs], 0)
    source = replace(column.source, values=rows, rows=None)
    small = Column(column.reader._replace(source=source), rows, column.combiner)
    pooled = _pool_column(small, Entries(bags.positions, bag, weights, tf.reduce_sum(counts)))
    return tf.split(pooled, counts, num=len(pairs))


def _is_read_in_place(column: Column) -> bool:
    source = column.source
    unchanged = source.options.max_norm is None and source.storage == source.math_type.name
    return unchanged and column.combiner != "max"


def _pool_column(column: Column, entries: Entries) -> tf.Tensor:
    source, combiner, weights = column.source, column.combiner, entries.weights
    if combiner == "max":
        return entries.largest(read_rows(column, entries.ids))
    unclipped, in_place = source.options.max_norm is None, _is_read_in_place(column)
    segment_op = _SEGMENT_OPS[combiner if weights is None else "sum"]

    def reduce(rows: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        return segment_op(rows, indices, entries.bag, num_segments=entries.count)

    if in_place and weights is None:
        with beside(source, column.table):
            return reduce(column.table, entries.ids)
    # The bags are a sparse matrix of weights. A GPU's product takes no more than 2**31 values.
    if in_place and index_type(source.rows, source.width) == tf.int32:
        shape = tf.stack([tf.cast(entries.count, tf.int64), source.row_count()])
        matrix = tf.SparseTensor(tf.stack([entries.bag, entries.ids], 1), weights, shape)
        with beside(source, column.table):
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
    packed, trailer = column.gather(entries.ids), TRAILER_BYTES[mode]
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
