"""A table's variable inside a layer: how it is made, read, packed and saved."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag import _internals, quantization
from tf_embag.backends import Source
from tf_embag.table import Table, mark_table


class StoredTable:
    """Adds the table's weight to `layer`: floats, or packed bytes if `packed` names a mode."""

    def __init__(self, layer: keras.Layer, table: Table, weight_name: str, packed: str | None):
        self.table, self.packed, self._weight_name = table, packed, weight_name
        self.variable = (
            self._add_floats(layer) if packed is None else self._add_bytes(layer, packed)
        )
        self._attach(layer)

    @property
    def trainable(self) -> bool:
        return self.variable.trainable

    def source(self) -> Source:
        table = self.table
        if self.packed is None:
            return Source.of(table.name, self.variable, table.options)
        values = _internals.unwrap(self.variable)
        shape = table.input_dim, table.output_dim
        return Source(table.name, values, table.options, self.packed, *shape, frozen=True)

    def numpy(self) -> np.ndarray:
        """The whole table, or its packed bytes, in this process's memory."""
        return self.variable.numpy()

    def pack(self, mode: str) -> np.ndarray:
        """The table's packed bytes. Nothing changes yet."""
        values = _internals.unwrap(self.variable)
        return quantization.pack_rows(
            self.table.name,
            lambda start, end: tf.gather(values, tf.range(start, end, dtype=tf.int64)),
            values.shape,
            mode,
        )

    def become(self, layer: keras.Layer, mode: str, packed: np.ndarray) -> None:
        """Replaces the float table with its packed bytes."""
        floats = self.variable
        self.variable = _internals.replace_weight(
            layer, floats, lambda: self._add_bytes(layer, mode)
        )
        self.variable.assign(packed)
        self.packed = mode
        self._attach(layer)
        # An optimizer or a trace may still hold the old variable, so its memory is given up here.
        for copy in getattr(floats.value, "values", [floats.value]):
            empty = tf.zeros([0, self.table.output_dim], floats.dtype)
            tf.raw_ops.AssignVariableOp(resource=copy.handle, value=empty)

    def assign(self, values: Any) -> None:
        self.variable.assign(values)

    def save(self, store: Any, key: str) -> None:
        store[key] = self.variable

    def load(self, store: Any, key: str) -> None:
        saved = store[key]
        if tuple(saved.shape) != tuple(self.variable.shape) or (
            (saved.dtype == np.uint8) != (self.packed is not None)
        ):
            raise ValueError(
                f"Table '{self.table.name}' is {self.variable.dtype} {tuple(self.variable.shape)}, "
                f"but the file holds {saved.dtype} {saved.shape}. Build the layer with the sizes, "
                "and the quantization, that it was saved with."
            )
        self.assign(saved)

    def _attach(self, layer: keras.Layer) -> None:
        mark_table(self.variable, self.table.name)
        # tf.train.Checkpoint and SavedModels find a weight only if it is an attribute.
        setattr(layer, f"table_{self._weight_name}", self.variable)

    def _add_floats(self, layer: keras.Layer) -> keras.Variable:
        table = self.table
        return layer.add_weight(
            name=self._weight_name,
            shape=(table.input_dim, table.output_dim),
            dtype=table.dtype,
            initializer=_initializer(table),
            regularizer=table.embeddings_regularizer,
            constraint=table.embeddings_constraint,
            trainable=table.trainable,
            autocast=False,  # mixed precision would cast the whole table at every step
        )

    def _add_bytes(self, layer: keras.Layer, mode: str) -> keras.Variable:
        return layer.add_weight(
            name=self._weight_name,
            shape=(self.table.input_dim, quantization.row_bytes(mode, self.table.output_dim)),
            dtype="uint8",
            initializer="zeros",
            trainable=False,
        )


def _initializer(table: Table) -> Any:
    initializer, padding = table.embeddings_initializer, table.options.padding_idx
    if getattr(initializer, "get_config", None) and initializer.get_config().get("seed", 0) is None:
        # An unseeded Keras initializer draws its seed once, so tables that share it would be equal.
        initializer = initializer.from_config(initializer.get_config())
    if padding is None:
        return initializer

    def with_zero_row(shape: Any, dtype: Any = None) -> tf.Tensor:
        values = tf.convert_to_tensor(initializer(shape, dtype=dtype), dtype)
        row = tf.constant([[padding % shape[0]]], tf.int64)
        return tf.tensor_scatter_nd_update(values, row, tf.zeros([1, shape[1]], dtype))

    return with_zero_row
