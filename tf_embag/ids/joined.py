"""Joined batches: one tensor whose axis 1 runs over the features."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tf_embag import _assertions, _graphs
from tf_embag._internals import (
    tf_functions,
)
from tf_embag.ids.bags import Bags, size
from tf_embag.ids.conversion import (
    as_integers,
    as_tensor,
    check_weights_type,
    is_ragged,
    is_sparse,
    map_values,
)
from tf_embag.ids.forms import to_bags
from tf_embag.ids.id_tensor import Given, IdTensor
from tf_embag.ids.inputs import FeatureIds, Form, IdRules, Inputs
from tf_embag.ids.limits import NO_ID

_NAME = "joined batch"


def column_form(joined: Any, features: int) -> Form:
    """The form of each feature's ids in a joined batch, which may be symbolic."""
    shape = tf.TensorShape(joined.shape)
    ranks = (3,) if is_ragged(joined) else () if is_sparse(joined) else (2, 3)
    bags_are_ragged = not isinstance(joined, tf.RaggedTensor) or joined.ragged_rank == 2
    if shape.rank not in ranks or shape[1] not in (None, features) or not bags_are_ragged:
        raise ValueError(
            f"A joined batch of {features} features is dense [batch, {features}], dense [batch, "
            f"{features}, bag] or ragged [batch, {features}, None]; got a {type(joined).__name__} "
            f"of shape {shape}. Make one with layer.join, or pass a dict of ids by feature."
        )
    return Form((shape[0], *shape[2:]), is_ragged(joined), is_ragged(joined))


def columns(rules: Mapping[str, IdRules], ids: Any, weights: Any, mask: Any) -> Inputs:
    """The features of a joined batch."""
    _graphs.note_ids(ids, weights, tuple(rules))
    ids = as_tensor(ids, tf.int64)
    form = column_form(ids, len(rules))
    # Strings cannot stand for rows, and floats cannot stand for keys.
    encoders = [rule.encode for rule in rules.values() if rule.encode]
    if encoders and (ids.dtype != tf.string or len(encoders) == len(rules)):
        ids = encoders[0](ids, f"keys of the {_NAME}")
    if ids.dtype not in (tf.int32, tf.int64):
        largest = max(rule.rows or 0 for rule in rules.values()) - 1
        ids = map_values(lambda x: as_integers(x, f"ids of the {_NAME}", largest), ids)
    if weights is not None:
        weights = _in_form_of(ids, as_tensor(weights, tf.float32), "weights")
        check_weights_type(weights, _NAME)
    if mask is not None:
        kept = tf.cast(_in_form_of(ids, as_tensor(mask, tf.bool), "mask"), tf.bool)
        ids = tf.ragged.map_flat_values(tf.where, kept, ids, tf.constant(NO_ID, ids.dtype))
    return _Batch(IdTensor(ids, weights, joined_features=len(rules)), tuple(rules), form).columns()


@dataclass(frozen=True, eq=False)
class _Batch:
    """All features in one tensor. It is taken apart only for an executor that needs bags."""

    tensor: IdTensor
    names: tuple[str, ...]
    form: Form

    def columns(self) -> Inputs:
        return {name: Column(self, column) for column, name in enumerate(self.names)}

    def bags(self, column: int, may_fill: bool) -> Bags:
        name = self.names[column]
        if not self.form.ragged:
            return to_bags(name, *(part[column] for part in self._dense_columns))
        if may_fill and tf_functions.tracing_for_xla():
            return self._ragged.filled_column(name, column)
        return self._ragged.column(name, column)

    @functools.cached_property
    def _dense_columns(self) -> list[list[tf.Tensor]]:
        parts = [part for part in (self.tensor.ids, self.tensor.weights) if part is not None]
        # LiteRT unstacks no int64.
        if _graphs.export_graph() == "convertible" and parts[0].shape[1]:
            return [[part[:, i] for i in range(len(self.names))] for part in parts]
        return [tf.unstack(part, len(self.names), axis=1) for part in parts]

    @functools.cached_property
    def _ragged(self) -> _RaggedColumns:
        return _RaggedColumns(self.tensor.ids, self.tensor.weights, len(self.names))


@dataclass(frozen=True, eq=False)
class Column(FeatureIds):
    """One feature of a joined batch."""

    batch: _Batch
    column: int

    @property
    def form(self) -> Form:
        return self.batch.form

    def bags(self, *, may_fill: bool = True) -> Bags:
        return self.batch.bags(self.column, may_fill)

    def as_given(self, *, strings: bool = False) -> Given:
        return Given(self.batch.tensor, self.column)

    def with_ids(self, tensor: IdTensor) -> Inputs:
        return replace(self.batch, tensor=tensor).columns()


