"""The executor of tables on an embedding engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tf_embag._internals import tf_tpu
from tf_embag.backends.executor import CallOptions, Executor
from tf_embag.backends.lookup import Lookup, Output, are_used
from tf_embag.backends.options import Options
from tf_embag.backends.source import Source
from tf_embag.ids import places
from tf_embag.ids.bags import Bags
from tf_embag.ids.limits import NO_ID
from tf_embag.lookup import features
from tf_embag.lookup.execution import execute
from tf_embag.tables.feature import Feature
from tf_embag.tpu import host
from tf_embag.tpu.feed import Request
from tf_embag.tpu.tables import EngineTables


@dataclass(frozen=True)
class Engine(Executor):
    """The engine's ids and weights come from the host, so it cannot apply position weights.

    For such a feature it gives a row for each place, and the chip pools those.
    """

    tables: EngineTables

    has_queue = True

    def pool(self, lookups: Sequence[Lookup], call: CallOptions) -> list[Output]:
        bags = {lookup: _bags(lookup) for lookup in lookups}
        requests = {one.name: self._request(one, bags[one], call.dtype) for one in lookups}
        pooled = self.tables.look_up(requests, call.mode_override, self._trains(call))
        outputs = []
        for lookup, own in bags.items():
            rows, source, mask = pooled[lookup.name], lookup.source, None
            if lookup.position_weights is not None:
                rows = _pool_places(lookup, own, rows, call.dtype)
            if lookup.masked:
                mask = own.shape_ids(are_used(own.ids, source.options, source.rows)[:, None])[
                    ..., 0
                ]
            outputs.append(Output(rows, mask))
        return outputs

    def enqueue(
        self, batch: Any, lookups_of: Callable[[Any], list[Lookup]], call: CallOptions
    ) -> None:
        def requests_of(part: Any) -> dict[str, Request]:
            return {
                one.name: self._request(one, _bags(one), call.dtype) for one in lookups_of(part)
            }

        self.tables.enqueue(batch, requests_of, self._trains(call), call.device_ordinal)

    def _trains(self, call: CallOptions) -> bool:
        return call.training and self.tables.trains(call.mode_override)

    def _request(self, lookup: Lookup, bags: Bags, dtype: str) -> Request:
        combiner, length = lookup.combiner, lookup.window and lookup.window.length
        if lookup.position_weights is not None:
            combiner, bags, dtype = None, replace(bags, weights=None), "float32"
        table = self.tables.settings.features[lookup.name]
        feature = Feature(table, combiner=combiner, max_length=length)
        return Request(bags, features.output_spec(feature, lookup.ids.form, dtype), combiner)


def bags_for_each_example(feature: Feature) -> int:
    """How many of the engine's bags stand for one of the feature's."""
    goes_by_place = feature.is_sequence or feature.position_weights
    return feature.max_length if goes_by_place and feature.max_length else 1


def _bags(lookup: Lookup) -> Bags:
    bags = lookup.ids.bags(may_fill=False)  # the host needs no static shapes
    if lookup.window is None:
        return bags
    if not lookup.is_sequence and lookup.position_weights is None:
        return places.truncate(bags, lookup.window)
    sequences = places.to_sequences(bags, lookup.window)
    # The chip needs these too, for a mask or to pool, and takes only inputs of fixed shape.
    in_step = tf_tpu.tpu_step()[0] is not None
    if in_step and lookup.ids.form.varying_bags and not host.is_padded(sequences.tensors()):
        host.move_to_host(lookup.name, sequences.tensors())
    return sequences


def _pool_places(lookup: Lookup, bags: Bags, rows: tf.Tensor, dtype: str) -> tf.Tensor:
    """Pools `[..., max_length, width]` rows as a small table, which each place reads once."""
    source, (examples, *inner, length, width) = lookup.source, rows.shape
    table = tf.reshape(rows, [-1, width])
    count = table.shape[0]

    def fitted(values: tf.Tensor) -> tf.Tensor:  # the engine's batch may have another size
        if count is None:
            return values
        return tf.reshape(tf.pad(values, [[0, count]])[:count], [count])

    ids = tf.range(tf.shape(table)[0])
    ids = tf.where(fitted(are_used(bags.ids, source.options, source.rows)), ids, NO_ID)
    # The engine marks bad data with NaN. As a bad id, it keeps its bag from sending gradients.
    ids = tf.where(tf.math.is_nan(table[:, 0]), -1, ids)
    splits = tf.cast(tf.range(tf.size(ids) // length + 1) * length, tf.int64)
    own = Bags(lookup.name, ids, splits, None if bags.weights is None else fitted(bags.weights))
    own = places.weigh_places(own, places.Window(length), lookup.position_weights)
    small = Source.of(source.name, table, Options(sparse=False))
    (pooled,) = execute([Lookup.of_bags(small, own, lookup.combiner)], CallOptions(dtype=dtype))
    unpooled = [length] if lookup.combiner is None else []
    shape = [-1 if examples is None else examples, *inner, *unpooled, width]
    return tf.reshape(pooled.values, shape)
