"""What Keras keeps private of a weight."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from tensorflow.python.ops import resource_variable_ops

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


class ComputedWeight(AdoptingWeight):
    """A weight whose `value` is a tensor, but which files hold as they would hold a variable.

    Keras leaves the methods below to `value`.
    """

    def restore(self, value: tf.Tensor) -> None:
        """Takes the value from a `tf.train.Checkpoint`."""
        self.assign(value)

    @property
    def _shared_name(self) -> str:
        return self.path

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"VARIABLE_VALUE": self.value}

    def _restore_from_tensors(self, restored_tensors: Any) -> Any:
        self.restore(restored_tensors["VARIABLE_VALUE"])
        return tf.no_op()

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        with tf.device("CPU"):
            object_map.setdefault(self, self._blank()).assign(self.value)

    def _export_to_saved_model_graph(self, object_map: Any, *args: Any, **kwargs: Any) -> list:
        object_map[self] = self._blank()
        return []  # no function captures it

    def _write_object_proto(self, proto: Any, options: Any) -> None:
        self._blank()._write_object_proto(proto, options)

    def _blank(self) -> tf.Variable:
        return resource_variable_ops.UninitializedVariable(
            trainable=False, shape=self.shape, dtype=tf.as_dtype(self.dtype), name="computed"
        )