class _RaggedColumns:
    """Takes a ragged joined batch apart, in stock ops."""

    def __init__(self, ids: tf.RaggedTensor, weights: Any, features: int) -> None:
        bags = to_bags(_NAME, ids, weights)
        outer = tf.cast(ids.row_splits, tf.int32)
        complete = tf.reduce_all(outer == tf.range(tf.size(outer)) * features)
        complete &= tf.size(bags.splits) - 1 == (tf.size(outer) - 1) * features
        assertions = _assertions.require(
            complete,
            f"Each example of the {_NAME} must have {features} bags, one for each feature.",
        )
        self._valid = complete & bags.well_formed()
        self._bags = bags.only_if(self._valid, assertions + bags.check_splits())
        self._features, self._examples = features, ids.shape[0]
        splits = tf.cast(self._bags.splits, tf.int32)
        self._starts = tf.reshape(splits[:-1], [-1, features])
        self._lengths = tf.reshape(splits[1:], [-1, features]) - self._starts

    def column(self, name: str, column: int) -> Bags:
        """A feature's own ids, whose number depends on the data."""
        ids, *weights = (parts[column] for parts in self._partitions)
        splits = tf.pad(tf.cumsum(self._lengths[:, column]), [[1, 0]])
        return self._feature(name, ids, splits, *weights)

    def filled_column(self, name: str, column: int) -> Bags:
        """For XLA's static shapes: each bag is filled up to the length of its whole example."""
        splits, example, place = self._by_example
        own = place < tf.gather(tf.pad(self._lengths[:, column], [[0, 1]]), example)
        start = tf.gather(tf.pad(self._starts[:, column], [[0, 1]]), example)
        positions = tf.where(own, start + place, 0)
        ids, *weights = (tf.gather(part, positions) for part in self._values())
        return self._feature(name, ids, splits, *weights).without(~own)

    def _values(self) -> list[tf.Tensor]:
        return [part for part in (self._bags.ids, self._bags.weights) if part is not None]

    @functools.cached_property
    def _partitions(self) -> list[list[tf.Tensor]]:
        feature = self._bags.bag_of_each_id() % self._features
        if _graphs.export_graph() == "convertible":  # LiteRT has no op that partitions
            places = [tf.reshape(tf.where(feature == i), [-1]) for i in range(self._features)]
            return [[tf.gather(part, own) for own in places] for part in self._values()]
        return [tf.dynamic_partition(part, feature, self._features) for part in self._values()]

    @functools.cached_property
    def _by_example(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The examples' splits, and each id's example and place in it."""
        count = tf.size(self._bags.ids)
        splits = tf.concat([self._starts[:, 0], [count]], 0)
        example = self._bags.bag_of_each_id() // self._features
        return splits, example, tf.range(count) - tf.gather(splits, example)

    def _feature(self, name: str, ids: tf.Tensor, splits: tf.Tensor, weights: Any = None) -> Bags:
        splits.set_shape([None if self._examples is None else self._examples + 1])
        bags = to_bags(name, tf.RaggedTensor.from_row_splits(ids, splits, validate=False))
        return replace(bags, weights=weights).only_if(self._valid, [])


def _in_form_of(ids: Any, other: Any, what: str) -> Any:
    same_form = not is_sparse(other) and (
        getattr(other, "ragged_rank", 0) == getattr(ids, "ragged_rank", 0)
    )
    if not same_form or other.shape.rank is None or not other.shape.is_compatible_with(ids.shape):
        raise ValueError(
            f"The {what} of a {_NAME} must have the form and layout of its ids, {ids.shape}; got a "
            f"{type(other).__name__} of shape {other.shape}."
        )
    return other


def join(inputs: Inputs, weighted: bool) -> Any:
    """The ragged joined batch of the features' ids; if `weighted`, also that of their weights."""
    features = [_one_bag_for_each_example(name, ids) for name, ids in inputs.items()]
    assertions = [check for bags in features for check in bags.check_splits()]
    assertions += require_one_batch_size(
        list(inputs), tf.stack([size(x.splits) for x in features]) - 1
    )
    with tf.control_dependencies(assertions):
        splits = tf.stack([tf.cast(bags.splits, tf.int64) for bags in features], 1)
    # Where each bag starts among the ids of all features, laid end to end.
    starts = splits + tf.cumsum(splits[-1], exclusive=True)
    order = tf.ragged.range(tf.reshape(starts[:-1], [-1]), tf.reshape(starts[1:], [-1]))
    layout = tf.RaggedTensor.from_uniform_row_length(order, len(features), validate=False)

    def arrange(parts: list[tf.Tensor]) -> tf.RaggedTensor:
        return layout.with_flat_values(tf.gather(tf.concat(parts, 0), order.values))

    ids = arrange([tf.cast(bags.ids, tf.int64) for bags in features])
    if not weighted:
        return ids
    given = [tf.ones_like(x.ids, tf.float32) if x.weights is None else x.weights for x in features]
    dtype = tf.float64 if any(one.dtype == tf.float64 for one in given) else tf.float32
    return ids, arrange([tf.cast(one, dtype) for one in given])


def require_one_batch_size(names: Sequence[str], sizes: tf.Tensor) -> list[Any]:
    """Raises unless the features have the same number of examples."""
    return _assertions.require(
        tf.reduce_min(sizes, 0) == tf.reduce_max(sizes, 0),
        f"The features {list(names)} have {{sizes}} examples. Give every feature one bag for each "
        "example.",
        lambda: {"sizes": sizes},
    )


def _one_bag_for_each_example(name: str, ids: FeatureIds) -> Bags:
    bags, form = ids.bags(), ids.form
    if form.shape is None or len(form.shape) not in ((2,) if form.varying_bags else (1, 2)):
        raise ValueError(
            f"To be joined, feature '{name}' needs one bag for each example, as [batch] or "
            f"[batch, bag]; got the shape {form.shape}."
        )
    return bags
