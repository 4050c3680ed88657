"""Lets a warm start treat the weight of a Keras `Embedding` as a table."""

from __future__ import annotations

from typing import Any

import keras

from tf_embag._internals import keras_layers
from tf_embag.distribute.rows import VariableRows
from tf_embag.tables.store import Store
from tf_embag.tables.table import Table


class EmbeddingStore(Store):
    def __init__(self, layer: keras.layers.Embedding) -> None:
        super().__init__(Table(layer.name, layer.input_dim, layer.output_dim), "embeddings")
        self.weights = keras_layers.own_weights(layer)

    @staticmethod
    def suits(layer: Any) -> bool:
        """With LoRA or quantization, an `Embedding` has other weights than its rows."""
        if not isinstance(layer, keras.layers.Embedding):
            return False
        shapes = [tuple(weight.shape) for weight in keras_layers.own_weights(layer)]
        return shapes == [(layer.input_dim, layer.output_dim)]

    def rows(self) -> VariableRows:
        return VariableRows(self.weights)
