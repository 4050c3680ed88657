"""What some of Keras's layers need when they are given weights, besides an assignment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tf_embag._internals import (
    keras_layers,
)

# Settings that shape no weight, and may name the user's own functions.
_LEFT_OUT = ("activation", "initializer", "regularizer", "constraint", "quantization_config")


def recipe(layer: keras.Layer) -> dict[str, Any] | None:
    """What `requantize` needs, as JSON, if the layer is one of Keras's own and is quantized."""
    kind = type(layer)
    if layer.quantization_mode is None or getattr(keras.layers, kind.__name__, None) is not kind:
        return None
    config = layer.get_config()
    kept = {key: value for key, value in config.items() if not key.endswith(_LEFT_OUT)}
    kept |= {key: "zeros" for key in config if key.endswith("initializer")}
    return {
        "class": kind.__name__,
        "config": kept | {"dtype": layer.dtype_policy.name.rpartition("_from_")[2]},
        "build_config": layer.get_build_config(),
        "mode": layer.quantization_mode,
        "options": config.get("quantization_config"),
    }


def requantize(
    recipe: dict[str, Any], floats: Sequence[np.ndarray], names: Sequence[str]
) -> list[np.ndarray]:
    """The named weights of a copy of the layer that was given `floats` and then quantized."""
    twin = getattr(keras.layers, recipe["class"]).from_config(recipe["config"])
    twin.build_from_config(recipe["build_config"])
    twin.set_weights(floats)
    options = keras.saving.deserialize_keras_object(recipe["options"])
    twin.quantize(recipe["mode"], config=options)
    weights = {weight.name: weight.numpy() for weight in keras_layers.own_weights(twin)}
    return [weights[name] for name in names]


def finish_loading(layer: keras.Layer | None) -> None:
    """A `Normalization` layer computes with copies of its weights, which it must make again."""
    if isinstance(layer, keras.layers.Normalization) and layer.built:
        layer.finalize_state()
