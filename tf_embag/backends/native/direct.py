"""The lookup as one call of the op that reads dense, ragged and sparse ids as they are."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_embag._internals import (
    tf_gradients,
)
from tf_embag.backends import library
from tf_embag.backends.choice import device_of
from tf_embag.backends.native import op_call, outputs
from tf_embag.backends.source import DirectFeature, Source
from tf_embag.ids.id_tensor import IdTensor

# For each feature: its ids and, if they are a joined batch, its column.
Inputs = Sequence[tuple[IdTensor, int | None]]


class DirectLookup:
    """Features of CPU tables that share a device and a storage type, planned once.

    It keeps no table. Each call takes the `sources` again, for their values, `max_norm`, `frozen`
    and `clip_gradient`. With `concatenate` there is one output, `[batch, sum of widths]`.
    """

    def __init__(
        self, sources: Sequence[Source], features: Sequence[DirectFeature], concatenate: bool
    ) -> None:
        self._dtype, self._storage = sources[0].math_type, sources[0].storage
        self._concatenate = concatenate
        self._widths = [sources[feature.table].width for feature in features]
        self._attributes = op_call.table_attributes(sources) | {
            "feature_names": [feature.name for feature in features],
            "table_ids": [feature.table for feature in features],
            "combiners": [feature.combiner for feature in features],
            "max_lengths": [-1 if f.max_length is None else f.max_length for f in features],
            "concatenate": concatenate,
        }

    def pool(
        self, sources: Sequence[Source], inputs: Inputs, zeros: bool = False
    ) -> list[tf.Tensor]:
        """The outputs, in the math type. With `zeros` they are zeros that carry the gradient."""
        shapes = self._output_shapes(inputs)
        weighted = any(tensor.weights is not None for tensor, _ in inputs)
        differentiable = weighted or not all(source.frozen for source in sources)
        with op_call.on_device(device_of(sources[0].values)):
            tables = [op_call.table_input(source) for source in sources]
            arguments = self._arguments(inputs)
            # Eagerly, each new value of an attribute would make a kernel, and keep it. Forward mode
            # fails on an attribute of shapes, before our own error can name the portable backend.
            shapeless = tf.executing_eagerly() or tf_gradients.has_tangents(
                tables + arguments["weights"]
            )
            pooled, _, _ = library.ops().embag_direct_lookup(
                tables=tables,
                **arguments,
                **op_call.norm_attributes(sources),
                **op_call.gradient_attributes(sources),
                storage=self._storage,
                N=len(shapes),
                shapes=[] if shapeless else shapes,
                zeros=zeros,
            )
            return outputs.marked(pooled) if differentiable else list(pooled)

    def check(self, inputs: Inputs) -> list[Any]:
        """Raises for bad data, and reads no table. Gives the ops that later work must wait for."""
        op = library.ops().embag_direct_check(**self._arguments(inputs))
        return [] if tf.executing_eagerly() else [op]

    def clip_rows(self, sources: Sequence[Source], inputs: Inputs, tables: Collection[int]) -> None:
        """Checks all the inputs, and then brings the rows that they use within `max_norm`."""
        selected = sorted(tables)
        chosen = [sources[table] for table in selected]
        if not chosen:
            self.check(inputs)
            return
        library.ops().embag_direct_clip_rows(
            tables=[source.values.handle for source in chosen],
            **self._arguments(inputs),
            **op_call.norm_attributes(chosen),
            storage=self._storage,
            selected=selected,
        )

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        return self._attributes | id_arguments(inputs, self._dtype) | {"T": self._dtype}

    def _output_shapes(self, inputs: Inputs) -> list[tf.TensorShape]:
        known = {tensor: _batch_shape(tensor) for tensor in {tensor for tensor, _ in inputs}}
        shapes = [known[tensor] for tensor, _ in inputs]
        if not self._concatenate:
            return [one.concatenate([w]) for one, w in zip(shapes, self._widths, strict=True)]
        counts = (shape.num_elements() for shape in shapes)
        bags = next((count for count in counts if count is not None), None)
        return [tf.TensorShape([bags, sum(width or 0 for width in self._widths)])]


def clip_rows_of(source: Source, variable: tf.Variable, ids: tf.Tensor) -> None:
    """Brings rows of a shard or a copy of `source` within `max_norm`. Negative ids are left out."""
    options = replace(source.options, padding_idx=None, out_of_range="skip")
    own = replace(source, values=variable, options=options, rows=variable.shape[0])
    lookup = DirectLookup([own], [DirectFeature("ids", 0, "sum", None)], concatenate=False)
    lookup.clip_rows([own], [(IdTensor(ids), None)], [0])


def id_arguments(inputs: Inputs, dtype: tf.DType) -> dict[str, list[Any]]:
    """What EMBAG_ID_TENSORS of cc/ops/direct_arguments.h takes, but for names and lengths."""
    numbers = {tensor: i for i, tensor in enumerate(dict.fromkeys(t for t, _ in inputs))}
    id_tensors, weights, forms, weight_layouts = [], [], [], []
    for tensor in numbers:
        form, values, layout = _parts(tensor, tensor.ids)
        forms.append(form)
        id_tensors += [values, *layout]
        if tensor.weights is None:
            weight_layouts.append("none")
            continue
        _, values, own = _parts(tensor, tensor.weights)
        weights.append(tf.cast(values, dtype))
        shared = all(a is b for a, b in zip(layout, own, strict=True))
        weight_layouts.append("shared" if shared else "own")
        id_tensors += [] if shared else own
    return {
        "id_tensors": id_tensors,
        "weights": weights,
        "forms": forms,
        "weight_layouts": weight_layouts,
        "joined_features": [tensor.joined_features or 0 for tensor in numbers],
        "feature_inputs": [numbers[tensor] for tensor, _ in inputs],
        "columns": [column or 0 for _, column in inputs],
    }


def _parts(tensor: IdTensor, value: Any) -> tuple[str, tf.Tensor, list[tf.Tensor]]:
    """The form, the values and the layout of the tensor's ids or weights."""
    if isinstance(value, tf.SparseTensor):
        return "sparse", value.values, [value.indices, value.dense_shape]
    if isinstance(value, tf.RaggedTensor):
        # Even a static number of features needs the outer splits: a tf.function trusts its spec.
        return "ragged", value.flat_values, list(reversed(value.nested_row_splits))
    if tensor.offsets is None:
        return "dense", value, []
    return "ragged" if tensor.include_last_offset else "offsets", value, [tensor.offsets]


def _batch_shape(tensor: IdTensor) -> tf.TensorShape:
    ids, shape = tensor.ids, tensor.ids.shape
    if tensor.offsets is not None:
        count = tensor.offsets.shape.with_rank(1)[0]
        return tf.TensorShape([count - tensor.include_last_offset if count else None])
    if tensor.joined_features or isinstance(ids, tf.RaggedTensor):
        return shape.with_rank_at_least(1)[:1] if shape.rank else tf.TensorShape([None])
    if isinstance(ids, tf.SparseTensor):
        return shape.with_rank(shape.rank or ids.indices.shape[-1])[:-1]
    return shape if shape.rank == 1 else shape[:-1]
