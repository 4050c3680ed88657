"""The lookup in the few ops that both LiteRT and ONNX have."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_embag.backends.portable.exported import Column, Entries, Exported, Sorted, read_rows
from tf_embag.backends.source import Source
from tf_embag.ids.bags import Bags
from tf_embag.quantization import PACKED_TYPES


class Convertible(Exported):
    """Neither format can raise, so a bad id makes its bag NaN, and bad splits every bag."""

    def read_table(self, source: Source) -> tf.Tensor:
        table = tf.convert_to_tensor(source.values)
        # LiteRT cannot gather from a table of 16-bit floats.
        return table if source.storage in PACKED_TYPES else tf.cast(table, source.math_type)

    def pool_columns(self, bags: Bags, columns: Sequence[Column | None]) -> dict[int, tf.Tensor]:
        bag = bags.bag_of_each_id()
        place = tf.range(tf.size(bag)) - tf.gather(tf.cast(bags.splits, tf.int32), bag)
        screened = Sorted.of(bags, columns, bag, place)
        # The ids that do not count go to a spare bag. It always gets one more, since many of the
        # runtimes' kernels fail on empty tensors.
        count, width = screened.count, len(columns)
        ids = _with_one_more(tf.where(screened.kept, screened.ids, tf.zeros([], tf.int64)), 0)
        bag = _with_one_more(tf.where(screened.kept, screened.bag, count), count)
        weights = None if screened.weights is None else _with_one_more(screened.weights, 0)
        valid = bags.well_formed() & (tf.size(bags.splits) - 1 == count * width)
        faults = tf.fill([(count + 1) * width], tf.cast(~valid, tf.int32))
        if screened.bad is not None:
            slot = screened.bag
            slot = slot if screened.column is None else slot * width + screened.column
            bad = tf.cast(screened.bad, tf.int32)
            faults += tf.math.unsorted_segment_sum(bad, slot, (count + 1) * width)
        faults = tf.reshape(faults, [-1, width])
        pooled = {}
        for i, column in enumerate(columns):
            if column is None:
                continue
            own = [ids, bag] if weights is None else [ids, bag, weights]
            if screened.column is not None:
                places = tf.reshape(tf.where(_with_one_more(screened.column, i) == i), [-1])
                own = [tf.gather(values, places) for values in own]
            dtype = column.source.math_type
            own_weights = None if weights is None else tf.cast(own[2], dtype)
            rows = _pool_column(column, Entries(own[0], own[1], own_weights, count + 1))
            not_a_number = tf.constant(float("nan"), dtype)
            pooled[i] = tf.where(faults[:, i : i + 1] > 0, not_a_number, rows)[:-1]
        return pooled


def _with_one_more(values: tf.Tensor, last: tf.Tensor | int) -> tf.Tensor:
    return tf.concat([values, tf.cast([last], values.dtype)], 0)


def _pool_column(column: Column, entries: Entries) -> tf.Tensor:
    rows = read_rows(column, entries.ids)
    if column.combiner == "max":
        return entries.largest(rows)
    sums = tf.math.unsorted_segment_sum(entries.weighted(rows), entries.bag, entries.count)
    return entries.divided(sums, column.combiner)
