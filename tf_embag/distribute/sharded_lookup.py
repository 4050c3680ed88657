"""The lookup of tables on parameter servers: each shard pools its own rows.

The worker checks the ids and sends each shard its own. A shard answers with one row for each bag
that has ids there, so never more rows than ids. The worker adds those up, and divides.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tf_embag._internals import tf_functions
from tf_embag.backends import dispatch
from tf_embag.backends.executor import CallOptions, Executor
from tf_embag.backends.lookup import Lookup, Output, check_one_count
from tf_embag.backends.portable import combiners
from tf_embag.backends.portable.lookup import zeros_with_gradient_of
from tf_embag.backends.source import Source
from tf_embag.distribute.shards import on_server, place, run_on_server, shards_of
from tf_embag.ids.bags import Bags, size


@dataclass(frozen=True)
class Sharded(Executor):
    def pool(self, lookups: Sequence[Lookup], call: CallOptions) -> list[Output]:
        if tf_functions.tracing_for_xla():
            raise ValueError(
                f"Table '{lookups[0].source.name}' is sharded or on a parameter server, and XLA "
                "compiles for one device. Use jit_compile=False, or compile the dense layers alone."
            )
        # The worker divides, so a shard has two passes at most: one for sums and one for maxima.
        passes = dispatch.group(lookups, lambda one: (one.source, one.combiner == "max"))
        check_one_count([source for source, _ in passes])
        checks = self.check(lookups, call)
        pooled: dict[Lookup, tf.Tensor] = {}
        for users in passes.values():
            pooled.update(zip(users, _pool_table(users, checks, call.zeros), strict=True))
        return [lookup.output(pooled[lookup], call.dtype) for lookup in lookups]

    def rewrite_ids(self, source: Source, variable: Any, ids: tf.Tensor) -> None:
        assert source.rewrite is not None
        for shard, rows in split_ids(variable, ids):
            part = replace(source, values=shard, rewrite=source.rewrite._replace(on_server=True))
            with on_server(shard):
                dispatch.executor_for(part).rewrite_ids(part, shard, rows)


@dataclass(frozen=True)
class _Share:
    """The part of a call that one shard serves."""

    lookup: Lookup  # the shard, and the bags that have ids in it, by the shard's row numbers
    bags: tf.Tensor  # each of those bags' number in the call
    positions: tf.Tensor  # each of those ids' position in the call

    def sums(self, zeros: bool) -> tf.Tensor:
        source = self.lookup.source
        call = CallOptions("backward_pass_only" if zeros else "unspecified", dtype=source.math_type)
        executor = dispatch.executor_for(source)
        return self._run(lambda: [executor.pool([self.lookup], call)[0].values])[0]

    def maxima(self) -> list[tf.Tensor]:
        return self._run(lambda: dispatch.executor_for(self.lookup.source).pool_max(self.lookup))

    def _run(self, function: Any) -> list[tf.Tensor]:
        weights = self.lookup.bags.weights
        others = [] if weights is None else [weights]
        return run_on_server(self.lookup.source.values, function, others)


def split_ids(table: Any, ids: tf.Tensor, *others: tf.Tensor) -> list[tuple[Any, ...]]:
    """For each shard: the shard, its rows among the int64 `ids`, and their entries of `others`.

    Negative ids go to no shard.
    """
    shards = shards_of(table)
    firsts = tf.constant([place(shard).first_row for shard in shards], tf.int64)
    owner = tf.searchsorted(firsts, ids, side="right")  # counted from 1
    rows = ids - tf.gather(tf.pad(firsts, [[1, 0]]), owner)
    if max(shard.shape[0] for shard in shards) < 2**31:  # half the bytes to send
        rows = tf.cast(rows, tf.int32)
    parts = [tf.dynamic_partition(part, owner, len(shards) + 1)[1:] for part in (rows, *others)]
    return list(zip(shards, *parts, strict=True))


def _pool_table(users: list[Lookup], checks: list[Any], zeros: bool) -> list[tf.Tensor]:
    """A table's features travel as one, since each tensor that crosses is a remote call."""
    counts = [tf.size(user.screened.invalid) for user in users]
    count = tf.add_n(counts)
    shares = _shares(users, checks, tf.cumsum(counts, exclusive=True))
    bags = tf.concat([share.bags for share in shares], 0)
    if users[0].combiner == "max":
        answers = _largest(shares, bags, count)
    else:
        # The weights' gradient through a divisor needs the true sums.
        divided = any(x.bags.weights is not None and x.screened.divisors is not None for x in users)
        answers = tf.concat([share.sums(zeros and not divided) for share in shares], 0)
    totals = tf.split(tf.math.unsorted_segment_sum(answers, bags, count), counts)
    outputs = []
    for user, sums in zip(users, totals, strict=True):
        pooled = combiners.divide(sums, user.screened.divisors)
        pooled = zeros_with_gradient_of(pooled) if zeros else pooled
        pooled.set_shape([user.bags.static_count(), user.source.width])
        outputs.append(pooled)
    return outputs


def _shares(users: list[Lookup], checks: list[Any], starts: tf.Tensor) -> list[_Share]:
    source, combiner = users[0].source, "max" if users[0].combiner == "max" else "sum"
    with tf.control_dependencies(checks):
        ids = tf.concat([user.kept_ids() for user in users], 0)
    columns = [
        tf.concat([tf.cast(x.screened.bag, tf.int32) + starts[i] for i, x in enumerate(users)], 0),
        tf.range(tf.size(ids)),
    ]
    if any(user.bags.weights is not None for user in users):
        columns.append(tf.concat([_weights(user) for user in users], 0))
    options = replace(source.options, padding_idx=None, out_of_range="skip")
    shares = []
    for shard, rows, bag, positions, *weights in split_ids(source.values, ids, *columns):
        opens = tf.where(bag > tf.pad(bag, [[1, 0]], constant_values=-1)[:-1])[:, 0]
        bags = Bags(source.name, rows, tf.concat([opens, [size(rows)]], 0), *weights)
        part = replace(source, values=shard, options=options, rows=shard.shape[0])
        shares.append(
            _Share(Lookup.of_bags(part, bags, combiner), tf.gather(bag, opens), positions)
        )
    return shares


def _weights(lookup: Lookup) -> tf.Tensor:
    bags, screened, dtype = lookup.bags, lookup.screened, lookup.source.math_type
    if bags.weights is None:
        return tf.ones_like(bags.ids, dtype)
    weights = tf.cast(bags.weights, dtype)
    if screened.divisors is None:
        return weights
    return tf.where(screened.has_divisor(), weights, tf.zeros([], dtype))


def _largest(shares: list[_Share], bags: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """The shards' maxima end to end, with zeros for all but each bag's winner in each column."""
    maxima, positions = [], []
    for share in shares:
        pooled, winners = share.maxima()
        maxima.append(pooled)
        positions.append(tf.gather(share.positions, winners))
    values = tf.concat(maxima, 0)
    wins = combiners.first_largest(values, bags, count, tf.concat(positions, 0))
    return tf.where(wins, values, tf.zeros([], values.dtype))
