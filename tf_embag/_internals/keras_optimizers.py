"""What Keras keeps private of an optimizer."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


def step_counter(optimizer: keras.optimizers.Optimizer) -> keras.Variable:
    """The variable that counts the optimizer's calls, also those that only accumulate."""
    return optimizer._iterations


def across_replicas(function: Callable[..., None], strategy: Any, *args: Any) -> None:
    """Calls `function(strategy, *args)` where Keras would update variables."""
    tf.__internal__.distribute.interim.maybe_merge_call(function, strategy, *args)


def rate_at(optimizer: keras.optimizers.Optimizer, step: tf.Tensor) -> Any:
    """The optimizer's learning rate, with `step` in place of its own count for a schedule."""
    rate = optimizer._learning_rate
    scheduled = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    return rate(step) if scheduled else optimizer.learning_rate


def trained_by(optimizer: keras.optimizers.Optimizer) -> list[Any]:
    """The weights that the optimizer was built for."""
    return optimizer._trainable_variables


def slots_of(optimizer: keras.optimizers.Optimizer, weight: Any) -> dict[str, keras.Variable]:
    """The state that any Keras optimizer keeps for one of its weights, by the slot's name."""
    if isinstance(optimizer, OptimizerHooks):
        return optimizer.slots_for(weight)
    # Keras's own optimizers keep each kind of slot in a list that runs parallel to the weights.
    position, slots = optimizer._get_variable_index(weight), {}
    prefix = re.sub("[/:]", "_", getattr(weight, "path", weight.name)) + "_"
    for attribute, own in vars(optimizer).items():
        if attribute in ("_variables", "_trainable_variables") or not isinstance(own, list):
            continue
        if len(own) == len(trained_by(optimizer)) and isinstance(own[position], keras.Variable):
            name = own[position].name
            usable = name.startswith(prefix) and name[len(prefix) :] not in slots
            slots[name[len(prefix) :] if usable else attribute] = own[position]
    return slots


class OptimizerHooks(keras.optimizers.Optimizer):
    """Keras's optimizer internals, under names that the row optimizers can use."""

    def slots_for(self, weight: Any) -> dict[str, keras.Variable]:
        """The state of one weight, by the slot's name."""
        raise NotImplementedError

    def swap_averages(self) -> None:
        """Exchanges the weights with their moving averages."""
        raise NotImplementedError

    def adopt_weights_as_averages(self) -> None:
        raise NotImplementedError

    # SwapEMAWeights swaps by adding and subtracting, which rounds, and which fails for the float32
    # average of a half-precision weight. It has no hook but this attribute, so we do its work here
    # and leave it nothing to go through.
    @property
    def _model_variables_moving_average(self) -> list[Any]:
        if "_averages" not in vars(self):
            raise AttributeError("The optimizer is not built, or lacks use_ema=True.")
        caller = inspect.currentframe().f_back.f_code.co_name  # type: ignore[union-attr]
        if caller == "_tf_swap_variables":
            self.swap_averages()
        elif caller == "_tf_finalize_ema_values":
            self.adopt_weights_as_averages()
        else:
            return self.__dict__["_averages"]
        return []

    @_model_variables_moving_average.setter
    def _model_variables_moving_average(self, averages: list[Any]) -> None:
        self.__dict__["_averages"] = averages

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
