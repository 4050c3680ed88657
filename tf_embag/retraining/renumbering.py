"""Derives the remap of each table whose ids come from a vocabulary that has changed."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tf_embag.retraining import vocabularies
from tf_embag.retraining.wiring import Wiring
from tf_embag.tables.store import Store


class TablePair(NamedTuple):
    name: str
    new: Store
    old: Store
    old_rows: int


class _Change:
    """A layer with a vocabulary, in both models."""

    def __init__(self, new: keras.Layer, old: keras.Layer) -> None:
        self.name, self.remap = new.name, vocabularies.remap(new, old)
        self.sizes = len(self.remap), old.vocabulary_size()
        self.renumbers = not np.array_equal(self.remap[: self.sizes[1]], np.arange(self.sizes[1]))


class Renumbering:
    """Where a model's code hides which vocabulary feeds which table, their sizes must show it."""

    def __init__(
        self, new: Wiring, old: Wiring, tables: Sequence[TablePair], given: Mapping[str, Any]
    ) -> None:
        self._new, self._old, self._change = new, old, functools.cache(_Change)
        self._fits = {table.name: self._fitting(table) for table in tables}
        # The vocabularies whose table is known, and how many tables have the size of each.
        self._placed: set[_Change] = set()
        self._rivals: Counter[_Change] = Counter()
        for table in tables:
            fits = self._fits[table.name]
            self._rivals.update(x for x in fits if x.sizes == _sizes(table))
            if self._is_certain(table) or (table.name in given and len(fits) == 1):
                self._placed.update(fits)
            elif table.name in given:
                self._placed.update(x for x in fits if np.array_equal(x.remap, given[table.name]))

    def remap(self, table: TablePair) -> np.ndarray | None:
        """None if the rows keep their numbers."""
        changes, known = self._fits[table.name], self._is_certain(table)
        if not known:
            exact = [x for x in changes if x.sizes == _sizes(table)]
            known = bool(exact) and all(self._rivals[x] <= len(exact) for x in exact)
            others = [x for x in changes if x not in self._placed and not self._rivals[x]]
            changes = [x for x in exact if x not in self._placed] or exact or others
        if not (moved := [x for x in changes if x.renumbers]):
            return None
        remap = moved[0].remap
        agreed = all(np.array_equal(x.remap, remap) for x in changes)
        if not (known and agreed) or table.new.table.keys is not None:
            raise _undecided(table, moved[0])
        remap = remap[: table.new.table.input_dim]
        return np.where(remap < table.old_rows, remap, -1)

    def _is_certain(self, table: TablePair) -> bool:
        return self._new.feed(table.new).certain and self._old.feed(table.old).certain

    def _fitting(self, table: TablePair) -> list[_Change]:
        """The vocabularies that feed the table, or may."""
        new, old = self._new.feed(table.new).layers, self._old.feed(table.old).layers
        if len(new) == len(old) == 1:
            changes = [self._change(*new, *old)]
        else:
            by_place = ((x, self._old.layers.get(path)) for path, x in self._new.layers.items())
            changes = [
                self._change(*pair) for pair in by_place if pair[0] in new and pair[1] in old
            ]
        if self._is_certain(table):
            return changes
        takes_ids = table.new.table.keys is None
        return [x for x in changes if takes_ids and np.less_equal(x.sizes, _sizes(table)).all()]


def _sizes(table: TablePair) -> tuple[int, int]:
    return table.new.table.input_dim, table.old_rows


def _undecided(table: TablePair, change: _Change) -> ValueError:
    start = f"'{change.name}' gives its tokens other ids than in the source, and"
    if table.new.table.keys is not None:
        return ValueError(
            f"{start} table '{table.name}' takes those ids as keys. Keep the old ids, or rename "
            "the table to start it afresh. Nothing was copied."
        )
    return ValueError(
        f"{start} the model does not show whether they are the rows of table '{table.name}'. Pass "
        f"remap={{'{table.name}': ...}} with the old row of each row: `new.remap_from(old)` for a "
        f"Tokenizer, or `np.arange({min(_sizes(table))})` to keep them. Nothing was copied."
    )
