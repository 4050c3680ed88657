"""What a row optimizer does for tables whose rows pass from key to key."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_embag._internals import (
    keras_optimizers,
    keras_weights,
)
from tf_embag.optimizers import saving
from tf_embag.tables.keyed_store import KeyedStore, Slot
from tf_embag.tables.store import store_of


class KeyAwareOptimizer(keras_optimizers.OptimizerHooks):
    """Tells keyed stores of their slots and of each update, and is saved in step with them."""

    def note_slot(self, weight: Any, name: str | None, slot: Any, initializer: Any) -> None:
        for _, store in _keyed([weight]):
            with tf.init_scope():  # `fit` may build the optimizer while it traces the step
                first = float(keras.initializers.get(initializer)((), dtype="float64"))
            described = Slot(
                keras_weights.unwrap(slot),
                None if name == "average" else first,
                pending=name == "gradient_accumulator",
            )
            store.add_key_slot(self, weight, str(name), described)

    @contextlib.contextmanager
    def ending_steps(self, weights: Sequence[Any]) -> Iterator[None]:
        """Goes around the update of the weights."""
        with contextlib.ExitStack() as stack:
            for weight, store in _keyed(weights):
                stack.enter_context(store.ending_step(weight))
            yield

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        given = self.known_variables() if trainable_variables is None else trainable_variables
        weights = list(given)
        with contextlib.ExitStack() as stack:
            for _, store in _keyed(weights):
                stack.enter_context(store.row_optimizer_at_work())
            super().apply(grads, None if trainable_variables is None else weights)

    def save_own_variables(self, store: Any) -> None:
        snapshots = [keyed.files.snapshot(store) for keyed in self._stores_with_slots()]

        def read(values: Any) -> Any:
            for snapshot in snapshots:
                values = snapshot.of(values)
            return values.numpy()

        saving.save(self, store, read)

    def load_own_variables(self, store: Any) -> None:
        def follow_rows(loaded: list[Any]) -> None:
            for keyed in self._stores_with_slots():
                slots = [shards[0] for shards in keyed.slots(self).values()]
                if {id(slot) for slot in slots} <= set(map(id, loaded)):
                    keyed.files.restoration(store).slots_are_loaded(self)

        if saving.BY_NAME in set(store.keys()):
            saving.load(self, store, follow_rows)
        else:
            super().load_own_variables(store)

    def _stores_with_slots(self) -> list[KeyedStore]:
        stores = dict.fromkeys(store for _, store in _keyed(self.known_variables()))
        return [store for store in stores if self in store.key_slots]


def _keyed(weights: Sequence[Any]) -> list[tuple[Any, KeyedStore]]:
    return [(x, store) for x in weights if isinstance(store := store_of(x), KeyedStore)]
