"""Turns each form of ids (ragged, sparse, dense, offsets) into `Bags`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_embag import _assertions
from tf_embag._internals import (
    tf_tpu,
)
from tf_embag.ids.bags import Bags, index_type, size
from tf_embag.ids.conversion import as_integers, as_tensor, check_weights_type
from tf_embag.ids.limits import MAX_BAGS


def to_bags(
    name: str,
    ids: Any,
    weights: Any = None,
    offsets: Any = None,
    *,
    include_last_offset: bool = False,
    rows: int | None = None,
    mask: Any = None,
) -> Bags:
    """The bags of one feature. `rows` is its table's size, which float ids must be able to name."""
    ids = as_tensor(ids, tf.int64)
    if isinstance(ids, tf.SparseTensor) and ids.dtype.is_floating:
        raise TypeError(
            f"Feature '{name}' is a SparseTensor of {ids.dtype.name}. If it is a multi-hot matrix, "
            "convert it with tf_embag.from_multi_hot; if its values are ids, keep them integers, "
            'as with keras.Input(..., sparse=True, dtype="int64").'
        )
    if offsets is None:
        bags = _bags_of(name, ids)
    else:
        bags = _from_offsets(name, ids, as_tensor(offsets, tf.int64), include_last_offset)
    if weights is not None:
        weights = as_tensor(weights, tf.float32)
        check_weights_type(weights, name)
        bags, flat = _aligned(bags, ids, weights, "weights")
        bags = replace(bags, weights=flat)
    largest = None if rows is None else rows - 1
    bags = replace(bags, ids=as_integers(bags.ids, f"ids of feature '{name}'", largest))
    if mask is not None:
        bags, flat = _aligned(bags, ids, as_tensor(mask, tf.bool), "mask")
        bags = bags.without(~tf.cast(flat, tf.bool))
    return bags


def from_coordinates(
    name: str,
    coordinates: tf.Tensor,
    ids: tf.Tensor,
    batch_shape: list[Any],
    weights: tf.Tensor | None = None,
    bag_length: Any = None,
) -> Bags:
    """Bags from a sparse tensor's parts, in any order. The last column is the place in the bag."""
    shape = tf.stack([tf.cast(dim, tf.int64) for dim in batch_shape] or [tf.constant(1, tf.int64)])
    outer, place = coordinates[:, :-1], coordinates[:, -1]
    if not batch_shape:
        outer = tf.zeros_like(coordinates)
    count, assertions = _bag_count(name, shape)
    assertions += _one_value_each(f"Feature '{name}'", coordinates, ids)
    outside = tf.reduce_any((outer < 0) | (outer >= shape), 1) | (place < 0)
    if bag_length is not None:
        outside |= place >= bag_length
    assertions += _assertions.require_none(
        outside,
        f"Feature '{name}' has the index {{index}} at position {{position}}, which is outside "
        "its shape. Correct the indices or the shape.",
        index=coordinates,
    )
    bag = _assertions.after(assertions, _bag_numbers(coordinates, shape, len(batch_shape)))
    lengths = tf.math.unsorted_segment_sum(tf.ones_like(bag), bag, tf.cast(count, tf.int32))
    splits = tf.cast(tf.pad(tf.cumsum(lengths), [[1, 0]]), tf.int64)
    order = _reading_order(bag, place, bag_length)

    def shape_ids(rows: tf.Tensor) -> Any:
        if not batch_shape:
            return rows
        ragged = tf.RaggedTensor.from_row_splits(rows, splits, validate=False)
        for axis in reversed(range(1, len(batch_shape))):
            ragged = tf.RaggedTensor.from_uniform_row_length(
                ragged, tf.cast(batch_shape[axis], tf.int64), tf.reduce_prod(shape[:axis]), False
            )
        return ragged

    def shape_bags(rows: tf.Tensor) -> tf.Tensor:
        static = [dim if isinstance(dim, int) else None for dim in batch_shape]
        return _reshape(rows, shape[: len(batch_shape)], tf.TensorShape(static))

    weights = None if weights is None else _permute(weights, order)
    bags = Bags(name, tf.gather(ids, order), splits, weights, shape_bags, shape_ids)
    return bags.only_if(~tf.reduce_any(outside), assertions)


def _bags_of(name: str, ids: Any) -> Bags:
    if isinstance(ids, tf.RaggedTensor):
        return _from_ragged(name, ids)
    if isinstance(ids, tf.SparseTensor):
        return _from_sparse(name, ids)
    return _from_dense(name, ids)


