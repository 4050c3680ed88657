"""Which row of an earlier table goes to which row of a new one, and the copying."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tf_embag import quantization
from tf_embag.distribute.rows import Rows, in_blocks
from tf_embag.retraining.earlier_model import EarlierModel
from tf_embag.tables.store import Store


class TableMove:
    """One table's warm start. Making it checks everything, and writes nothing."""

    def __init__(self, name: str, new: Store, old: Store, source: EarlierModel, remap: Any) -> None:
        self.name, self.new, self.old = name, new, old
        self._state, self._values = new.state(), source.table(old)
        if problem := self._problem(remap is not None):
            raise ValueError(
                f"Table '{name}' {problem}, or rename it to start it afresh. Nothing was copied."
            )
        # The old row of each new row, or -1. With None, each row keeps its number.
        self._old_rows = None if remap is None else self._checked(remap)
        self._keys = source.keys(old)

    def copy_table(self) -> None:
        key_map, rows = self._state.key_map, self._state.rows
        if self._keys is not None and key_map is not None:
            if len(key_map):  # its optimizer state must not pass to the source's keys
                key_map.remove_all()
            self._old_rows = key_map.take_over(self._keys)
            # Later keys draw their rows from these, as they would have in the old table.
            if _initializer(self.new) == _initializer(self.old) and not self.old.quantized:
                key_map.set_samples(self._keys.samples)
        mode, width = self.old.quantized, self._state.form["width"]
        if mode is None or mode == self._state.quantized:
            self.copy(rows, self._values)
        else:
            self.copy(rows, self._values, lambda x: quantization.unpack(x, mode, width))
        self.new.changes.note_all()

    def copy(self, new: Rows, old: Rows, convert: Callable[[Any], Any] = np.asarray) -> None:
        """Copies the table, or a slot of it, a block of old rows at a time."""
        for new_rows, old_rows in self._blocks(old, new):
            new.write(new_rows, convert(old.read(old_rows)))
        new.flush()

    def has_rows_of_table(self, old: Rows) -> bool:
        return old.shape[:1] == self._values.shape[:1]

    def _blocks(self, old: Rows, new: Rows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if self._old_rows is None:
            yield from ((rows, rows) for rows in in_blocks(None, [old, new]))
            return
        new_rows = np.flatnonzero(self._old_rows >= 0)
        new_rows = new_rows[np.argsort(self._old_rows[new_rows], kind="stable")]
        old_rows, start = self._old_rows[new_rows], 0
        step = min(old.rows_in_a_block(), new.rows_in_a_block())
        while start < len(old_rows):
            stop = min(start + step, int(np.searchsorted(old_rows, old_rows[start] + step)))
            yield new_rows[start:stop], old_rows[start:stop]
            start = stop

    def _problem(self, remapped: bool) -> str | None:
        """Why the table cannot take the old rows, and what would help."""
        new, old = self.new.table, self.old.table
        rows, old_rows = new.input_dim, self._values.shape[0]
        kind, old_kind = _kind(self.new), _kind(self.old)
        if new.output_dim != old.output_dim:
            return f"has the width {new.output_dim}, and had {old.output_dim}. Keep the width"
        if self.new.quantized not in (None, self.old.quantized):
            return f"is {self.new.quantized}, and was not. Quantize it after the warm start"
        if kind == "Keys" and remapped:
            return "has Keys, which give each key its row. Leave it out of remap"
        if remapped:
            return None
        if kind != old_kind:
            return f"takes {kind} and took {old_kind}, so its rows mean other things. Undo that"
        if kind == "hashed keys" and rows != old_rows:
            return f"has {rows} rows and had {old_rows}, so its keys hash anew. Keep the size"
        if kind == "ids" and rows < old_rows:
            return f"has {rows} rows and had {old_rows}, so it would lose some. Pass remap="
        return None

    def _checked(self, remap: Any) -> np.ndarray:
        old_rows, rows, count = np.asarray(remap), self.new.table.input_dim, self._values.shape[0]
        if old_rows.dtype.kind not in "iu" or old_rows.ndim != 1 or len(old_rows) > rows:
            raise ValueError(
                f"remap['{self.name}'] must be a vector of integers, with the old row of each of "
                f"the table's {rows} rows; got {old_rows.dtype} of shape {old_rows.shape}."
            )
        if len(bad := np.flatnonzero((old_rows < -1) | (old_rows >= count))):
            raise ValueError(
                f"remap['{self.name}'][{bad[0]}] is {old_rows[bad[0]]}, but the old table has "
                f"{count} rows. Use -1 for a row that is new."
            )
        return old_rows.astype(np.int64)


def _kind(store: Store) -> str:
    return {None: "ids", "hash": "hashed keys"}.get(store.state().form["keys"], "Keys")


def _initializer(store: Store) -> Any:
    initializer = store.table.embeddings_initializer
    config = initializer.get_config() if hasattr(initializer, "get_config") else initializer
    return type(initializer), repr(config)
