"""The arguments that our ops share: made from sources, or read from one call for another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf

from tf_embag._internals import (
    tf_gradients,
)
from tf_embag.backends.source import Source
from tf_embag.ids.bags import one_each

NO_PADDING = -(2**63)

_PER_FEATURE = ("weighted", "feature_names")
_PER_TABLE = ("table_names", "combiners", "paddings", "skip_out_of_range", "scale_by_frequency")
_DIRECT = (
    *("forms", "weight_layouts", "joined_features", "concatenate", "rows", "widths"),
    *("feature_names", "feature_inputs", "columns", "max_lengths", "table_ids"),
    *_PER_TABLE,
)
FEATURE_INPUTS = ("ids", "splits", "weights")
BACKWARD_INPUTS = (*FEATURE_INPUTS, "upstreams", "divisors", "winners")

Arguments = dict[str, list[Any]]


def on_device(device: str) -> AbstractContextManager[None]:
    """Keeps ops on a table's kind of device, and its number, but within the current task."""
    spec = tf.DeviceSpec.from_string(device).replace(job=None, replica=None, task=None)
    return tf.device(spec.to_string()) if spec.device_type else nullcontext()


def table_input(source: Source) -> Any:
    """A variable goes in as its handle, since reading it may copy all of it."""
    if not isinstance(source.values, tf.Variable):
        return source.values
    return source.values.handle if source.frozen else tf_gradients.watched_handle(source.values)


def table_attributes(sources: Sequence[Source]) -> Arguments:
    """Those that are the same in every call."""
    options = [source.options for source in sources]
    return {
        "table_names": [source.name for source in sources],
        "paddings": [NO_PADDING if one.padding_idx is None else one.padding_idx for one in options],
        "skip_out_of_range": [one.out_of_range == "skip" for one in options],
        "scale_by_frequency": [one.scale_grad_by_freq for one in options],
        "rows": [-1 if source.rows is None else source.rows for source in sources],
        "widths": [-1 if source.width is None else source.width for source in sources],
    }


def norm_attributes(sources: Sequence[Source]) -> Arguments:
    """As text, because an op's float attributes have single precision."""
    return {
        "max_norms": [repr(source.options.max_norm or math.inf) for source in sources],
        "norm_types": [repr(source.options.norm_type) for source in sources],
    }


def gradient_attributes(sources: Sequence[Source]) -> Arguments:
    return {
        "gradients": [
            "none" if source.frozen else "sparse" if source.options.sparse else "dense"
            for source in sources
        ],
        "clip_gradients": [source.clip_gradient for source in sources],
    }


def direct_arguments(op: Any, tensors: Sequence[tf.Tensor]) -> dict[str, Any]:
    """The features of a direct op. `tensors` are its inputs from its ids to its weights."""
    arguments = {name: op.get_attr(name) for name in _DIRECT}
    weights = sum(tf.compat.as_str(one) != "none" for one in arguments["weight_layouts"])
    end = len(tensors) - weights
    return arguments | {"id_tensors": list(tensors[:end]), "weights": list(tensors[end:])}


class BackwardCall:
    """The features of an op on `Bags`. `tensors` are all their BACKWARD_INPUTS, flat."""

    def __init__(self, op: Any, tensors: Sequence[tf.Tensor]) -> None:
        count = len(tensors) // len(BACKWARD_INPUTS)
        self._per_table = {name: op.get_attr(name) for name in _PER_TABLE}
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