def _from_dense(name: str, ids: tf.Tensor) -> Bags:
    rank = ids.shape.rank
    if rank == 0:
        raise ValueError(f"Feature '{name}' is a scalar; ids need at least one axis.")
    shape = tf.shape(ids, index_type())
    batch_rank = tf.maximum(tf.rank(ids) - 1, 1) if rank is None else max(rank - 1, 1)
    batch_shape = shape[:batch_rank]
    static = ids.shape if rank is None else ids.shape[:batch_rank]
    # Only empty bags can outnumber the ids, which already fit in memory.
    may_be_empty = rank is None or (rank > 1 and not ids.shape[-1])
    count = _bag_count(name, batch_shape)[0] if may_be_empty else tf.reduce_prod(batch_shape)
    return Bags(
        name,
        tf.reshape(ids, [-1]),
        tf.cast(tf.range(count + 1) * tf.reduce_prod(shape[batch_rank:]), tf.int64),
        shape_bags=lambda rows: _reshape(rows, batch_shape, static),
        shape_ids=lambda rows: _reshape(rows, shape, ids.shape),
    )


def _from_ragged(name: str, ids: tf.RaggedTensor) -> Bags:
    if isinstance(ids.values, tf.Tensor) and ids.values.shape.rank in (1, None):
        splits = tf.cast(ids.row_splits, tf.int64)
        return Bags(name, _vector(ids.values), splits, shape_ids=ids.with_values)
    inner = _bags_of(name, ids.values)

    def shape_bags(rows: tf.Tensor) -> Any:
        pooled = inner.shape_bags(rows)
        if ids.uniform_row_length is None or isinstance(pooled, tf.RaggedTensor):
            return ids.with_values(pooled)
        outer = tf.cast([ids.nrows(), ids.uniform_row_length], tf.int32)
        dense = tf.reshape(pooled, tf.concat([outer, tf.shape(pooled)[1:]], 0))
        dense.set_shape(ids.shape[:2].concatenate(pooled.shape[1:]))  # LiteRT has no EnsureShape
        return dense

    return replace(
        inner, shape_bags=shape_bags, shape_ids=lambda rows: ids.with_values(inner.shape_ids(rows))
    )


def _from_sparse(name: str, ids: tf.SparseTensor) -> Bags:
    *batch_shape, bag_length = _sparse_shape(name, ids)
    return from_coordinates(name, ids.indices, ids.values, batch_shape, bag_length=bag_length)


def _sparse_shape(name: str, ids: tf.SparseTensor) -> list[Any]:
    """Each size, as an integer where it is known and else as a tensor."""
    rank = ids.shape.rank or ids.indices.shape[-1]
    if not rank:
        raise ValueError(f"The rank of sparse feature '{name}' must be known, and at least 1.")
    static = ids.shape.with_rank(rank)
    return [ids.dense_shape[axis] if dim is None else dim for axis, dim in enumerate(static)]


def _from_offsets(name: str, ids: Any, offsets: Any, include_last_offset: bool) -> Bags:
    for label, value in (("ids", ids), ("offsets", offsets)):
        if not isinstance(value, tf.Tensor) or value.shape.rank not in (1, None):
            raise ValueError(
                f"With offsets, the {label} of feature '{name}' must be a dense vector; got a "
                f"{_describe(value)}. Other forms of ids mark their own bags: leave offsets out."
            )
    ids = _vector(ids)
    splits = tf.cast(as_integers(_vector(offsets), f"offsets of feature '{name}'"), tf.int64)
    if not include_last_offset:
        splits = tf.concat([splits, [size(ids)]], 0)
    return Bags(
        name,
        ids,
        splits,
        shape_ids=lambda rows: tf.RaggedTensor.from_row_splits(rows, splits, validate=False),
    )


def _aligned(bags: Bags, ids: Any, other: Any, what: str) -> tuple[Bags, tf.Tensor]:
    """The values of `other`, one for each id, and the bags held to its having their layout."""
    message = f"The {what} of feature '{bags.name}' must have the form and layout of its ids"
    same_form = all(
        isinstance(ids, form) == isinstance(other, form)
        for form in (tf.RaggedTensor, tf.SparseTensor)
    )
    same_form = same_form and getattr(ids, "ragged_rank", 0) == getattr(other, "ragged_rank", 0)
    if not same_form or not ids.shape.is_compatible_with(other.shape):
        raise ValueError(f"{message}; got a {_describe(other)} for a {_describe(ids)}.")
    if isinstance(ids, tf.SparseTensor):
        # Each is put in reading order, so that their entries need not come in one order.
        shape = _sparse_shape(bags.name, ids)
        (layout, _), (other_layout, flat) = (
            _sorted_entries(x, shape, bags.name) for x in (ids, other)
        )
        pairs = [(layout, other_layout), (ids.dense_shape, other.dense_shape)]
    elif isinstance(ids, tf.RaggedTensor):
        flat = other.flat_values
        pairs = list(zip(ids.nested_row_splits, other.nested_row_splits, strict=True))
        pairs.append((tf.shape(ids.flat_values), tf.shape(flat)))
    else:
        flat = other
        pairs = [(tf.shape(ids), tf.shape(other))]
    ok = tf.reduce_all([_identical(a, b) for a, b in pairs if a is not b])
    assertions = _assertions.require(
        ok, f"{message}, but their bags differ in number or in length."
    )
    return bags.only_if(ok, assertions), _assertions.after(assertions, tf.reshape(flat, [-1]))


