"""How a layer looks up its features: keys become rows, and each feature a `Lookup`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_embag import _graphs
from tf_embag._internals import keras_layers, keras_weights
from tf_embag.backends.executor import CallOptions
from tf_embag.backends.lookup import Lookup
from tf_embag.backends.source import Source
from tf_embag.ids.inputs import Inputs
from tf_embag.keys import step as key_step
from tf_embag.keys.feature_keys import KeyedFeature, TableRules
from tf_embag.lookup import features
from tf_embag.lookup.execution import execute, executor_for
from tf_embag.lookup.modes import as_read
from tf_embag.tables.feature import Feature
from tf_embag.tables.store import Store
from tf_embag.tables.store_set import StoreSet


class Plan:
    def __init__(
        self,
        declared: Mapping[str, Feature],
        stores: StoreSet,
        position_weights: Mapping[str, Any],
        concatenate: bool,
    ) -> None:
        self.features, self.stores = dict(declared), stores
        self.position_weights, self.concatenate = dict(position_weights), concatenate

    def look_up(self, inputs: Inputs, call: CallOptions) -> Any:
        """The outputs by feature, or the one concatenated output."""
        if self.concatenate:
            for name, ids in inputs.items():
                features.check_one_row_each(name, self.features[name], ids.form)
        call = replace(call, concatenate=self.concatenate)

        def look_up_rows(rows: Inputs, frozen: bool) -> Any:
            own = replace(call, mode_override="inference") if frozen else call
            return self._look_up_rows(rows, own)

        trains = call.training and call.mode_override != "inference"
        trains = trains and any(store.trainable for store in self.stores.values())
        outputs = key_step.look_up(inputs, self._keyed(inputs), trains, look_up_rows)
        masks = [keras_layers.get_keras_mask(output) for output in tf.nest.flatten(outputs)]
        _graphs.note_outputs([outputs, masks])
        return outputs

    def enqueue(self, batch: Any, inputs_of: Callable[[Any], Inputs], call: CallOptions) -> None:
        """Hands over the next step's batch, if the tables are where there is a queue."""

        def lookups_of(part: Any) -> list[Lookup]:
            inputs = inputs_of(part)
            return self._lookups(key_step.hashed(inputs, self._keyed(inputs)), call)

        for executor in {executor_for(store.source()) for store in self.stores.values()}:
            executor.enqueue(batch, lookups_of, call)

    def _look_up_rows(self, inputs: Inputs, call: CallOptions) -> Any:
        outputs = execute(list(map(_with_weights_read, self._lookups(inputs, call))), call)
        for values, mask in outputs:
            if mask is not None:
                keras_layers.set_keras_mask(values, mask)
        if self.concatenate:
            return outputs[0].values
        return {name: output.values for name, output in zip(inputs, outputs, strict=True)}

    def _lookups(self, inputs: Inputs, call: CallOptions) -> list[Lookup]:
        used = dict.fromkeys(self.features[name].table.name for name in inputs)
        sources = {name: _source(self.stores[name], call) for name in used}
        lookups = []
        for name, ids in inputs.items():
            feature = self.features[name]
            source, weights = sources[feature.table.name], self.position_weights.get(name)
            masked = features.has_mask(feature, ids.form)
            lookups.append(
                Lookup(name, source, ids, feature.combiner, feature.window, weights, masked)
            )
        return lookups

    def _keyed(self, inputs: Inputs) -> dict[str, KeyedFeature]:
        """Those of the given features that take raw keys."""
        keyed = {name: self.features[name] for name in inputs if self.features[name].table.keys}
        rules = {}
        for table in {feature.table.name: feature.table for feature in keyed.values()}.values():
            store = self.stores[table.name]
            rules[table.name] = TableRules(
                table.name, table.hashed_rows, table.left_out_key, store.keys, store.trainable
            )
        return {name: KeyedFeature(rules[x.table.name], x.window) for name, x in keyed.items()}


def _with_weights_read(lookup: Lookup) -> Lookup:
    """Only a step reads position weights: an enqueue would fetch them from a TPU for nothing."""
    if lookup.position_weights is None:
        return lookup
    weights = tf.convert_to_tensor(keras_weights.unwrap(lookup.position_weights))
    return replace(lookup, position_weights=tf.cast(weights, lookup.source.math_type))


def _source(store: Store, call: CallOptions) -> Source:
    source = store.source()
    if store.table.keys is not None:  # a key without a row may be -1, which keeps its position
        source = replace(source, options=replace(source.options, out_of_range="skip"))
    # In Keras's stateless scope the values are a tensor, which cannot be rewritten.
    trained = call.training and store.trainable and not isinstance(source.values, tf.Tensor)
    return as_read(source, call, trained)
