"""Output shapes and masks for Keras's symbolic calls, and checks of where the ids came from."""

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


def warn_if_densified(table: Table, feature: str, ids: Any) -> None:
    """Keras silently makes sparse ids dense for an `Input` that is not sparse. A graph shows it."""
    if table.padding_idx == 0 or not tf.is_symbolic_tensor(ids):
        return
    op = ids.op
    while op.type in ("Cast", "Identity"):
        op = op.inputs[0].op
    if op.type == "SparseToDense" and tf.get_static_value(op.inputs[3]) == 0:
        warnings.warn(
            f"The sparse ids of feature '{feature}' were made dense, so every gap reads row 0 of "
            f"table '{table.name}'. Start the model with keras.Input(..., sparse=True, "
            'dtype="int64"), or pass padding_idx=0.',
            stacklevel=2,
        )
