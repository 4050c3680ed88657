"""How a layer looks up its features. It is decided once, so a call only supplies tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tf_embag import _assertions
from tf_embag._internals import (
    keras_layers,
    keras_weights,
)
from tf_embag.backends.source import Lookup, math_type
from tf_embag.distribute import devices
from tf_embag.ids.bags import Bags
from tf_embag.ids.inputs import Inputs
from tf_embag.ids.joined import require_one_batch_size
from tf_embag.lookup import features, pipeline
from tf_embag.lookup.direct import DirectRoute
from tf_embag.lookup.keys import KeyStep
from tf_embag.lookup.modes import Mode
from tf_embag.tables.feature import Feature
from tf_embag.tables.store_set import StoreSet


@dataclass(frozen=True)
class CallOptions:
    """The settings that can differ from call to call."""

    mode_override: str
    training: bool  # whether the call may write to the tables
    dtype: str  # of the outputs
    device_ordinal: int


class Plan:
    """The lookup of a layer whose tables are in its weights."""

    def __init__(
        self,
        declared: Mapping[str, Feature],
        stores: StoreSet,
        position_weights: Mapping[str, Any],
        concatenate: bool,
    ) -> None:
        self.features, self.stores = dict(declared), stores
        self.position_weights, self.concatenate = dict(position_weights), concatenate
        self.key_step = KeyStep(self.features, stores)
        self._direct = DirectRoute(self.features, concatenate)

    def look_up(self, inputs: Inputs, options: CallOptions) -> Any:
        """The outputs by feature, or the one concatenated output."""
        if self.concatenate:
            for name in inputs.names:
                features.check_one_row_each(name, self.features[name], inputs.form(name))

        def look_up_rows(rows: Inputs, frozen: bool) -> Any:
            own = replace(options, mode_override="inference") if frozen else options
            return self._look_up_rows(rows, own)

        trains = options.training and options.mode_override != "inference"
        return self.key_step.look_up(inputs, trains, look_up_rows)

    def _look_up_rows(self, inputs: Inputs, options: CallOptions) -> Any:
        # Features without pooling, or with position weights, need steps that no kernel takes.
        stepped = {
            name: self.bags(inputs, name) for name in inputs.names if self._has_steps(inputs, name)
        }
        outputs = self._outputs(inputs, stepped, options)
        if self.concatenate:
            return outputs[0] if len(outputs) == 1 else _concatenate(inputs.names, outputs)
        by_name = dict(zip(inputs.names, outputs, strict=True))
        for name, bags in stepped.items():
            if features.has_mask(self.features[name], inputs.form(name)):
                keras_layers.set_keras_mask(
                    by_name[name], features.mask_of(self.features[name], bags)
                )
        return by_name

    def enqueue(self, batch: Any, inputs_of: Callable[[Any], Inputs], options: CallOptions) -> None:
        """Hands over the next step's batch. Only a TPU's embedding engine has a queue."""

    def bags(self, inputs: Inputs, name: str) -> Bags:
        return features.bags_of(self.features[name], inputs, name, self.place_weights(name))

    def place_weights(self, name: str) -> tf.Tensor | None:
        if (weights := self.position_weights.get(name)) is None:
            return None
        dtype = math_type(self.features[name].table.dtype or weights.dtype)
        return tf.cast(tf.convert_to_tensor(keras_weights.unwrap(weights)), dtype)

    def _has_steps(self, inputs: Inputs, name: str) -> bool:
        feature = self.features[name]
        if feature.combiner is not None or feature.is_sequence:
            return feature.position_weights or feature.is_sequence
        form = inputs.form(name)  # one id for each example is a bag of one, under any combiner
        return form.varying_bags or form.shape is None or len(form.shape) != 1

    def _outputs(self, inputs: Inputs, stepped: dict[str, Bags], options: CallOptions) -> list[Any]:
        """An output for each feature, or one for all if a kernel has concatenated them."""
        if options.device_ordinal != -1:
            devices.local_device(options.device_ordinal)  # refused before anything is written
        used = dict.fromkeys(self.features[name].table.name for name in inputs.names)
        sources = {name: self.stores[name].source() for name in used}
        trained = [
            source
            for name, source in sources.items()
            # In Keras's stateless scope the values are a tensor, which cannot be rewritten.
            if options.training
            and self.stores[name].trainable
            and not isinstance(source.values, tf.Tensor)
        ]
        mode = Mode(options.mode_override, trained)
        outputs = self._direct.look_up(inputs, stepped, sources, mode, options.dtype)
        if outputs is None:
            lookups = [
                Lookup(
                    sources[self.features[name].table.name],
                    stepped.get(name) or self.bags(inputs, name),
                    self.features[name].combiner,
                )
                for name in inputs.names
            ]
            outputs = pipeline.look_up(lookups, mode, options.dtype)
        return devices.place(outputs, options.device_ordinal)


def _concatenate(names: tuple[str, ...], outputs: list[tf.Tensor]) -> tf.Tensor:
    assertions = require_one_batch_size(names, [tf.shape(output)[0] for output in outputs])
    return tf.concat([_assertions.after(assertions, outputs[0]), *outputs[1:]], 1)
