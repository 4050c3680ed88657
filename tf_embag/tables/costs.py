"""Records how a table is updated, and warns once when a large one is updated whole."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import keras

from tf_embag._internals import keras_optimizers
from tf_embag.tables.table import Table

_LARGE = 2**20  # values; from here a pass over the table costs more than a usual batch's rows


class Costs:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._may_warn = table.input_dim * table.output_dim >= _LARGE
        self.updates: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        """For each row optimizer, "fused", "sparse" or "dense", as it was last run or traced."""
        self.reached = True  # whether the loss depended on the table, in that step

    def note_update(self, optimizer: Any, kind: str) -> None:
        self.updates[optimizer] = kind
        if kind == "dense" and self._table.embeddings_regularizer is not None:
            self._warn(
                "its embeddings_regularizer",
                "For L2 on the rows in use, remove it and pass row_l2= to the optimizer",
            )

    def note_other_optimizer(self) -> None:
        optimizer = keras_optimizers.calling_optimizer() if self._may_warn else None
        if optimizer is None:
            return
        if self._table.embeddings_regularizer is not None or not moves_only_rows(optimizer):
            self._warn(
                f"Keras's own {type(optimizer).__name__}",
                "Use an optimizer from tf_embag.optimizers, with row_l2= in place of a regularizer",
            )

    def _warn(self, cause: str, remedy: str) -> None:
        if self._may_warn:
            self._may_warn = False
            warnings.warn(
                f"Every step updates all {self._table.input_dim:,} rows of table "
                f"'{self._table.name}', because of {cause}. {remedy}, and a step costs only the "
                "rows that its batch uses.",
                stacklevel=1,
            )


def moves_only_rows(optimizer: Any) -> bool:
    """Of Keras's own optimizers, only plain SGD leaves the rest of a table alone."""
    extras = ("momentum", "weight_decay", "use_ema", "gradient_accumulation_steps")
    plain = not any(getattr(optimizer, name, None) for name in extras)
    return isinstance(optimizer, keras.optimizers.SGD) and plain
