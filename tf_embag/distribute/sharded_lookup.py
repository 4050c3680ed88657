"""The lookup of tables on parameter servers: each shard pools its own rows.

The worker checks the ids and sends each shard its own. A shard answers with one row for each bag
that has ids there, so never more rows than ids. The worker adds those up, and divides.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tensorflow as tf

from tf_embag import _assertions
from tf_embag._internals import (
    tf_functions,
)
from tf_embag.backends import dispatch
from tf_embag.backends.portable.lookup import zeros_with_gradient_of
from tf_embag.backends.portable.screening import Screened, screen
from tf_embag.backends.portable.winners import first_largest
from tf_embag.backends.source import Lookup, Source, check_one_count, sources_of
from tf_embag.distribute.shards import is_served, place, run_on_server, shards_of
from tf_embag.ids.bags import Bags, size


@dataclass(frozen=True)
class _Share:
    """The part of a call that one shard serves."""

    feature: Lookup  # the shard, and the bags that have ids in it, by the shard's row numbers
    bags: tf.Tensor  # each of those bags' number in the call
    positions: tf.Tensor  # each of those ids' position in the call


def pool_with_shards(features: list[Lookup], strict_divisors: bool, zeros: bool) -> list[tf.Tensor]:
    """As `dispatch.pool_by_backend`, for tables of which some may be sharded or on a server."""
    served = [source for source in sources_of(features) if is_served(source.values)]
    if not served:
        return dispatch.pool_by_backend(features, strict_divisors, zeros)
    if tf_functions.tracing_for_xla():
        raise ValueError(
            f"Table '{served[0].name}' is sharded or on a parameter server, and XLA compiles for "
            "one device. Use jit_compile=False, or compile the dense layers alone."
        )
    screened = [screen(feature, strict_divisors) for feature in features]
    assertions = [check for one in screened for check in one.assertions]
    features = [
        one._replace(bags=replace(one.bags, ids=_assertions.after(assertions, one.bags.ids)))
        for one in features
    ]
    local = [i for i, feature in enumerate(features) if feature.source not in served]
    pooled = dispatch.pool_by_backend([features[i] for i in local], strict_divisors, zeros)
    outputs = dict(zip(local, pooled, strict=True))
    # The worker divides, so a shard has two passes at most: one for sums and one for maxima.
    passes: dict[tuple[Source, str], list[int]] = {}
    for i, (source, _, combiner) in enumerate(features):
        if source in served:
            passes.setdefault((source, "max" if combiner == "max" else "sum"), []).append(i)
    check_one_count([source for source, _ in passes])
    for (source, combiner), users in passes.items():
        parts = [(features[i].bags, screened[i]) for i in users]
        outputs.update(zip(users, _pool_table(source, combiner, parts, zeros), strict=True))
    return [outputs[i] for i in range(len(features))]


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


def _pool_table(
    source: Source, combiner: str, users: list[tuple[Bags, Screened]], zeros: bool
) -> list[tf.Tensor]:
    """A table's features travel as one, since each tensor that crosses is a remote call."""
    counts = [tf.size(screened.invalid) for _, screened in users]
    count = tf.add_n(counts)
    shares = _shares(source, combiner, users, tf.cumsum(counts, exclusive=True))
    bags = tf.concat([share.bags for share in shares], 0)
    if combiner == "max":
        answers = _largest(shares, bags, count)
    else:
        # The weights' gradient through a divisor needs the true sums.
        divided = any(b.weights is not None and s.divisors is not None for b, s in users)
        answers = tf.concat([_sums(share.feature, zeros and not divided) for share in shares], 0)
    totals = tf.split(tf.math.unsorted_segment_sum(answers, bags, count), counts)
    outputs = []
    for (feature_bags, screened), pooled in zip(users, totals, strict=True):
        if screened.divisors is not None:
            usable = screened.divisors[:, None] != 0
            one = tf.ones([], pooled.dtype)
            pooled = tf.where(usable, pooled, 0 * one)
            pooled /= tf.where(usable, screened.divisors[:, None], one)
        if zeros:
            pooled = zeros_with_gradient_of(pooled)
        splits = feature_bags.splits.shape[0]
        pooled.set_shape([splits - 1 if splits else None, source.width])
        outputs.append(pooled)
    return outputs


def _shares(
    source: Source, combiner: str, users: list[tuple[Bags, Screened]], starts: tf.Tensor
) -> list[_Share]:
    ids = tf.concat([tf.where(s.kept, tf.cast(b.ids, tf.int64), -1) for b, s in users], 0)
    columns = [
        tf.concat([screened.bag + starts[i] for i, (_, screened) in enumerate(users)], 0),
        tf.range(tf.size(ids)),
    ]
    if any(bags.weights is not None for bags, _ in users):
        columns.append(tf.concat([_weights(*user, source.math_type) for user in users], 0))
    options = replace(source.options, padding_idx=None, out_of_range="skip")
    shares = []
    for shard, rows, bag, positions, *weights in split_ids(source.values, ids, *columns):
        opens = tf.where(bag > tf.pad(bag, [[1, 0]], constant_values=-1)[:-1])[:, 0]
        bags = Bags(source.name, rows, tf.concat([opens, [size(rows)]], 0), *weights)
        part = replace(source, values=shard, options=options, rows=shard.shape[0])
        shares.append(_Share(Lookup(part, bags, combiner), tf.gather(bag, opens), positions))
    return shares


def _weights(bags: Bags, screened: Screened, dtype: tf.DType) -> tf.Tensor:
    if bags.weights is None:
        return tf.ones_like(bags.ids, dtype)
    weights = tf.cast(bags.weights, dtype)
    if screened.divisors is None:
        return weights
    usable = screened.has_divisor()
    return tf.where(usable, weights, tf.zeros([], dtype))


def _run_share(feature: Lookup, function: Any) -> list[tf.Tensor]:
    weights = feature.bags.weights
    return run_on_server(feature.source.values, function, [] if weights is None else [weights])


def _sums(feature: Lookup, zeros: bool) -> tf.Tensor:
    return _run_share(feature, lambda: dispatch.pool_by_backend([feature], False, zeros))[0]


def _largest(shares: list[_Share], bags: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """The shards' maxima end to end, with zeros for all but each bag's winner in each column."""
    maxima, positions = [], []
    for share in shares:
        pooled, winners = _run_share(share.feature, partial(dispatch.pool_max, share.feature))
        maxima.append(pooled)
        positions.append(tf.gather(share.positions, winners))
    values = tf.concat(maxima, 0)
    wins = first_largest(values, bags, count, tf.concat(positions, 0))
    return tf.where(wins, values, tf.zeros([], values.dtype))
