"""A feature's learned weight for each position."""

from __future__ import annotations

from typing import Any
from urllib.parse import quote

import keras

from tf_embag._internals import keras_layers
from tf_embag._weak import ByIdentity
from tf_embag.tables import optimizer_state

_ours: ByIdentity[bool] = ByIdentity()


def add(layer: keras.Layer, feature: str, length: int) -> keras.Variable:
    label = f"position_weights_{quote(feature, safe='')}"  # a weight's name has no '/'
    with keras_layers.outside_stateless_scope():
        weights = layer.add_weight((length,), "ones", autocast=False, name=label)
    optimizer_state.save_by_name([weights], label)
    setattr(layer, label, weights)  # for tf.train.Checkpoint to find
    _ours[weights] = True
    return weights


def is_one(variable: Any) -> bool:
    return bool(_ours.get(variable))
