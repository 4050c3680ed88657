"""The lookup in stock ops with static shapes, valid both inside and outside XLA."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_embag import _assertions, _gpu
from tf_embag._internals import (
    tf_functions,
    tf_gradients,
)
from tf_embag.backends import ordering
from tf_embag.backends.lookup import Lookup, sources_of
from tf_embag.backends.portable import combiners
from tf_embag.backends.portable.clipping import clip_rows
from tf_embag.backends.portable.grouping import Groups, index_type, note_in_range
from tf_embag.backends.portable.screening import Screened
from tf_embag.backends.source import Source
from tf_embag.quantization import PACKED_TYPES, dequantize


def pool(lookups: Sequence[Lookup], assertions: list[Any], zeros: bool) -> list[tf.Tensor]:
    """`[bags, width]` for each lookup, in its table's math type, once the assertions hold."""
    outputs = {}
    for source in sources_of(lookups):
        users = [lookup for lookup in lookups if lookup.source is source]
        ids = [user.bags.ids for user in users]
        kept = tf.concat([user.screened.kept for user in users], 0)
        # One gather for all of a table's features gives the table one gradient.
        rows = _read(source, _assertions.after(assertions, _row_numbers(source, ids, kept)), kept)
        for user, part in zip(users, _split_like(ids, rows), strict=True):
            pooled = _combine(user, part)
            if zeros:
                pooled = zeros_with_gradient_of(pooled)
            not_a_number = tf.cast(float("nan"), pooled.dtype)
            pooled = tf.where(user.screened.invalid[:, None], not_a_number, pooled)
            pooled.set_shape([user.bags.static_count(), source.width])
            outputs[user] = pooled
    return [outputs[lookup] for lookup in lookups]


def pool_max(lookup: Lookup) -> tuple[tf.Tensor, tf.Tensor]:
    source, bags, screened = lookup.source, lookup.bags, lookup.screened
    ids = _assertions.after(screened.assertions, _row_numbers(source, [bags.ids], screened.kept))
    rows = _read(source, ids, screened.kept)
    values = rows if bags.weights is None else rows * tf.cast(bags.weights, rows.dtype)[:, None]
    count = tf.size(screened.invalid)
    bag = _bag_or_extra(screened, screened.kept)
    wins = combiners.first_largest(values, bag, count + 1)
    positions = tf.where(wins, tf.range(tf.size(ids))[:, None], -1)
    winners = tf.math.unsorted_segment_max(positions, bag, count + 1)[:-1]
    return _combine(lookup, rows), tf.maximum(winners, -1)


def _split_like(ids: list[tf.Tensor], rows: tf.Tensor) -> list[tf.Tensor]:
    """The rows of each vector of ids, from those of all of them."""
    if len(ids) == 1:
        return [rows]
    sizes = [tf.size(one) for one in ids]
    if not tf_functions.tracing_for_xla() or all(one.shape[0] is not None for one in ids):
        return tf.split(rows, sizes)
    # XLA cannot split at sizes that it learns only while running, as in a TPU's short last batch.
    # The reshape turns the gather's IndexedSlices gradient into a dense one.
    rows, starts = tf.reshape(rows, tf.shape(rows)), tf.cumsum(sizes, exclusive=True)
    return [tf.gather(rows, starts[i] + tf.range(size)) for i, size in enumerate(sizes)]


def _row_numbers(source: Source, ids: list[tf.Tensor], kept: tf.Tensor) -> tf.Tensor:
    """The kept ids, and row 0 in place of the others."""
    dtype = tf.int64 if _gpu.is_target() else index_type(source.rows, source.values.shape[1])
    return tf.where(kept, tf.concat([tf.cast(one, dtype) for one in ids], 0), tf.zeros([], dtype))


def _read(source: Source, ids: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
    note_in_range(ids, source.rows)
    with ordering.reading_table():
        return _rows(source, ids, kept)


def _rows(source: Source, ids: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
    options, table = source.options, source.values
    if source.storage in PACKED_TYPES:
        assert source.width is not None
        rows = dequantize(tf.gather(table, ids), source.storage, source.width)
    elif source.frozen:
        rows = tf.cast(tf.stop_gradient(tf.gather(table, ids)), source.math_type)
    else:
        if not options.sparse:  # a reshape's gradient is dense
            table = tf.reshape(table, tf.shape(table, tf.int64))
        rows = _merge_gradients(source, ids, kept, tf.cast(tf.gather(table, ids), source.math_type))
    if options.max_norm is None:
        return rows
    clipped = clip_rows(rows, options.max_norm, options.norm_type)
    return (
        clipped if source.clip_gradient else tf_gradients.with_gradient(clipped, rows, _unchanged)
    )


def zeros_with_gradient_of(values: tf.Tensor) -> tf.Tensor:
    """What `"backward_pass_only"` gives."""
    return tf_gradients.with_gradient(tf.zeros_like(values), values, _unchanged)


def _unchanged(upstream: Any) -> Any:
    return upstream


def _merge_gradients(source: Source, ids: tf.Tensor, kept: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`rows`, whose gradient has each row's sum at the row's first id, and zeros at the others."""

    def gradient(upstream: Any) -> tf.Tensor:
        count = tf.size(ids)
        first = tf.where(kept, Groups.of(ids, source.rows).first_of_each_id(), -1)
        sums = tf.math.unsorted_segment_sum(upstream, first, count)
        if source.options.scale_grad_by_freq:
            uses = tf.cast(combiners.count(kept, first, count), sums.dtype)
            sums /= tf.maximum(uses, 1)[:, None]
        return sums

    return tf_gradients.with_gradient(rows, rows, gradient)


def _combine(lookup: Lookup, rows: tf.Tensor) -> tf.Tensor:
    screened, zero = lookup.screened, tf.zeros([], rows.dtype)
    count, divisors, kept = tf.size(screened.invalid), screened.divisors, screened.kept
    weights = lookup.bags.weights
    if weights is not None:
        if divisors is not None:
            kept &= screened.has_divisor()
        weights = tf.where(kept, tf.cast(weights, rows.dtype), zero)[:, None]
    bag = _bag_or_extra(screened, kept)
    if lookup.combiner == "max":
        wins = combiners.first_largest(rows if weights is None else rows * weights, bag, count + 1)
        rows = tf.where(wins, rows, zero)
        if weights is not None:  # masked on both sides, since 0 * inf is NaN
            rows *= tf.where(wins, weights, zero)
    elif weights is not None:
        rows *= weights
    return combiners.divide(_sum_by_bag(rows, bag, count + 1)[:-1], divisors)


def _bag_or_extra(screened: Screened, kept: tf.Tensor) -> tf.Tensor:
    """The ids that are not kept go to an extra bag, which is dropped."""
    return tf.where(kept, screened.bag, tf.size(screened.invalid, screened.bag.dtype))


def _sum_by_bag(rows: tf.Tensor, bag: tf.Tensor, bags: tf.Tensor) -> tf.Tensor:
    """A segment sum. The stock gradient makes a second pass to clear negative segments."""
    sums = tf.math.unsorted_segment_sum(rows, bag, bags)
    return tf_gradients.with_gradient(sums, rows, lambda g: tf.gather(tf.convert_to_tensor(g), bag))
