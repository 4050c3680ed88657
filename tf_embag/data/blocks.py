"""Puts the columns of many rows into the layout and the order in which batches need them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tf_embag.data.outputs import Output
from tf_embag.keys.hashing import integer_keys

Arrays = Sequence[np.ndarray]  # values, then the lengths of their lists from the outermost in


def arrange(
    outputs: list[Output], columns: Iterable[Arrays], random: np.random.Generator | None = None
) -> tuple[Arrays, ...]:
    """Each output's arrays, from its columns'. `random` shuffles the rows.

    A joined output holds the bags of the first row, one for each column, then those of the next.
    """
    remaining, block, rows = iter(columns), [], None
    for output in outputs:
        parts = list(itertools.islice(remaining, len(output.columns)))
        values, *lengths = parts[0]
        count = len(lengths[0] if lengths else values)
        if rows is None:
            rows = np.arange(count) if random is None else random.permutation(count)
        if output.joined:
            block.append(_joined([_as_bags(*part) for part in parts], rows))
        else:
            block.append(tuple(parts[0]) if random is None else _reordered(rows, *parts[0]))
    return tuple(block)


def _as_bags(values: np.ndarray, lengths: np.ndarray | None = None) -> Arrays:
    if lengths is None:
        values, lengths = values.ravel(), np.full(len(values), math.prod(values.shape[1:]))
    if values.dtype == object:
        # Also when a dataset is made inside a tf.function.
        with tf.init_scope(), tf.device("CPU"):
            values = integer_keys(tf.constant(values, tf.string)).numpy()
    return values, lengths


def _reordered(order: np.ndarray, values: np.ndarray, *nested: np.ndarray) -> Arrays:
    taken = []
    for lengths in nested:
        taken.append(lengths.take(order))
        moves = lengths.cumsum().take(order) - taken[-1].cumsum()
        order = np.repeat(moves, taken[-1])
        order += np.arange(len(order))
    return values.take(order, 0), *taken


def _joined(bags: list[Arrays], rows: np.ndarray) -> Arrays:
    # In Arrow, whose allocator reuses its pages. New pages would cost more than the copying.
    lists = pa.concat_arrays(
        [
            pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), values)
            for values, lengths in bags
        ]
    )
    lists = lists.take((rows[:, None] + len(rows) * np.arange(len(bags))).ravel())
    return lists.flatten().to_numpy(), lists.value_lengths().to_numpy()
