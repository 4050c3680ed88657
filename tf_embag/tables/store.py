"""The owner of a table's state, and how a variable leads back to it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tf_embag._internals import keras_optimizers, keras_weights
from tf_embag._weak import ByIdentity
from tf_embag.backends.source import Source
from tf_embag.distribute.rows import Rows, VariableRows, in_blocks
from tf_embag.keys.keyed_rows import Slot
from tf_embag.keys.table_keys import TableKeys
from tf_embag.keys.updates import ending_steps
from tf_embag.quantization import row_bytes, unpack
from tf_embag.tables import optimizer_state
from tf_embag.tables.changes import Changes
from tf_embag.tables.claims import Claims
from tf_embag.tables.costs import Costs
from tf_embag.tables.placement import Placement
from tf_embag.tables.state import TableState, form_of
from tf_embag.tables.table import Table


class Store:
    """Holds one table of one layer. Layers, optimizers and saving use this interface alone.

    Attributes:
        table: The description.
        weight_name: What the layer and its files call the table.
        placement: Where the rows are.
        weights: The Keras weights that hold the rows: one, or one for each shard.
        variables: Their TensorFlow variables. On an embedding engine, both lists are empty.
        quantized: `"int8"`, `"int4"`, or None for floats.
        keys: Which key has which row, for a table with `Keys`.
        claims: Whether row optimizers are all that trains the table.
        changes: Which rows have changed.
        costs: How the last update went, and so what a step costs.
        skipped: Whether the last Keras file that the layer read had no rows that fit this table.
    """

    def __init__(self, table: Table, weight_name: str, quantized: str | None = None) -> None:
        self.table, self.weight_name, self.quantized = table, weight_name, quantized
        self.placement = Placement()
        self.weights: Sequence[keras.Variable] = ()
        self.variables: Sequence[Any] = ()
        self.keys: TableKeys | None = None
        self.claims = Claims()
        self.changes = Changes(table.input_dim, self.claims, lambda: self.trainable)
        self.costs = Costs(table)
        self.skipped = False

    @property
    def embeddings(self) -> Any:
        """The table as one variable of floats, for users."""
        raise NotImplementedError

    @property
    def trainable(self) -> bool:
        return any(weight.trainable for weight in self.weights)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        for weight in self.weights:
            weight.trainable = value and not self.quantized

    @property
    def shape(self) -> tuple[int, int]:
        """Of what `read` gives: the columns of a quantized table are bytes."""
        width = self.table.output_dim
        return self.table.input_dim, row_bytes(self.quantized, width) if self.quantized else width

    def source(self) -> Source:
        """The table as a backend reads it."""
        raise NotImplementedError

    def state(self, optimizer: Any = None) -> TableState:
        """All that makes up the table and, with a built optimizer, its state there."""
        key_map = None if self.keys is None else self.keys.key_map
        state = TableState(form_of(self.table), self.quantized, self.rows(), key_map)
        for name, parts in self.slots(optimizer).items():
            if parts[0].shape[:1] == self.weights[0].shape[:1]:
                state.slots[name] = VariableRows(parts)
            else:
                state.other_slots[name] = parts[0]
        return state

    def rows(self) -> Rows:
        """Reads and writes any rows. What it writes counts as changed."""
        raise NotImplementedError

    def as_floats(self, values: np.ndarray) -> np.ndarray:
        """Rows as they were read, unpacked if the table is quantized."""
        return unpack(values, self.quantized, self.table.output_dim) if self.quantized else values

    def read_floats(self, rows: np.ndarray) -> np.ndarray:
        """The values of some rows, which are in order, read a block at a time."""
        table, done = self.rows(), 0
        dtype = np.float32 if self.quantized else table.dtype
        values = np.empty((len(rows), self.table.output_dim), dtype)
        for own in in_blocks(rows, [table]):
            values[done : done + len(own)] = self.as_floats(table.read(own))
            done += len(own)
        return values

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

    def claim(self, optimizer: Any) -> None:
        """A row optimizer has been built for the table."""
        self.claims.claimed = True
        if self.keys is not None:
            self.keys.updates.expect(optimizer.gradient_accumulation_steps or 1)

    def add_slot(self, optimizer: Any, weight: Any, name: str, slot: Any, initializer: Any) -> None:
        """A row optimizer has made state for one of the weights."""
        if self.keys is not None:
            with tf.init_scope():  # `fit` may build the optimizer while it traces the step
                first = float(keras.initializers.get(initializer)((), dtype="float64"))
            self.keys.rows.slots.setdefault(optimizer, {})[self._shard_of(weight), name] = Slot(
                keras_weights.unwrap(slot),
                None if name == "average" else first,
                pending=name == "gradient_accumulator",
            )

    def awaits_update(self) -> bool:
        """Whether a lookup has begun a step, which must end even if the table gets no gradient."""
        return self.keys is not None and self.keys.updates.step_has_begun()

    def state_reader(self, entries: Any, optimizer: Any) -> Callable[[Any], Any]:
        """From a variable of the optimizer to the values that go with the rows in a Keras file."""
        if self.keys is None or optimizer not in self.keys.rows.slots:
            return lambda variable: variable
        return self.keys.files.snapshot(entries).of

    def on_slots_loaded(self, entries: Any, optimizer: Any) -> None:
        """The optimizer's state follows the rows, which loading may move to other shards."""
        if self.keys is not None and optimizer in self.keys.rows.slots:
            self.keys.files.restoration(entries).slots_are_loaded(optimizer)

    def on_other_optimizer(self) -> Callable[[Any], NoReturn] | None:
        """Something other than a row optimizer may have updated the table.

        Returns a constraint that refuses it, if the table cannot be trained in that way.
        """
        self.claims.note_other_writer()
        if self.keys is not None:
            return self._refuse_optimizer
        self.costs.note_other_optimizer()
        return None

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
        if self.keys is not None and not len(self.keys.key_map):
            shared = self.keys.key_map.shared_rows
            if not np.array_equal(array[shared:], self.read()[shared:]):
                raise ValueError(
                    f"Table '{self.table.name}' has keys=Keys(...) and holds no key yet, so these "
                    "rows would be drawn anew as keys take them. Give each key its vector with "
                    "key_map.assign(keys, vectors), or copy rows and keys with set_weights."
                )
        return array

    @property
    def file_key(self) -> str:
        # By name, since by position tables of one shape would swap silently when reordered.
        return f"table_{self.weight_name}"

    def _shard_of(self, weight: Any) -> int:
        return [id(one) for one in self.weights].index(id(weight))

    @tf.autograph.experimental.do_not_convert
    def _refuse_optimizer(self, weight: Any) -> NoReturn:
        caller = keras_optimizers.calling_optimizer()
        raise TypeError(
            f"Table '{self.table.name}' has keys=Keys(...), and cannot be trained by Keras's own "
            f"{'optimizers' if caller is None else type(caller).__name__}, which would never end a "
            "step and would hand one key's state to the next. Use an optimizer from "
            "tf_embag.optimizers, such as Adagrad or Adam, or give the table one with "
            "tf_embag.optimizers.Split."
        )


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


def updating(weights: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """Goes around each update by a row optimizer, of these weights of tables and of others."""
    stores = [(store_of(weight), weight) for weight in weights]
    return ending_steps(
        [(x.keys.updates, x._shard_of(weight)) for x, weight in stores if x and x.keys is not None]
    )
