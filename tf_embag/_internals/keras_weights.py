"""What Keras keeps private of a weight."""

from __future__ import annotations

import inspect
import traceback
from typing import Any

import keras
from keras.src.backend.common import global_state

from tf_embag._weak import ByIdentity


def unwrap(value: Any) -> Any:
    """What a Keras variable holds, without mixed precision's cast of the whole table."""
    if not isinstance(value, keras.Variable):
        return value
    scope = global_state.get_global_attribute("stateless_scope")
    held = None if scope is None else scope.get_current_value(value)
    held = value._value if held is None else held
    return held if value._autocast and held is not None else value.value


class WeightWatcher:
    """Hears of the writes to a Keras weight that go through Keras."""

    def on_assign(self) -> None:
        """The weight has been assigned or restored."""

    def on_apply(self, optimizer: keras.optimizers.Optimizer, constrained: bool) -> None:
        """`optimizer` has updated the weight, or has been traced doing so."""


_watchers: ByIdentity[WeightWatcher] = ByIdentity()


class _WatchedWeight(keras.Variable):
    def _direct_assign(self, value: Any) -> None:
        super()._direct_assign(value)
        self._watcher().on_assign()

    def _restore_from_tensors(self, restored_tensors: Any) -> Any:
        restored = super()._restore_from_tensors(restored_tensors)
        self._watcher().on_assign()
        return restored

    # Optimizers write to the TensorFlow variable behind a weight, and then ask for its constraint.
    @keras.Variable.constraint.getter
    def constraint(self) -> Any:
        frames = traceback.walk_stack(inspect.currentframe())
        callers = (frame.f_locals.get("self") for frame, _ in frames)
        optimizer = next((x for x in callers if isinstance(x, keras.optimizers.Optimizer)), None)
        if optimizer is not None:
            self._watcher().on_apply(optimizer, self._constraint is not None)
        return self._constraint

    def _watcher(self) -> WeightWatcher:
        return _watchers.get(self) or WeightWatcher()  # a copy of the weight has none


def watch_weight(weight: keras.Variable, watcher: WeightWatcher) -> None:
    """Keras lets a layer choose neither its weights' class nor a callback for their writes."""
    _watchers[weight] = watcher
    weight.__class__ = _WatchedWeight
