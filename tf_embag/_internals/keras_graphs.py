"""What Keras keeps private of a functional model's graph."""

from __future__ import annotations

from typing import Any, NamedTuple

import keras


class Call(NamedTuple):
    """One call of a layer, or of an operation from `keras.ops`."""

    operation: Any
    first_argument: Any  # nested as it was given
    inputs: list[keras.KerasTensor]
    outputs: list[keras.KerasTensor]


class Graph(NamedTuple):
    inputs: list[keras.KerasTensor]
    calls: list[Call]  # each comes after those whose outputs it takes
    outputs: list[keras.KerasTensor]


def graph_of(layer: Any) -> Graph | None:
    """That of a functional or sequential model. Other layers have only their Python code."""
    function = layer._functional if isinstance(layer, keras.Sequential) else layer
    if not isinstance(function, keras.Function):
        return None
    by_depth = function._nodes_by_depth
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    calls = [
        Call(node.operation, _first_argument(node.arguments), node.input_tensors, node.outputs)
        for node in nodes
        if not node.is_input
    ]
    return Graph(function.inputs, calls, function.outputs)


def _first_argument(arguments: Any) -> Any:
    return arguments.args[0] if arguments.args else arguments.kwargs.get("ids")
