"""Converts a traced model to an ONNX file, with tf2onnx."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embag.exporting import converting

try:
    import onnx
    import onnxruntime
    import tf2onnx
except ImportError as error:
    raise ImportError(
        f'format="onnx" needs {error.name}. Install it with `pip install "tf_embag[onnx]"`.'
    ) from error

_OPSET = 18  # the first whose ScatterElements can take a maximum
_REDUCTIONS = {"UnsortedSegmentSum": "add", "UnsortedSegmentMax": "max"}


def convert(serve: Any) -> bytes:
    """The file's bytes, once ONNX Runtime has loaded them."""
    specs = serve.structured_input_signature[0]
    if shared := [spec.name for spec in specs if spec.name in serve.structured_outputs]:
        raise ValueError(
            f"In ONNX an input and an output cannot share a name, as {shared} do. Give the "
            'outputs other names, as in keras.Model(inputs, {"vector": output}).'
        )
    model, _ = tf2onnx.convert.from_function(
        tf.function(lambda *tensors: serve(*tensors), autograph=False),
        specs,
        opset=_OPSET,
        custom_op_handlers={op: (_scatter, ["Slice", how]) for op, how in _REDUCTIONS.items()},
    )
    # tf2onnx copies an op that it does not know into the file.
    if missing := {node.op_type for node in model.graph.node if not onnx.defs.has(node.op_type)}:
        raise converting.unsupported(serve, "onnx", missing)
    _check_concatenations(model.graph, _ranks(model))
    ends = [end.name for end in (*model.graph.input, *model.graph.output)]
    _shorten_names(model.graph, {name: name for name in ("", *ends)})
    content = model.SerializeToString()
    try:
        onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common base
        raise converting.refusal("onnx", f"ONNX Runtime says: {error}") from error
    return content


def _ranks(model: Any) -> dict[str, int]:
    """Of the tensors whose rank is known."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {one.name: one.type.tensor_type for one in (*graph.value_info, *graph.output)}
    return {name: len(one.shape.dim) for name, one in types.items() if one.HasField("shape")}


def _check_concatenations(graph: Any, ranks: dict[str, int]) -> None:
    """Makes each Concat fail for inputs that differ in another axis than its own.

    ONNX Runtime does not check an empty input, and leaves its part of the output as the last
    request wrote it. So each input is first reshaped to the largest sizes among them.
    """
    nodes = []

    def op(kind: str, *inputs: str, **attributes: Any) -> str:
        name = tf2onnx.utils.make_name("checked")
        nodes.append(onnx.helper.make_node(kind, inputs, [name], **attributes))
        return name

    for node in list(graph.node):
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _check_concatenations(attribute.g, ranks)
        if node.op_type == "Concat" and len(node.input) > 1 and ranks.get(node.output[0]) != 1:
            axis = op("Constant", value_ints=[onnx.helper.get_node_attr_value(node, "axis")])
            shapes = [op("Shape", one) for one in node.input]
            largest = op("Max", *shapes)
            for i, shape in enumerate(shapes):
                wanted = op("ScatterElements", largest, axis, op("Gather", shape, axis))
                node.input[i] = op("Reshape", node.input[i], wanted, allowzero=1)
        nodes.append(copy.deepcopy(node))
    del graph.node[:]
    graph.node.extend(nodes)


def _shorten_names(graph: Any, short: dict[str, str]) -> None:
    """Numbers the tensors that `short` lacks. TensorFlow's names can outweigh a packed table."""

    def rename(name: str) -> str:
        return short.setdefault(name, f"_{len(short)}")  # no input's name begins with "_"

    del graph.value_info[:]
    for value in (*graph.input, *graph.initializer, *graph.output):
        value.name = rename(value.name)
    for node in graph.node:
        node.ClearField("name")
        node.input[:], node.output[:] = map(rename, node.input[:]), map(rename, node.output[:])
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _shorten_names(attribute.g, short)


def _scatter(graph: Any, node: Any, name: str, arguments: list[str]) -> None:
    """A segment op as ScatterElements.

    tf2onnx's own rule sorts the ids, and pads every segment to the length of the longest.
    """
    (reduction,), (values, segments, count) = arguments, node.input
    rank, dtype = graph.get_rank(values), graph.get_dtype(values)
    if rank is None or graph.get_rank(segments) != 1:
        raise converting.refusal("onnx", f"the segment ids of {name} are not a vector")

    def op(kind: str, *inputs: Any, **attributes: Any) -> str:
        names = [one if isinstance(one, str) else constant(one) for one in inputs]
        return graph.make_node(kind, names, attr=attributes).output[0]

    def constant(value: Any) -> str:
        return graph.make_const(tf2onnx.utils.make_name("const"), np.asarray(value)).output[0]

    count = op("Reshape", op("Cast", count, to=onnx.TensorProto.INT64), [1])
    # Negative ids, which TensorFlow drops, go to a spare last row.
    segments = op("Max", op("Cast", segments, to=onnx.TensorProto.INT64), -1)
    segments = op("Expand", op("Reshape", segments, [-1] + [1] * (rank - 1)), op("Shape", values))
    shape = op("Concat", op("Add", count, 1), op("Shape", values, start=1), axis=0)
    numbers = onnx.helper.tensor_dtype_to_np_dtype(dtype)
    start = np.array(0 if reduction == "add" else tf.as_dtype(numbers).min, numbers)
    rows = op("ScatterElements", op("Expand", start, shape), segments, values, reduction=reduction)
    graph.replace_inputs(node, [rows, constant([0]), count])
