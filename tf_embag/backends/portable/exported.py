"""What the lookups that are traced for an export share.

They are for inference outside XLA, so their shapes may depend on the data: each feature's ids are
cut down to those that count, and the pooling needs no masks.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tensorflow as tf

from tf_embag import _assertions
from tf_embag._graphs import export_graph
from tf_embag._internals import tf_functions
from tf_embag.backends.executor import CallOptions
from tf_embag.backends.lookup import Lookup, Output, sources_of
from tf_embag.backends.options import Options
from tf_embag.backends.portable import combiners
from tf_embag.backends.portable.clipping import clip_rows
from tf_embag.backends.portable.executor import Portable
from tf_embag.backends.portable.screening import Reader, classify
from tf_embag.backends.source import Source
from tf_embag.ids.bags import Bags
from tf_embag.ids.forms import to_bags
from tf_embag.ids.id_tensor import Given, IdTensor
from tf_embag.quantization import PACKED_TYPES, dequantize

# For a column of a joined batch that is looked up apart: none of its ids count, or are bad.
_UNREAD = Reader("", Source("", None, Options(out_of_range="skip"), "float32", 0, 0))


class Column(NamedTuple):
    """One of the features whose bags take turns in a `Bags`; a lone feature is its only column."""

    reader: Reader
    table: tf.Tensor
    combiner: str

    @property
    def source(self) -> Source:
        return self.reader.source

    def gather(self, ids: tf.Tensor) -> tf.Tensor:
        with beside(self.source, self.table):
            return tf.gather(self.table, ids)


def beside(source: Source, table: Any) -> contextlib.AbstractContextManager[Any]:
    """Goes around an op that takes a whole table.

    A process without tf_embag loads even a host table onto its GPU, and the op has to follow it.
    """
    if not source.on_host or export_graph() != "serving":
        return contextlib.nullcontext()
    if isinstance(table, tf.Variable):
        table = tf.compat.v1.get_default_graph().capture(table.handle)
    return tf_functions.colocate_with(table)


@dataclass(frozen=True)
class Sorted:
    """The ids of all the columns. Each tensor but `count` has an entry for each id."""

    readers: list[Reader]
    ids: tf.Tensor
    weights: tf.Tensor | None
    bag: tf.Tensor  # counted within the id's column
    column: tf.Tensor | None  # None for a lone feature
    kept: tf.Tensor
    bad: tf.Tensor | None  # None if every column skips what is out of range
    count: tf.Tensor  # of the bags in every column, or a vector with each one's
    starts: tf.Tensor | None = None  # of each column's ids, where the columns lie end to end

    @classmethod
    def of(
        cls, bags: Bags, columns: Sequence[Column | None], bag: tf.Tensor, place: tf.Tensor
    ) -> Sorted:
        """Takes each id's bag and its place there."""
        readers = [_UNREAD if one is None else one.reader for one in columns]
        ids, count, column = tf.cast(bags.ids, tf.int64), tf.size(bags.splits) - 1, None
        if len(columns) > 1:
            bag, column, count = bag // len(columns), bag % len(columns), count // len(columns)
        kept, bad = classify(ids, readers, column, place)
        return cls(readers, ids, bags.weights, bag, column, kept, bad, count)


@dataclass(frozen=True)
class Entries:
    """The ids of one feature that count, in the order of their bags."""

    ids: tf.Tensor
    bag: tf.Tensor
    weights: tf.Tensor | None
    count: tf.Tensor  # of the bags

    def weighted(self, rows: tf.Tensor) -> tf.Tensor:
        return rows if self.weights is None else rows * self.weights[:, None]

    def largest(self, rows: tf.Tensor) -> tf.Tensor:
        return combiners.largest(self.weighted(rows), self.bag, self.count)

    def divided(self, sums: tf.Tensor, combiner: str) -> tf.Tensor:
        divisors = combiners.divisors(combiner, self.weights, self.bag, self.count, sums.dtype)
        return combiners.divide(sums, divisors)


