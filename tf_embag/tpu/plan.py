"""A layer's plan and stores when its tables are on an embedding engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from tf_embag._internals import (
    tf_tpu,
)
from tf_embag.backends.options import Options
from tf_embag.backends.source import Lookup, Source
from tf_embag.ids import places
from tf_embag.ids.bags import Bags
from tf_embag.ids.inputs import Inputs
from tf_embag.ids.limits import NO_ID
from tf_embag.lookup import features, pipeline
from tf_embag.lookup.modes import Mode
from tf_embag.lookup.plan import CallOptions, Plan
from tf_embag.tables.feature import Feature
from tf_embag.tables.store import Store
from tf_embag.tables.store_set import StoreSet
from tf_embag.tables.table import Table
from tf_embag.tpu import host
from tf_embag.tpu.feed import Request
from tf_embag.tpu.tables import EngineTables


class EngineStore(Store):
    def __init__(self, engine: EngineTables, table: Table, weight_name: str) -> None:
        super().__init__(table, weight_name)
        self._engine = engine

    @property
    def variable(self) -> NoReturn:
        raise ValueError(
            f"Table '{self.table.name}' is on the TPU embedding engine, so it has no Keras "
            "variable. Use the layer's get_tables() and set_tables()."
        )

    def read(self) -> np.ndarray:
        return self._engine.read()[self.table.name]

    def write(self, values: Any) -> None:
        self._engine.write([(self.table.name, np.asarray(values))])

    def pack(self, quantized: str) -> NoReturn:
        raise ValueError(
            f"Table '{self.table.name}' is on the TPU embedding engine, which does not support "
            f"{quantized}. Build the model without a TPU, copy the tables into it with "
            "set_tables(), and quantize that model."
        )


class EngineStoreSet(StoreSet):
    """An engine copies all its tables to or from the chips at once."""

    def __init__(self, engine: EngineTables, weight_names: Mapping[str, str]) -> None:
        tables = engine.settings.tables.items()
        super().__init__({n: EngineStore(engine, table, weight_names[n]) for n, table in tables})
        self.engine = engine

    def read(self) -> dict[str, np.ndarray]:
        return self.engine.read()

    def write(self, tables: Mapping[str, np.ndarray]) -> None:
        self.engine.write(tables.items())

    def save(self, entries: Any) -> None:
        for name, values in self.read().items():
            entries[self[name].file_key] = values

    def load(self, entries: Any, names: Sequence[str]) -> None:
        self.write({name: self[name].check_values(entries[self[name].file_key]) for name in names})

    def state_outside_weights(self) -> list[Any]:
        return [self.engine.embedding]


class EnginePlan(Plan):
    """The engine's ids and weights come from the host, so it cannot apply position weights.

    For such a feature it gives a row for each place, and the chip pools those.
    """

    stores: EngineStoreSet

    def enqueue(self, batch: Any, inputs_of: Callable[[Any], Inputs], options: CallOptions) -> None:
        engine = self.stores.engine
        engine.enqueue(
            batch,
            lambda part: self._requests(self.key_step.hashed(inputs_of(part)), {}, options.dtype),
            options.training and engine.trains(options.mode_override),
            options.device_ordinal,
        )

    def bags(self, inputs: Inputs, name: str) -> Bags:
        feature = self.features[name]
        bags = inputs.bags(name, may_fill=False)  # the host needs no static shapes
        if feature.max_length is None:
            return bags
        if not _goes_by_place(feature):
            return places.truncate(bags, feature.max_length)
        sequences = places.to_sequences(bags, feature.max_length)
        # The chip needs these too, for a mask or to pool, and takes only inputs of fixed shape.
        in_step = tf_tpu.tpu_step()[0] is not None
        if in_step and inputs.form(name).varying_bags and not host.is_padded(sequences.tensors()):
            host.move_to_host(name, sequences.tensors())
        return sequences

    def _outputs(self, inputs: Inputs, stepped: dict[str, Bags], options: CallOptions) -> list[Any]:
        engine, mode_override = self.stores.engine, options.mode_override
        requests = self._requests(inputs, stepped, options.dtype)
        training = options.training and engine.trains(mode_override)
        outputs = engine.look_up(requests, mode_override, training)
        return [
            self._pool_places(name, stepped[name], outputs[name], options.dtype)
            if self.features[name].position_weights
            else outputs[name]
            for name in inputs.names
        ]

    def _requests(self, inputs: Inputs, stepped: dict[str, Bags], dtype: str) -> dict[str, Request]:
        requests = {}
        for name in inputs.names:
            feature, bags = self.features[name], stepped.get(name) or self.bags(inputs, name)
            row_type = dtype
            if feature.position_weights:
                feature = Feature(feature.table, combiner=None, max_length=feature.max_length)
                bags, row_type = replace(bags, weights=None), "float32"
            output = features.output_spec(feature, inputs.form(name), row_type)
            requests[name] = Request(bags, output, feature.combiner)
        return requests

    def _pool_places(self, name: str, bags: Bags, rows: tf.Tensor, dtype: str) -> tf.Tensor:
        """Pools `[..., max_length, width]` rows as a small table, which each place reads once."""
        feature, (examples, *inner, length, width) = self.features[name], rows.shape
        table = tf.reshape(rows, [-1, width])
        count = table.shape[0]

        def fitted(values: tf.Tensor) -> tf.Tensor:  # the engine's batch may have another size
            return (
                values
                if count is None
                else tf.reshape(tf.pad(values, [[0, count]])[:count], [count])
            )

        ids = tf.range(tf.shape(table)[0])
        ids = tf.where(fitted(features.kept(feature.table, bags.ids)), ids, NO_ID)
        # The engine marks bad data with NaN. As a bad id, it keeps its bag from sending gradients.
        ids = tf.where(tf.math.is_nan(table[:, 0]), -1, ids)
        splits = tf.cast(tf.range(tf.size(ids) // length + 1) * length, tf.int64)
        own = Bags(name, ids, splits, None if bags.weights is None else fitted(bags.weights))
        own = places.weigh_places(own, self.place_weights(name))
        source = Source.of(feature.table.name, table, Options(sparse=False))
        (pooled,) = pipeline.look_up([Lookup(source, own, feature.combiner)], Mode(), dtype)
        unpooled = [length] if feature.combiner is None else []
        return tf.reshape(pooled, [-1 if examples is None else examples, *inner, *unpooled, width])


def bags_for_each_example(feature: Feature) -> int:
    """How many of the engine's bags stand for one of the feature's."""
    return feature.max_length if _goes_by_place(feature) and feature.max_length else 1


def _goes_by_place(feature: Feature) -> bool:
    return feature.is_sequence or feature.position_weights
