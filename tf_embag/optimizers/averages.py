"""The moving averages of `use_ema=True`, which are float32 for half-precision weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_embag._internals import keras_optimizers, keras_weights
from tf_embag.distribute import devices
from tf_embag.tables.store import store_of

if TYPE_CHECKING:
    from tf_embag.optimizers.base import RowOptimizer


class Averages:
    """Stands where Keras keeps its list of an optimizer's averages."""

    def __init__(self, optimizer: RowOptimizer) -> None:
        self._optimizer = optimizer
        self._swapped_out: dict[Any, tf.Tensor] = {}

    def __iter__(self) -> Iterator[Any]:
        # SwapEMAWeights swaps by adding and subtracting, which rounds, and which fails for a
        # half-precision weight. It has no hook, so we do its work and leave it an empty list.
        wish = keras_optimizers.wish_of_swap_callback()
        if wish is not None:
            self._swap() if wish == "swap" else self._adopt_weights()
            return iter(())
        for variable, average in self._pairs():
            if average.dtype != variable.dtype:
                raise TypeError(
                    f"'{variable.name}' is {variable.dtype} and its moving average is "
                    f"{average.dtype.name}, so only keras.callbacks.SwapEMAWeights, unchanged, can "
                    "exchange them. Use that callback, or keep the weight in float32."
                )
            _note_assignment(variable)
        return map(self._of, self._optimizer.known_variables())

    def update(self) -> None:
        optimizer = self._optimizer

        def blend(average: tf.Variable, variable: Any) -> None:
            old, new = average.read_value(), tf.cast(keras_weights.unwrap(variable), average.dtype)
            started = tf.cast(tf.not_equal(optimizer.iterations, 0), new.dtype)
            momentum = started * optimizer.ema_momentum
            # Blending a value with itself could change its last bit, and so an untouched row.
            average.assign(tf.where(old == new, old, momentum * old + (1 - momentum) * new))

        for variable, average in self._pairs():
            optimizer.on_each_copy(average, lambda a, v=variable: blend(a, v))
        if optimizer.ema_overwrite_frequency:
            due = tf.equal((optimizer.iterations + 1) % optimizer.ema_overwrite_frequency, 0)
            tf.cond(due, lambda: self.overwrite(optimizer.known_variables()), lambda: None)

    def overwrite(self, variables: Any) -> None:
        """Gives the weights the values of their averages."""
        for variable in variables:
            if (average := self._of(variable)) is not None:
                self._assign(variable, average)
                self._optimizer.note_any_row(variable)

    def _swap(self) -> None:
        for variable, average in self._pairs():
            with devices.on_host_of(variable):
                key, old = self._optimizer.key_of(variable), tf.convert_to_tensor(average)
                new = tf.cast(tf.convert_to_tensor(keras_weights.unwrap(variable)), old.dtype)
                # A half-precision weight rounds its average, so the exact one is kept to swap back.
                if (exact := self._swapped_out.pop(key, None)) is not None:
                    unchanged = tf.cast(tf.cast(exact, variable.dtype), new.dtype) == new
                    new = tf.where(unchanged, exact, new)
                elif old.dtype != variable.dtype:
                    self._swapped_out[key] = old
            self._assign(variable, old)
            self._assign(average, new)
            _note_assignment(variable)

    def _adopt_weights(self) -> None:
        self._swapped_out.clear()
        for variable, average in self._pairs():
            with devices.on_host_of(variable):
                self._assign(average, tf.convert_to_tensor(keras_weights.unwrap(variable)))

    def _assign(self, variable: Any, values: Any) -> None:
        self._optimizer.on_each_copy(variable, lambda v: v.assign(tf.cast(values, v.dtype)))

    def _of(self, variable: Any) -> Any:
        return keras_weights.unwrap(self._optimizer.slots_for(variable).get("average"))

    def _pairs(self) -> list[tuple[Any, Any]]:
        pairs = ((one, self._of(one)) for one in self._optimizer.known_variables())
        return [(variable, average) for variable, average in pairs if average is not None]


def _note_assignment(variable: Any) -> None:
    if (store := store_of(variable)) is not None:
        store.changes.note_assignment()