class Exported(Portable):
    def _pool(self, lookups: Sequence[Lookup], call: CallOptions) -> list[Output]:
        tables = {source: self.read_table(source) for source in sources_of(lookups)}
        given = {one: one.ids.as_given() if _needs_no_steps(one) else None for one in lookups}
        columns = {}
        for one, ids in given.items():
            reader = Reader(one.name, one.source, one.window.length if ids and one.window else None)
            columns[one] = Column(reader, tables[one.source], one.pooling)
        plain = {one: ids for one, ids in given.items() if ids is not None}
        with tf.control_dependencies(self.check(lookups, call) if call.strict_divisors else []):
            together = self.pool_together(plain, columns)
            pooled = {
                one: together[one] if one in together else self._pool_alone(one, ids, columns[one])
                for one, ids in given.items()
            }
        outputs = []
        for one, rows in pooled.items():
            rows = tf.zeros_like(rows) if call.zeros else rows
            if one in together:  # it has its shape, and its own bags are never made
                outputs.append(Output(tf.cast(rows, call.dtype or one.source.storage)))
            else:
                outputs.append(one.output(rows, call.dtype))
        return outputs

    def pool_together(
        self, given: Mapping[Lookup, Given], columns: Mapping[Lookup, Column]
    ) -> dict[Lookup, tf.Tensor]:
        """`[bags, width]` for those lookups that share their ops: here, a joined batch's."""
        joined: dict[IdTensor, dict[int, Lookup]] = {}
        for lookup, (tensor, place) in given.items():
            if place is not None:
                joined.setdefault(tensor, {})[place] = lookup
        pooled: dict[Lookup, tf.Tensor] = {}
        for tensor, own in joined.items():
            places = range(tensor.joined_features or 0)
            read = [columns[own[place]] if place in own else None for place in places]
            by_place = self._pool_columns(_joined_bags(tensor), read)
            pooled |= {lookup: by_place[place] for place, lookup in own.items()}
        return pooled

    def _pool_alone(self, lookup: Lookup, given: Given | None, column: Column) -> tf.Tensor:
        bags = lookup.bags if given is None else lookup.given_bags
        if given is None or given.tensor.offsets is not None:
            bags = replace(bags, splits=_assertions.after(bags.check_splits(), bags.splits))
        return self._pool_columns(bags, [column])[0]

    def _pool_columns(self, bags: Bags, columns: Sequence[Column | None]) -> dict[int, tf.Tensor]:
        pooled, count = self.pool_columns(bags, columns), bags.static_count()
        for place, column in enumerate(columns):
            if column is not None:
                pooled[place].set_shape([count and count // len(columns), column.source.width])
        return pooled

    @abc.abstractmethod
    def read_table(self, source: Source) -> tf.Tensor: ...

    @abc.abstractmethod
    def pool_columns(self, bags: Bags, columns: Sequence[Column | None]) -> dict[int, tf.Tensor]:
        """`[bags, width]` by column, for those that are not None."""


def _needs_no_steps(lookup: Lookup) -> bool:
    """Whether screening its ids as they were given is all that the feature needs."""
    if lookup.combiner is None:
        return lookup.window is None and lookup.ids.form.has_one_id_each
    keeps_last = lookup.window is not None and lookup.window.keep_last
    return lookup.position_weights is None and not keeps_last


def read_rows(column: Column, ids: tf.Tensor) -> tf.Tensor:
    """`[ids, width]` in the math type, within `max_norm`."""
    source, rows = column.source, column.gather(ids)
    if source.storage in PACKED_TYPES:
        assert source.width is not None
        rows = dequantize(rows, source.storage, source.width)
    rows, options = tf.cast(rows, source.math_type), source.options
    if options.max_norm is None:
        return rows
    return clip_rows(rows, options.max_norm, options.norm_type)


def _joined_bags(given: IdTensor) -> Bags:
    """A bag for each feature of the first example, then of the second, and so on."""
    ids, weights, features = given.ids, given.weights, given.joined_features
    if ids.shape.rank == 2:
        ids, weights = ids[..., None], None if weights is None else weights[..., None]
    bags = to_bags("joined", ids, weights)
    if ids.shape[1] == features:
        return bags
    lengths = ids.row_lengths() if isinstance(ids, tf.RaggedTensor) else tf.shape(ids)[1:2]
    ok = tf.reduce_all(lengths == features)
    message = f"Each example of the joined batch must have {features} bags, one for each feature."
    return bags.only_if(ok, _assertions.require(ok, message))
