"""The owner of a table's state, and how a variable leads back to it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tf_embag._weak import ByIdentity
from tf_embag.backends.source import Source
from tf_embag.keys.table_keys import TableKeys
from tf_embag.quantization import row_bytes
from tf_embag.tables import optimizer_state
from tf_embag.tables.changes import Changes
from tf_embag.tables.table import Table


class Store:
    """Holds one table of one layer. Layers, optimizers and saving use this interface alone.

    Attributes:
        table: The description.
        weight_name: What the layer and its files call the table.
        weights: The Keras weights that hold the rows: one, one for each shard, or none.
        quantized: `"int8"`, `"int4"`, or None for floats.
        changes: Which rows have changed.
        skipped: Whether the last Keras file that the layer read had no rows that fit this table.
    """

    def __init__(self, table: Table, weight_name: str, quantized: str | None = None) -> None:
        self.table, self.weight_name, self.quantized = table, weight_name, quantized
        self.weights: Sequence[keras.Variable] = ()
        self.changes = Changes(table.input_dim)
        self.skipped = False
        self.keys: TableKeys | None = None

    @property
    def variable(self) -> Any:
        """What users get as `layer.embeddings`."""
        raise NotImplementedError

    @property
    def trainable(self) -> bool:
        return any(weight.trainable for weight in self.weights)

    @property
    def shape(self) -> tuple[int, int]:
        """Of what `read` gives: the columns of a quantized table are bytes."""
        width = self.table.output_dim
        return self.table.input_dim, row_bytes(self.quantized, width) if self.quantized else width

    def source(self) -> Source:
        """The table as a backend reads it."""
        raise NotImplementedError

    def read(self) -> np.ndarray:
        """A copy of all rows, in this process's memory."""
        raise NotImplementedError

    def write(self, values: Any) -> None:
        """Overwrites all rows."""
        raise NotImplementedError

    def pack(self, quantized: str) -> np.ndarray:
        """The rows as packed bytes, for `quantize`. Nothing changes yet."""
        raise NotImplementedError

    def quantize(self, layer: keras.Layer, quantized: str, packed: np.ndarray) -> None:
        """Replaces the float rows with what `pack` gave."""
        raise NotImplementedError

    def optimizer_of(self, optimizer: Any) -> Any:
        """`optimizer`, or the one inside it, that trains this table. None if it is not trained."""
        if optimizer is None or not self.weights:
            return None
        return optimizer_state.optimizer_of(self.weights[0], optimizer)

    def slots(self, optimizer: Any) -> optimizer_state.Slots:
        """The table's state in a built optimizer: for each slot's name, a variable per weight."""
        own = self.optimizer_of(optimizer)
        return {} if own is None else optimizer_state.slots_of(self.weights, own)

    def check_values(self, values: Any) -> np.ndarray:
        """`values` as an array, if they can be written."""
        array = np.asarray(values)
        numbers = array.dtype.kind in "fi" or array.dtype.name == "bfloat16"
        fits = array.dtype == np.uint8 if self.quantized else numbers
        if not fits or array.shape != self.shape:
            raise ValueError(
                f"Table '{self.table.name}' takes {'uint8' if self.quantized else 'floats'} of "
                f"shape {self.shape}; got {array.dtype} of shape {array.shape}."
            )
        return array

    @property
    def file_key(self) -> str:
        # By name, since by position tables of one shape would swap silently when reordered.
        return f"table_{self.weight_name}"

    def file_keys(self) -> list[str]:
        """The entries that `save` writes."""
        return [self.file_key]

    def save(self, entries: Any) -> None:
        """Writes to the layer's entries in a Keras file."""
        entries[self.file_key] = self.read()

    def check_saved(self, entries: Any) -> None:
        saved = entries[self.file_key]
        if tuple(saved.shape) != self.shape or (saved.dtype == np.uint8) != bool(self.quantized):
            raise ValueError(
                f"Table '{self.table.name}' is {'uint8' if self.quantized else 'floats'} "
                f"{self.shape}, but the file holds {saved.dtype} {saved.shape}. Build the layer "
                "with the sizes, and the quantization, that it was saved with."
            )

    def load(self, entries: Any) -> None:
        self.write(entries[self.file_key])


class _Owner(NamedTuple):
    name: str
    store: weakref.ref[Store] | None  # weak, since the store holds the variable


# Optimizers are handed variables alone, and a variable's path changes when its model is loaded.
_owners: ByIdentity[_Owner] = ByIdentity()


def set_owner(weight: keras.Variable, store: Store) -> None:
    _owners[weight] = _Owner(store.table.name, weakref.ref(store))


def store_of(variable: Any) -> Store | None:
    """The store whose rows a layer's weight holds."""
    owner = _owners.get(variable)
    return None if owner is None or owner.store is None else owner.store()


def table_name_of(variable: Any) -> str | None:
    """The name of the table that a variable holds, or holds a shard of."""
    owner = _owners.get(variable)
    return None if owner is None else owner.name


def mark_table(variable: Any, name: str) -> None:
    """Makes a variable of your own count as a table for `Split` and `RowwiseAdagrad`.

    The layers' tables already do. Call it before the optimizer is built.
    """
    owner = _owners.get(variable)
    _owners[variable] = _Owner(name, None if owner is None else owner.store)
