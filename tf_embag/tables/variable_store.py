"""A table in a layer's Keras weights: whole or sharded, floats or packed bytes."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag import quantization
from tf_embag._internals import keras_layers, keras_weights, tf_variables
from tf_embag.backends.source import Source
from tf_embag.distribute import devices, replicas, row_access, shards
from tf_embag.distribute.rows import VariableRows
from tf_embag.keys.settings import Keys
from tf_embag.keys.table_keys import TableKeys
from tf_embag.tables import initial_values, optimizer_state, placement, weights
from tf_embag.tables.store import Store, set_owner
from tf_embag.tables.table import Table


class VariableStore(Store):
    """Adds the table's weights to `layer`."""

    def __init__(
        self, layer: keras.Layer, table: Table, weight_name: str, quantized: str | None
    ) -> None:
        super().__init__(table, weight_name, quantized)
        if quantized is None:
            self._add_floats(layer)
        else:
            self._add_bytes(layer)
        if isinstance(table.keys, Keys):
            dtype = table.dtype or layer.variable_dtype
            with devices.on_host_of(self.variables[0]):
                samples = initial_values.draw_samples(table, self.variables[0], dtype)
            self.keys = TableKeys(self, table.keys, samples)
            self.keys.attach(layer, weight_name)

    @property
    def embeddings(self) -> Any:
        return self._floats if self.quantized else self._whole

    def source(self) -> Source:
        table, values = self.table, self._values()
        storage = self.quantized or values.dtype.name
        shape = table.input_dim, table.output_dim
        source = Source(table.name, values, table.options, storage, *shape, bool(self.quantized))
        return replace(source, on_host=True) if self.placement.on_host else source

    def rows(self) -> VariableRows:
        return VariableRows(self.variables, self.changes.note_rows)

    def read(self) -> np.ndarray:
        return self._whole.numpy()

    def write(self, values: Any) -> None:
        if self.placement.served:
            row_access.assign_in_pieces(keras_weights.unwrap(self._whole), values)
            self.changes.note_assignment()
        else:
            self._whole.assign(values)

    def pack(self, quantized: str) -> np.ndarray:
        values = self._values()
        with devices.on_host_of(self.variables[0]):
            return quantization.pack_rows(
                self.table.name,
                lambda start, end: tf.gather(values, tf.range(start, end, dtype=tf.int64)),
                values.shape,
                quantized,
            )

    def quantize(self, layer: keras.Layer, quantized: str, packed: np.ndarray) -> None:
        floats, self.quantized = self.weights, quantized
        keras_layers.replace_weight(layer, floats[0], lambda: self._add_bytes(layer))
        for shard in floats[1:]:
            keras_layers.replace_weight(layer, shard, lambda: None)
        self.write(packed)
        optimizer_state.save_by_name(floats, None)
        # An optimizer or a trace may still hold the old variable, so its memory is given up here.
        for copy in [copy for shard in floats for copy in replicas.copies_of(shard.value)]:
            tf_variables.drop_rows(copy)

    @functools.cached_property
    def _floats(self) -> weights.UnpackedTable:
        return weights.UnpackedTable(self)

    def _values(self) -> Any:
        parts = [keras_weights.unwrap(weight) for weight in self.weights]
        if len(parts) == 1:
            return parts[0] if tf.is_tensor(parts[0]) else tf.convert_to_tensor(parts[0])
        # In Keras's stateless scope, tensors stand in for the weights.
        return tf.concat(parts, 0) if isinstance(parts[0], tf.Tensor) else self._whole

    def _add_floats(self, layer: keras.Layer) -> None:
        table = self.table
        dtype = table.dtype or layer.variable_dtype
        self._add(layer, self._create(dtype, table.fresh_initializer()), table.trainable)
        weights.regularize_and_constrain(self.weights, table, layer.variable_dtype)
        initial_values.zero_padding_row(table, keras_weights.unwrap(self._whole))

    def _add_bytes(self, layer: keras.Layer) -> None:
        if self.keys is not None and self.placement.served:  # each map is of one shard's rows
            created = placement.create_bytes_beside(self.variables, self.weight_name, self.shape[1])
        else:
            created = self._create("uint8", keras.initializers.Zeros())
        self._add(layer, created, trainable=False)

    def _create(self, dtype: str, initializer: Any) -> Any:
        draw = initial_values.row_initializer(self.table.name, initializer, self.shape, dtype)
        return placement.create_variable(self.table, self.weight_name, self.shape, dtype, draw)

    def _add(self, layer: keras.Layer, created: Any, trainable: bool) -> None:
        self.variables = shards.shards_of(created)
        self.placement = placement.Placement.of(self.variables, self.table)
        self.weights = weights.add_weights(layer, self.weight_name, self.variables, trainable)
        whole = len(self.weights) == 1
        self._whole = self.weights[0] if whole else weights.ShardedTable(self, created.name)
        for weight in self.weights:
            set_owner(weight, self)
        self.changes.follow(self.variables)
        optimizer_state.save_by_name(self.weights, self.file_key)
        # tf.train.Checkpoint and SavedModels find a weight only if it is an attribute.
        setattr(layer, self.file_key, self._whole)
