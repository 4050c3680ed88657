"""What Keras keeps private of an optimizer."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

_UPDATE_HOOK = "_backend_apply_gradients"
_SWAP_WISHES = {"_tf_swap_variables": "swap", "_tf_finalize_ema_values": "adopt weights"}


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


def variables_in_parallel(optimizer: keras.optimizers.Optimizer, weight: Any) -> dict[str, Any]:
    """A weight's entry in each list that runs parallel to the weights, by the list's name."""
    position, count = optimizer._get_variable_index(weight), len(trained_by(optimizer))
    return {
        name: own[position]
        for name, own in vars(optimizer).items()
        if name not in ("_variables", "_trainable_variables")
        and isinstance(own, list)
        and len(own) == count
        and isinstance(own[position], keras.Variable)
    }


def calling_optimizer() -> keras.optimizers.Optimizer | None:
    """The optimizer from which this is called, if that can be told. Only for messages."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((x for x in callers if isinstance(x, keras.optimizers.Optimizer)), None)


def wish_of_swap_callback() -> str | None:
    """What `SwapEMAWeights` is about to do with the averages, if it is known to be the caller."""
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return next((_SWAP_WISHES[name] for name in names if name in _SWAP_WISHES), None)


class OptimizerHooks(keras.optimizers.Optimizer):
    """Keras's optimizer internals, under names that the row optimizers can use."""

    def check_hooks(self) -> None:
        if not hasattr(keras.optimizers.Optimizer, _UPDATE_HOOK):
            raise RuntimeError(
                f"Keras {keras.__version__} has no {_UPDATE_HOOK}, in which tf_embag's optimizers "
                "update a table's rows. Upgrade tf_embag, or install an earlier Keras."
            )

    def slots_for(self, weight: Any) -> dict[str, keras.Variable]:
        """The state of one weight, by the slot's name."""
        raise NotImplementedError

    def stand_in_for_averages(self, averages: Any) -> None:
        self._model_variables_moving_average = averages

    def averages(self) -> Any:
        return self._model_variables_moving_average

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
