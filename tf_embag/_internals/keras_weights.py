"""What Keras keeps private of a weight."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state

from tf_embag._internals import keras_layers, tf_variables


def unwrap(value: Any) -> Any:
    """What a Keras variable holds, without mixed precision's cast of the whole table."""
    if not isinstance(value, keras.Variable):
        return value
    scope = global_state.get_global_attribute("stateless_scope")
    held = None if scope is None else scope.get_current_value(value)
    held = value._value if held is None else held
    return held if value._autocast and held is not None else value.value


def restores_are_reported() -> bool:
    """Whether checkpoints still restore through the methods that `on_restore` hangs on."""
    sharded = hasattr(tf_variables.ShardedVariable, "_gather_saveables_for_checkpoint")
    return sharded and hasattr(keras.Variable, "_restore_from_tensors")


class AdoptingWeight(keras.Variable):
    """A weight around a TensorFlow variable that exists already. Mixed precision never casts it."""

    def __init__(self, variable: Any, shape: Any, dtype: str, name: str, trainable: bool) -> None:
        adopt = tf.variable_creator_scope(lambda _, **kwargs: variable)
        with keras_layers.outside_stateless_scope(), adopt:
            super().__init__("zeros", tuple(shape), dtype, trainable, autocast=False, name=name)

    def on_restore(self) -> None:
        """A `tf.train.Checkpoint` has written the variable."""

    def _restore_from_tensors(self, restored_tensors: Any) -> Any:
        restored = super()._restore_from_tensors(restored_tensors)
        self.on_restore()
        return restored
