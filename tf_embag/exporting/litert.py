"""Converts a traced model to a LiteRT file, with TensorFlow's converter."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_embag._internals import (
    tf_functions,
)
from tf_embag.exporting import converting

try:
    from ai_edge_litert.tools import flatbuffer_utils
except ImportError as error:
    raise ImportError(
        f'format="litert" needs {error.name}. Install it with `pip install "tf_embag[litert]"`.'
    ) from error


def convert(serve: Any, scratch: Path) -> bytes:
    """The file's bytes. It goes by way of a SavedModel, from which it takes the tensors' names."""
    _check_types(serve)
    root = tf.Module()
    root.state = list(serve.variables)
    tf.saved_model.save(root, os.fspath(scratch), signatures=serve)
    try:
        content = tf.lite.TFLiteConverter.from_saved_model(os.fspath(scratch)).convert()
    except tf_functions.LiteConverterError as error:
        if missing := set(re.findall(r"'tf\.(\w+)' op is neither", str(error))):
            raise converting.unsupported(
                serve, "litert", missing
            ) from None  # it quotes the whole graph
        raise converting.refusal("litert", "the converter failed, as shown above") from error
    return _without_inner_names(content)


def _check_types(serve: Any) -> None:
    """The converter's own errors for these would name neither the cause nor the way round."""
    if wide := [one.name.partition(":")[0] for one in serve.variables if one.dtype == tf.float64]:
        raise ValueError(
            f'format="litert" does not support float64, which the weights {wide} have. Use '
            'float32, or export with format="onnx" or format="saved_model".'
        )
    for op in serve.graph.get_operations():
        if ("MatMul" in op.type or op.type == "Einsum") and op.inputs[0].dtype == tf.int8:
            raise ValueError(
                f'format="litert" cannot multiply int8 matrices, as a quantized dense layer does '
                f"(at {op.name}). Call quantize on the bag layers rather than on the whole model, "
                'or export with format="onnx" or format="saved_model".'
            )


def _without_inner_names(content: bytes) -> bytes:
    """TensorFlow's names for the tensors inside can outweigh a packed table."""
    model = flatbuffer_utils.read_model_from_bytearray(content)
    for graph in model.subgraphs:
        for index in set(range(len(graph.tensors))) - {*graph.inputs, *graph.outputs}:
            graph.tensors[index].name = str(index)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))
