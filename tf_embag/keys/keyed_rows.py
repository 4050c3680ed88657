"""What happens to a row's values and optimizer state when it passes from key to key."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tf_embag.distribute import row_access, shards
from tf_embag.distribute.row_access import Write
from tf_embag.distribute.rows import Rows


class Owner(Protocol):
    """What keys need of their table's store."""

    table: Any
    quantized: str | None
    variables: Sequence[Any]
    placement: Any
    changes: Any

    def rows(self) -> Rows: ...

    def read_floats(self, rows: np.ndarray) -> np.ndarray: ...


class Slot(NamedTuple):
    """Optimizer state with an entry for each row of one shard."""

    variable: Any
    first_value: float | None  # None for the row's own value, as in a moving average
    pending: bool  # whether it holds gradients of the running step


class KeyedRows:
    def __init__(self, store: Owner) -> None:
        self.store = store
        # For each optimizer, its slots by shard and name.
        self.slots: weakref.WeakKeyDictionary[Any, dict[tuple[int, str], Slot]]
        self.slots = weakref.WeakKeyDictionary()

    def slots_of(self, shard: int, optimizers: Iterable[Any] | None = None) -> list[Slot]:
        chosen = list(self.slots) if optimizers is None else optimizers
        return [slot for x in chosen for (i, _), slot in self.slots[x].items() if i == shard]

    def first_state(self, shard: int, rows: tf.Tensor) -> list[Write]:
        """Gives rows that the running step has admitted the optimizer state of a new table."""
        return self._reset(shard, rows, [slot for slot in self.slots_of(shard) if not slot.pending])

    def forget(self, rows: np.ndarray, optimizers: Sequence[Any] | None = None) -> None:
        """The same between steps, for rows of the whole table. Pending gradients go too."""
        for i, variable in enumerate(self.store.variables):
            own = rows - shards.place(variable).first_row
            own = own[(own >= 0) & (own < variable.shape[0])]
            writes = self._reset(i, tf.constant(own, tf.int64), self.slots_of(i, optimizers))
            row_access.write_each(writes)

    def wiping(self, shard: int, rows: tf.Tensor) -> list[Write]:
        """Leaves nothing of removed keys."""
        slots = [_filled(x.variable, rows, x.first_value or 0) for x in self.slots_of(shard)]
        return [_filled(self.store.variables[shard], rows, 0), *slots]

    def move_values(self, old_rows: np.ndarray) -> None:
        row_access.move_rows(self.store.variables, old_rows)

    def move_slots(self, old_rows: np.ndarray, optimizer: Any) -> None:
        named: dict[str, list[Any]] = {}
        for (_, name), slot in sorted(self.slots[optimizer].items()):
            named.setdefault(name, []).append(slot.variable)
        for variables in named.values():
            row_access.move_rows(variables, old_rows)

    def _reset(self, shard: int, rows: tf.Tensor, slots: list[Slot]) -> list[Write]:
        writes = []
        for slot in slots:
            # After `quantize`, the slots belong to a table that is gone.
            if slot.first_value is None and not self.store.quantized:
                values = row_access.read_rows(self.store.variables[shard], rows)
                writes.append(Write(slot.variable, rows, tf.cast(values, slot.variable.dtype)))
            else:
                writes.append(_filled(slot.variable, rows, slot.first_value or 0))
        return writes


def _filled(variable: Any, rows: tf.Tensor, value: float) -> Write:
    return Write(variable, rows, tf.constant(value, variable.dtype, [1, *variable.shape[1:]]))
