"""What `tf.function` and XLA keep private: tracing, devices and the order of ops."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf
from tensorflow.lite.python.convert_phase import ConverterError as LiteConverterError
from tensorflow.python.framework import auto_control_deps, auto_control_deps_utils, ops
from tensorflow.python.ops import control_flow_switch_case

__all__ = ["LiteConverterError"]

colocate_with = ops.colocate_with

run_by_device = control_flow_switch_case.execute_fn_for_device

register_read_only_op = auto_control_deps_utils.register_read_only_resource_op


def tracing_for_xla() -> bool:
    """Whether the code being traced will be compiled by XLA, for a TPU or any other device."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def before_each_call(action: Callable[[], None]) -> None:
    """Runs `action` in Python before each eager call of the function that is being traced."""

    def capture() -> tf.Tensor:
        action()
        return tf.constant(0.0)

    tf.compat.v1.get_default_graph().capture_call_time_value(capture, tf.TensorSpec([]))


def on_ordering(visit: Callable[[tf.Operation, Any, Any], None]) -> None:
    """Calls `visit(op, handles read, handles written)` while a `tf.function` orders its ops."""

    def tf_embag_resolver(op: tf.Operation, reads: Any, writes: Any) -> bool:
        if op._control_flow_context is None:  # XLA orders its own ops
            visit(op, reads, writes)
        return False

    auto_control_deps.register_acd_resource_resolver(tf_embag_resolver)


def marking_ops(attribute: str) -> AbstractContextManager[None]:
    """Gives each op that is traced within it an attribute, whose name begins with `_`."""
    if tf.executing_eagerly():
        return nullcontext()
    mark = {attribute: tf.compat.v1.AttrValue(b=True)}
    return tf.compat.v1.get_default_graph()._attr_scope(mark)


def run_after(op: tf.Operation, earlier: list[tf.Operation]) -> None:
    op._add_control_inputs(earlier)


def function_definition(graph: tf.Graph, name: str) -> Any:
    """The `FunctionDef` of a function that the graph calls at any depth, if it holds one."""
    function = graph._get_function(name)
    return function and function.cached_definition


def enclosing_graphs() -> list[tf.Graph]:
    """The graphs of the functions being traced, from the innermost out. Eagerly there are none."""
    graphs: list[tf.Graph] = []
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and (graph.building_function or not graphs):
        graphs.append(graph)
        graph = getattr(graph, "outer_graph", None)
    return graphs
