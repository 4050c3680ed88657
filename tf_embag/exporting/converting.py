"""What LiteRT and ONNX files cannot hold, and how that is said."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

_MAX_BYTES = 2**31  # of a FlatBuffer, and of a protocol buffer
_IN_A_SAVED_MODEL = 'or export with format="saved_model"'


def check_inputs(specs: Mapping[str, tf.TypeSpec], format: str) -> None:
    if sparse := [name for name, spec in specs.items() if isinstance(spec, tf.SparseTensorSpec)]:
        raise ValueError(
            f'format="{format}" does not support sparse inputs, and the model has {sparse}. '
            f"Declare them with keras.Input(..., ragged=True) instead, {_IN_A_SAVED_MODEL}."
        )


def check(serve: Any, format: str) -> None:
    """Refuses what is known not to convert, before the converter fails in its own words."""
    specs = {spec.name: spec for spec in serve.structured_input_signature[0]}
    tensors = [*specs.items(), *serve.structured_outputs.items()]
    if strings := [name for name, tensor in tensors if tensor.dtype == tf.string]:
        raise ValueError(
            f'format="{format}" does not support strings, and {strings} are strings. Convert text '
            "to ids in the client and export the part of the model that takes ids, "
            f"{_IN_A_SAVED_MODEL}."
        )
    variables = {id(variable.handle) for variable in serve.variables}
    if others := [
        inner
        for outer, inner in serve.graph.captures
        if outer.dtype == tf.resource and id(outer) not in variables
    ]:
        raise unsupported(serve, format, {op.type for one in others for op in one.consumers()})
    size = sum(one.shape.num_elements() * one.dtype.size for one in serve.variables)
    if size >= _MAX_BYTES:
        raise ValueError(
            f'format="{format}" is limited to 2 GB, but the weights take {size / 2**30:.1f} GB. '
            f"Quantize the tables, {_IN_A_SAVED_MODEL}."
        )


def unsupported(serve: Any, format: str, op_types: Collection[str]) -> ValueError:
    """Names each op, and the first node of its kind, whose name holds its layer's."""
    places = {op.type: f" (at {op.name})" for op in reversed(serve.graph.get_operations())}
    found = ", ".join(name + places.get(name, "") for name in sorted(op_types))
    return refusal(format, f"that format has no op for {found}")


def refusal(format: str, cause: str) -> ValueError:
    return ValueError(
        f'The model cannot be written with format="{format}": {cause}. Move that step into the '
        f"client and export the rest, {_IN_A_SAVED_MODEL}."
    )
