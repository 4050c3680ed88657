"""The arguments of the ops that take `Bags`, read from one call for another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_embag.backends.native.arguments import NO_PADDING, PER_TABLE, Arguments
from tf_embag.ids.bags import one_each

_PER_FEATURE = ("weighted", "feature_names")
FEATURE_INPUTS = ("ids", "splits", "weights")
BACKWARD_INPUTS = (*FEATURE_INPUTS, "upstreams", "divisors", "winners")


class BackwardCall:
    """The features of an op on `Bags`. `tensors` are all their BACKWARD_INPUTS, flat."""

    def __init__(self, op: Any, tensors: Sequence[tf.Tensor]) -> None:
        count = len(tensors) // len(BACKWARD_INPUTS)
        self._per_table = {name: op.get_attr(name) for name in (*PER_TABLE, "combiners")}
        self._per_feature = {name: op.get_attr(name) for name in _PER_FEATURE} | {
            name: tensors[i * count : (i + 1) * count] for i, name in enumerate(BACKWARD_INPUTS)
        }

    def of_table(self, table: int, features: Sequence[int]) -> Arguments:
        """One table, with some of its features."""
        arguments = {name: [own[f] for f in features] for name, own in self._per_feature.items()}
        arguments |= {name: [own[table]] for name, own in self._per_table.items()}
        return arguments | {"table_ids": [0] * len(features)}


def slices_arguments(name: str, ids: tf.Tensor, values: tf.Tensor) -> Arguments:
    """Slices as a backward pass: a bag for each id, with `[n, width]` values as its upstream."""
    empty = tf.zeros([0], values.dtype)
    one = {
        "ids": ids,
        "splits": one_each(ids),
        "weights": empty,
        "upstreams": values,
        "divisors": empty,
        "winners": tf.zeros([0], tf.int32),
        "weighted": False,
        "feature_names": "gradient",
        "table_ids": 0,
        "table_names": name,
        "combiners": "sum",
        "paddings": NO_PADDING,
        "skip_out_of_range": False,
        "scale_by_frequency": False,
    }
    return {key: [value] for key, value in one.items()}


def join(tables: Iterable[Arguments]) -> Arguments:
    """The arguments of one call for all the tables."""
    joined: Arguments = {}
    for table, arguments in enumerate(tables):
        for name, values in arguments.items():
            joined.setdefault(name, []).extend(
                [table] * len(values) if name == "table_ids" else values
            )
    return joined
