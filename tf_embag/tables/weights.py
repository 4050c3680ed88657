"""A table as Keras and its users see it. A weight cannot be sharded, so each shard has one."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tf_embag import quantization
from tf_embag._internals import keras_layers, keras_weights, tf_variables
from tf_embag.distribute import devices
from tf_embag.tables.store import Store, store_of
from tf_embag.tables.table import Table


class TableWeight(keras_weights.AdoptingWeight):
    """Tells the table's store of the writes that go through Keras. A copy has no store."""

    def assign(self, value: Any) -> Any:
        with devices.on_host_of(self):
            assigned = super().assign(value)
        if not keras_layers.in_stateless_scope():
            self.on_restore()
        return assigned

    def on_restore(self) -> None:
        if (store := store_of(self)) is not None:
            store.changes.note_assignment()

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        # A layer that is tied to the table may still hold the weight that `quantize` has emptied.
        store = store_of(self)
        if store is None or not store.quantized or self.dtype == "uint8" or len(store.weights) > 1:
            return super().__tf_tensor__(dtype, name)
        return tf.convert_to_tensor(tf.cast(store.embeddings.value, self.dtype), dtype, name=name)

    # Keras's optimizers write to the variable behind a weight, and then ask for its constraint.
    @keras.Variable.constraint.getter
    def constraint(self) -> Any:
        store = store_of(self)
        if store is None or store.claims.at_work:
            return super().constraint
        return store.on_other_optimizer() or super().constraint


class ShardedTable(tf_variables.ReportingShardedVariable):
    """All of a table's shards as one variable, which is frozen and assigned as a weight is."""

    def __init__(self, store: Store, name: str) -> None:
        super().__init__(list(store.variables), name)
        self._store = store

    @property
    def trainable(self) -> bool:
        return self._store.trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._store.trainable = value

    def assign(self, *args: Any, **kwargs: Any) -> Any:
        assigned = super().assign(*args, **kwargs)
        self.on_restore()
        return assigned

    def on_restore(self) -> None:
        self._store.changes.note_assignment()


class UnpackedTable(keras_weights.ComputedWeight):
    """A quantized table's float values, which are unpacked whenever they are read."""

    def __init__(self, store: Store) -> None:
        assert store.quantized is not None
        self._store, self._mode, table = store, store.quantized, store.table
        shape = table.input_dim, table.output_dim
        super().__init__(store.variables[0], shape, "float32", store.weight_name, False)

    @property
    def value(self) -> tf.Tensor:
        if tf.executing_eagerly() and not keras_layers.in_stateless_scope():
            with devices.on_host_of(self._store.variables[0]):
                return tf.constant(self.numpy())
        packed = tf.convert_to_tensor(self._store.source().values)
        return tf.ensure_shape(
            quantization.dequantize(packed, self._mode, self.shape[1]), self.shape
        )

    def numpy(self) -> np.ndarray:
        return quantization.unpack(self._store.read(), self._mode, self.shape[1])

    @keras.Variable.trainable.setter
    def trainable(self, value: bool) -> None:
        if value:
            self._refuse("cannot be trained. Train the float model, and quantize it afterwards")

    def assign(self, value: Any) -> NoReturn:
        self._refuse("its floats cannot be assigned. Give set_tables what quantization.pack makes")

    def _refuse(self, problem: str) -> NoReturn:
        raise ValueError(f"Table '{self._store.table.name}' is quantized, and {problem}.")


def add_weights(
    layer: keras.Layer, name: str, variables: Sequence[Any], trainable: bool
) -> list[keras.Variable]:
    """Gives the layer a weight for each of a table's shards."""
    weights = []
    for i, variable in enumerate(variables):
        label = f"{name}.shard_{i}_of_{len(variables)}" if len(variables) > 1 else name
        with keras.name_scope(layer.name, caller=layer):
            weight = TableWeight(variable, variable.shape, variable.dtype.name, label, trainable)
        keras_layers.track_weight(layer, weight)
        weights.append(weight)
    return weights


def regularize_and_constrain(
    weights: Sequence[keras.Variable], table: Table, layer_dtype: str
) -> None:
    """Both are functions of the whole table, so the first shard's stand for all."""
    regularizer = _in_type_of_loss(table.embeddings_regularizer, weights[0].dtype, layer_dtype)
    constraint = table.embeddings_constraint
    if len(weights) == 1 or (regularizer is None and constraint is None):
        weights[0].regularizer, weights[0].constraint = regularizer, constraint
        return
    warnings.warn(
        f"Table '{table.name}' is sharded, and its regularizer or constraint brings all of it to "
        "the worker at every step. An optimizer's row_l2, and max_norm, stay on the servers.",
        stacklevel=2,
    )

    def constrain(first: keras.Variable) -> tf.Tensor:
        parts = tf.split(constraint(tf.concat(weights, 0)), [w.shape[0] for w in weights])
        for weight, part in zip(weights[1:], parts[1:], strict=True):
            weight.assign(part)
        return parts[0]

    if regularizer is not None:
        weights[0].regularizer = lambda first: regularizer(tf.concat(weights, 0))
    if constraint is not None:
        weights[0].constraint = constrain


def _in_type_of_loss(regularizer: Any, table_dtype: str, layer_dtype: str) -> Any:
    """Keras adds up losses without casting them, and a sum in half precision would overflow."""
    dtype = "float64" if layer_dtype == "float64" else keras.config.floatx()
    if regularizer is None or table_dtype == dtype:
        return regularizer
    math = "float64" if "float64" in (table_dtype, dtype) else "float32"
    return lambda table: tf.cast(regularizer(tf.cast(tf.convert_to_tensor(table), math)), dtype)