def _identical(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    a, b = (tf.cast(tf.reshape(x, [-1]), tf.int64) for x in (a, b))
    common = tf.minimum(tf.size(a), tf.size(b))
    return (tf.size(a) == tf.size(b)) & tf.reduce_all(a[:common] == b[:common])


def _one_value_each(subject: str, indices: tf.Tensor, values: tf.Tensor) -> list[Any]:
    return _assertions.require(
        tf.shape(indices)[0] == tf.size(values),
        f"{subject} has {{indices}} sample indices for {{values}} values; it needs one for each.",
        lambda: {"indices": tf.shape(indices)[0], "values": tf.size(values)},
    )


def _sorted_entries(
    sparse: tf.SparseTensor, shape: list[Any], name: str
) -> tuple[tf.Tensor, tf.Tensor]:
    assertions = _one_value_each(
        f"A sparse tensor of feature '{name}'", sparse.indices, sparse.values
    )
    bag = _bag_numbers(sparse.indices, sparse.dense_shape, len(shape) - 1)
    order = _reading_order(bag, sparse.indices[:, -1], shape[-1])
    return tf.gather(sparse.indices, order), _permute(
        sparse.values, _assertions.after(assertions, order)
    )


def _permute(values: tf.Tensor, order: tf.Tensor) -> tf.Tensor:
    # The reshape turns the gather's IndexedSlices gradient into a dense one.
    return tf.gather(tf.reshape(values, [-1]), order)


def _bag_numbers(coordinates: tf.Tensor, shape: tf.Tensor, batch_rank: int) -> tf.Tensor:
    """Each entry's bag, in int32: every bag's number fits, and a TPU has no 64-bit scan."""
    outer, sizes = tf.cast(coordinates, tf.int32), tf.cast(shape, tf.int32)
    bag = outer[:, 0] if batch_rank else tf.zeros_like(outer[:, 0])
    for axis in range(1, batch_rank):
        bag = bag * sizes[axis] + outer[:, axis]
    return bag


def _reading_order(bag: tf.Tensor, place: tf.Tensor, bag_length: Any) -> tf.Tensor:
    """The stable order by bag, then place. Most input is in order, and is spared the sorts."""
    if isinstance(bag_length, int) and bag_length <= tf.int32.max:
        place = tf.cast(place, tf.int32)

    def sort() -> tf.Tensor:
        by_place = tf.argsort(place, stable=True)
        return tf.gather(by_place, tf.argsort(tf.gather(bag, by_place), stable=True))

    # A TPU's MLIR bridge merges conditions that test the same thing, and then fails on the result.
    if tf_tpu.tpu_step()[0] is not None:
        return sort()
    rising = (bag[1:] > bag[:-1]) | ((bag[1:] == bag[:-1]) & (place[1:] >= place[:-1]))
    return tf.cond(tf.reduce_all(rising), lambda: tf.range(tf.size(bag)), sort)


def _bag_count(name: str, batch_shape: tf.Tensor) -> tuple[tf.Tensor, list[Any]]:
    """The number of bags, refused before anything of that size is made."""
    estimate = tf.reduce_prod(tf.cast(batch_shape, tf.float64))  # int64 could wrap
    assertions = _assertions.require(
        (estimate <= MAX_BAGS) & tf.reduce_all(batch_shape >= 0),
        f"Feature '{name}' has the batch shape {{shape}}, but a call takes 0 to {MAX_BAGS} bags. "
        "Correct the shape, or use smaller batches.",
        lambda: {"shape": batch_shape},
    )
    return _assertions.after(assertions, tf.reduce_prod(batch_shape)), assertions


def _reshape(rows: tf.Tensor, outer: tf.Tensor, static: tf.TensorShape) -> tf.Tensor:
    if static.rank != 1:
        # XLA cannot reshape a dynamic dimension, such as a short last batch, to an int64 shape.
        dtype = index_type()
        rows_shape = tf.concat([tf.cast(outer, dtype), tf.shape(rows, dtype)[1:]], 0)
        width = rows.shape[1:]
        rows = tf.reshape(rows, rows_shape)
        rows.set_shape(static.concatenate(width))
    else:
        rows.set_shape([static[0], None])
    return rows


def _vector(values: tf.Tensor) -> tf.Tensor:
    return values if values.shape.rank == 1 else tf.ensure_shape(values, [None])


def _describe(value: Any) -> str:
    form = "dense tensor" if isinstance(value, tf.Tensor) else type(value).__name__
    return f"{form} of shape {value.shape}"
