"""Every private name of TensorFlow and Keras that the package uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.saving.serialization_lib import in_safe_mode
from keras.src.utils.naming import auto_name
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from tensorflow.python.framework import auto_control_deps_utils, ops
from tensorflow.python.ops import resource_variable_ops

__all__ = ["ShardedVariable", "auto_name", "in_safe_mode"]

colocate_with = ops.colocate_with
register_read_only_op = auto_control_deps_utils.register_read_only_resource_op


def tracing_for_xla() -> bool:
    """Whether the code being traced will be compiled by XLA, for a TPU or any other device."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def watched_handle(variable: tf.Variable) -> tf.Tensor:
    """The variable's handle. Unless tapes are told of the access, its gradient is None."""
    resource_variable_ops.variable_accessed(variable)
    return variable.handle


def unwrap(value: Any) -> Any:
    """What a Keras variable holds, without mixed precision's cast of the whole table."""
    if not isinstance(value, keras.Variable):
        return value
    return value._value if value._autocast and value._value is not None else value.value


def across_replicas(function: Callable[..., None], strategy: Any, *args: Any) -> None:
    """Calls `function(strategy, *args)` where Keras would update variables."""
    tf.__internal__.distribute.interim.maybe_merge_call(function, strategy, *args)


def replace_weight(layer: keras.Layer, old: keras.Variable, add: Callable[[], Any]) -> Any:
    """Drops a built layer's weight in favour of the one that `add` makes."""
    layer._tracker.unlock()
    try:
        new = add()
    finally:
        layer._tracker.lock()
    layer._untrack_variable(old)
    return new


class OptimizerHooks(keras.optimizers.Optimizer):
    """Keras's optimizer internals, under names that the row optimizers can use."""

    def apply_unscaled(self, gradients: list[Any], variables: list[Any]) -> None:
        """Everything between loss scaling and constraints."""
        raise NotImplementedError

    def _backend_apply_gradients(self, grads: list[Any], trainable_variables: list[Any]) -> None:
        self.apply_unscaled(grads, trainable_variables)

    def clip_dense(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        return self._clip_gradients(gradients)

    def decay_of(self, variable: Any) -> float:
        decays = self.weight_decay is not None and self._use_weight_decay(variable)
        return self.weight_decay if decays else 0.0

    def key_of(self, variable: Any) -> Any:
        return self._var_key(variable)

    def calls_so_far(self) -> tf.Tensor:
        """Unlike `iterations`, this also counts the calls that only accumulated."""
        return tf.convert_to_tensor(self._iterations)

    def strategy(self) -> tf.distribute.Strategy:
        return self._distribution_strategy

    def known_variables(self) -> list[Any]:
        return self._trainable_variables
