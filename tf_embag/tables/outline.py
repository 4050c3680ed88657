"""Builds a model's structure without its tables, which may be larger than the machine."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from contextvars import ContextVar

import keras

from tf_embag.keys.settings import Keys
from tf_embag.tables.table import Table

_outlining = ContextVar("outlining", default=False)


@contextlib.contextmanager
def outlining() -> Iterator[None]:
    """Layers that this thread builds meanwhile get tables of one row."""
    token = _outlining.set(True)
    try:
        yield
    finally:
        _outlining.reset(token)


def as_stored(table: Table) -> Table:
    """The table that a layer's store is to hold."""
    if not _outlining.get():
        return table
    small = copy.copy(table)
    # The initializer stays to be compared, but may not suit one row, or cost the whole table.
    vars(small).update(input_dim=1, fresh_initializer=keras.initializers.Zeros)
    small.options = dataclasses.replace(table.options, padding_idx=None, out_of_range="skip")
    small.keys = Keys() if isinstance(table.keys, Keys) else table.keys
    return small
