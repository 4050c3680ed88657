"""The arguments of the ops: made from lookups, or read from one call for another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf

from tf_embag._internals import tf_gradients
from tf_embag.backends.lookup import Lookup, sources_of
from tf_embag.backends.options import Options
from tf_embag.backends.source import Source
from tf_embag.ids.id_tensor import Given, IdTensor
from tf_embag.ids.inputs import IdRules, TensorIds
from tf_embag.ids.places import Window

NO_PADDING = -(2**63)

PER_TABLE = ("table_names", "paddings", "skip_out_of_range", "scale_by_frequency")
_FEATURE_ATTRIBUTES = (
    *("forms", "weight_layouts", "joined_features", "concatenate", "rows", "widths"),
    *("feature_names", "feature_inputs", "columns", "max_lengths", "keep_last", "table_ids"),
    *("combiners", "by_position", "unpooled", *PER_TABLE),
)

Arguments = dict[str, Any]


def on_device(device: str) -> AbstractContextManager[None]:
    """Keeps ops on a table's kind of device, and its number, but within the current task."""
    spec = tf.DeviceSpec.from_string(device).replace(job=None, replica=None, task=None)
    return tf.device(spec.to_string()) if spec.device_type else nullcontext()


def table_input(source: Source) -> Any:
    """A variable goes in as its handle, since reading it may copy all of it."""
    if not isinstance(source.values, tf.Variable):
        return source.values
    return source.values.handle if source.frozen else tf_gradients.watched_handle(source.values)


def table_attributes(sources: Sequence[Source]) -> Arguments:
    options = [source.options for source in sources]
    return {
        "table_names": [source.name for source in sources],
        "paddings": [NO_PADDING if one.padding_idx is None else one.padding_idx for one in options],
        "skip_out_of_range": [one.out_of_range == "skip" for one in options],
        "scale_by_frequency": [one.scale_grad_by_freq for one in options],
        "rows": [-1 if source.rows is None else source.rows for source in sources],
        "widths": [-1 if source.width is None else source.width for source in sources],
    }


def norm_attributes(sources: Sequence[Source]) -> Arguments:
    """As text, because an op's float attributes have single precision."""
    return {
        "max_norms": [repr(source.options.max_norm or math.inf) for source in sources],
        "norm_types": [repr(source.options.norm_type) for source in sources],
    }


def gradient_attributes(sources: Sequence[Source]) -> Arguments:
    return {
        "gradients": [
            "none" if source.frozen else "sparse" if source.options.sparse else "dense"
            for source in sources
        ],
        "clip_gradients": [source.clip_gradient for source in sources],
    }


def given_ids(lookup: Lookup) -> Given | None:
    """The ids as they were given, if the op's output then has the user's shape."""
    given = lookup.ids.as_given()
    flat_output = lookup.combiner is None and lookup.window is None
    return None if given is None or (flat_output and not given.tensor.is_dense) else given


def of_lookups(
    lookups: Sequence[Lookup], concatenate: bool = False, sizes: Any = None
) -> Arguments:
    """EMBAG_DIRECT_FEATURES of cc/ops/definitions.cc, but for the type `T`.

    `sizes` gives the rows and width of each table that has no values, as a function.
    """
    numbers = {source: i for i, source in enumerate(sources_of(lookups))}
    sources, dtype = list(numbers), lookups[0].source.math_type
    ids = [given_ids(one) or Given.of(one.given_bags) for one in lookups]
    known = all(source.rows is not None and source.width is not None for source in sources)
    sizes = sizes or (lambda: [shape_of(source.values) for source in sources])
    return {
        **of_ids([one.name for one in lookups], ids, [one.window for one in lookups], dtype),
        **table_attributes(sources),
        "sizes": [] if known else [tf.concat(sizes(), 0)],
        "position_weights": [x.position_weights for x in lookups if x.position_weights is not None],
        "by_position": _flags([one.position_weights is not None for one in lookups]),
        "unpooled": _flags([one.combiner is None for one in lookups]),
        "table_ids": [numbers[one.source] for one in lookups],
        "combiners": [one.pooling for one in lookups],
        "concatenate": concatenate,
    }


def of_ids(
    names: Sequence[str], ids: Sequence[Given], windows: Sequence[Window | None], dtype: tf.DType
) -> Arguments:
    """EMBAG_ID_TENSORS of cc/ops/direct_arguments.h."""
    numbers = {tensor: i for i, tensor in enumerate(dict.fromkeys(one.tensor for one in ids))}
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
        "feature_names": list(names),
        "feature_inputs": [numbers[one.tensor] for one in ids],
        "columns": [one.column or 0 for one in ids],
        "max_lengths": [-1 if one is None else one.length for one in windows],
        "keep_last": _flags([one is not None and one.keep_last for one in windows]),
    }


def of_op(op: Any, tensors: Sequence[tf.Tensor]) -> Arguments:
    """What `of_lookups` gave an op. `tensors` are its inputs from the ids to the last weights."""
    arguments = tf_gradients.attributes(op, _FEATURE_ATTRIBUTES)
    weights = sum(tf.compat.as_str(one) != "none" for one in arguments["weight_layouts"])
    counts = {"position_weights": sum(arguments["by_position"]), "sizes": op.get_attr("Z")}
    end = len(tensors)
    for name, count in (counts | {"weights": weights}).items():
        arguments[name], end = list(tensors[end - count : end]), end - count
    return arguments | {"id_tensors": list(tensors[:end])}


def rows_of(name: str, values: Any, storage: str, shape: Sequence[Any], ids: tf.Tensor) -> Lookup:
    """The lookup of one row for each id of a vector, as a gather or `IndexedSlices` has it."""
    source = Source(name, values, Options("sum"), storage, *shape)
    return Lookup("gradient", source, TensorIds("gradient", IdRules(None, False), ids), "sum")


def shape_of(table: Any, dtype: tf.DType = tf.int64) -> tf.Tensor:
    """Of a tensor, a variable or a variable's handle."""
    handle = table.handle if isinstance(table, tf.Variable) else table
    if handle.dtype == tf.resource:
        return tf.raw_ops.VariableShape(input=handle, out_type=dtype)
    return tf.shape(table, dtype)


def _flags(flags: list[bool]) -> list[bool]:
    return flags if any(flags) else []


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
