"""Gives the rows of a column the shape of its tensor."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from tf_embag.data import values as convert
from tf_embag.data.contents import Nested, is_string, unnest
from tf_embag.data.values import Column
from tf_embag.keys.hashing import integer_keys


class Converted(NamedTuple):
    """A column's rows, in which a string is a list of bytes."""

    splits: list[np.ndarray]  # of each level of lists, from the first whose length may vary
    values: np.ndarray


def converted(column: Column, nested: Nested) -> Converted:
    lengths, values = _with_levels(column, nested)
    places: np.ndarray | None = None  # of the stored items among all, once padding has been added
    splits: list[np.ndarray] = []
    count = 0
    for length, counts in zip(column.shape, lengths, strict=True):
        if places is not None:
            counts = _spread(counts, places, count, 0)
        places = None
        if length is not None and (counts != length).any():
            places, count = _padded_places(column, counts, length), len(counts) * length
            counts = np.full(len(counts), length)
        if splits or length is None:
            splits.append(_splits(counts))
    if column.dtype != tf.string:
        numbers = convert.numbers(column, values)
        if places is not None:
            numbers = _spread(numbers, places, count, convert.missing(column))
        return Converted(splits, numbers)
    text, offsets = convert.strings(column, values)
    if places is not None:
        offsets = _splits(_spread(np.diff(offsets), places, count, 0))
    return Converted([*splits, offsets], text)


def as_keys(strings: Converted) -> Converted:
    """The strings' integer keys."""
    *splits, offsets = strings.splits
    with tf.init_scope(), tf.device("CPU"):  # also when a dataset is made inside a tf.function
        words = tf.strings.substr(strings.values.tobytes(), offsets[:-1], np.diff(offsets))
        return Converted(splits, integer_keys(words).numpy())


def _with_levels(column: Column, nested: Nested) -> Nested:
    """The rows with as many levels of lists as the column's shape has axes."""
    lengths, values = list(nested.lengths), nested.values
    if len(lengths) < len(column.shape) and column.list_sep and is_string(values.type):
        cells = values.cast(pa.large_string())
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
        inner, values = unnest(pc.split_pattern(cells, column.list_sep))
        lengths += inner
    for length in column.shape[len(lengths) :]:
        # A single value is a list of one. A null is an empty list, but a missing id in a join.
        if pa.types.is_null(values.type) and length != 1:
            present = np.zeros(len(values), bool)
        elif length == 1 or column.joined:
            present = np.ones(len(values), bool)
        else:
            present = ~pc.is_null(values, nan_is_null=True).to_numpy()
        lengths.append(present.astype(np.int64))
        values = values if present.all() else values.filter(present)
    return Nested(lengths, values)


def _padded_places(column: Column, counts: np.ndarray, length: int) -> np.ndarray:
    """Where the items go when each list is filled up to `length`."""
    wrong = counts > length
    if column.dtype.is_floating:  # unlike a bag of ids, a vector with some numbers missing is wrong
        wrong |= (counts > 0) & (counts < length)
    if wrong.any():
        raise ValueError(
            f"Column '{column.name}' has a list of {counts[wrong][0]} values, but its input has "
            f"the length {length}. Correct the row, or use keras.Input([None], ragged=True)."
        )
    shifts = np.arange(len(counts)) * length - _splits(counts)[:-1]
    return np.repeat(shifts, counts) + np.arange(counts.sum())


def _spread(items: np.ndarray, places: np.ndarray, count: int, filler: object) -> np.ndarray:
    spread = np.full(count, filler, items.dtype)
    spread[places] = items
    return spread


def _splits(counts: np.ndarray) -> np.ndarray:
    splits = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=splits[1:])
    return splits
