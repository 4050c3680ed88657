"""Output shapes and masks for Keras's symbolic calls, and a check of their tokenizer."""

from __future__ import annotations

import warnings
from typing import Any

import keras
import tensorflow as tf

from tf_embag._internals import (
    keras_layers,
)
from tf_embag.backends.lookup import are_used
from tf_embag.ids.inputs import Form
from tf_embag.layers.tokenizer import Tokenizer
from tf_embag.lookup import features
from tf_embag.tables.feature import Feature
from tf_embag.tables.table import Table


@keras.saving.register_keras_serializable(package="tf_embag")
class MaskOf(keras.Operation):
    """The mask that a lookup gave its output, as a step of a Functional model.

    `compute_mask` cannot work it out, since Keras shows it the ids but not their offsets.
    """

    def call(self, output: tf.Tensor) -> tf.Tensor:
        return keras_layers.get_keras_mask(output)

    def compute_output_spec(self, output: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(output.shape[:-1], "bool")


def output_spec(feature: Feature, form: Form, dtype: str) -> keras.KerasTensor:
    output = features.output_spec(feature, form, dtype)
    if features.has_mask(feature, form):
        keras_layers.set_keras_mask(output, MaskOf()(output))
    return output


def output_mask(feature: Feature, ids: Any, mask: Any) -> Any:
    """For `compute_mask`: the mask of dense ids that are not pooled. A call attaches every mask."""
    if feature.combiner is not None or feature.is_sequence:
        return None
    if feature.table.keys is not None or not features.has_mask(feature, Form.of(ids)):
        return None
    kept = are_used(ids, feature.table.options, feature.table.input_dim)
    return kept if mask is None else keras.ops.logical_and(kept, mask)


def warn_if_too_short(table: Table, ids: Any) -> None:
    """Notices, while a model is put together, that a Tokenizer has more ids than `table` rows."""
    maker = keras_layers.maker_of(ids)
    if not isinstance(maker, Tokenizer) or table.keys is not None:
        return
    if table.options.out_of_range == "error" and maker.vocabulary_size() > table.input_dim:
        warnings.warn(
            f"Tokenizer '{maker.name}' has {maker.vocabulary_size():,} ids, counting its buckets, "
            f"but table '{table.name}' has only {table.input_dim:,} rows, so lookups will fail. "
            "Pass input_dim=tokenizer.vocabulary_size(), which from_pretrained takes too.",
            stacklevel=2,
        )
