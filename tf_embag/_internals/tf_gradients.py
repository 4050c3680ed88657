"""What TensorFlow's differentiation keeps private."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import forwardprop, forwardprop_util, record
from tensorflow.python.framework import ops
from tensorflow.python.ops import gradients_util, resource_variable_ops
from tensorflow.python.ops.parallel_for import pfor


def gradient_may_follow() -> bool:
    """False only where no gradient can ever be taken of the ops that run now."""
    return not tf.executing_eagerly() or record.could_possibly_record()


def tape_is_recording() -> bool:
    return record.could_possibly_record()


def attributes(op: Any, names: Iterable[str]) -> dict[str, Any]:
    """Those of an op, or of a tape's stand-in for one, whose own `get_attr` takes 20 µs each."""
    if not hasattr(op, "attrs"):
        return {name: op.get_attr(name) for name in names}
    recorded = dict(zip(op.attrs[::2], op.attrs[1::2], strict=True))
    return {name: recorded[name] for name in names}


def register_forward_derivative(op_type: str, derivative: Callable[..., Any]) -> None:
    """What `tf.autodiff.ForwardAccumulator` calls for such an op."""
    forwardprop._SPECIAL_CASES[op_type] = derivative


def has_tangents(tensors: list[tf.Tensor]) -> bool:
    """Whether a `tf.autodiff.ForwardAccumulator` follows any of the tensors."""
    return bool(forwardprop_util.pack_tangents(tensors).tangents)


def register_vectorized(op_type: str, convert: Callable[..., list[tf.Tensor]]) -> None:
    """`tf.vectorized_map` calls `convert(op, [(input, is stacked)], count)` for stacked outputs."""

    @pfor.RegisterPFor(op_type)
    def converter(given: Any) -> list[Any]:
        inputs = [(one.t, one.is_stacked) for one in given.inputs]
        stacked = convert(given.op, inputs, given.pfor.loop_len_vector[0])
        return [pfor.wrap(one, True) for one in stacked]


def watched_handle(variable: tf.Variable) -> tf.Tensor:
    """The variable's handle. Unless tapes are told of the access, its gradient is None."""
    resource_variable_ops.variable_accessed(variable)
    return variable.handle


def with_gradient(value: tf.Tensor, source: tf.Tensor, gradient: Callable[[Any], Any]) -> tf.Tensor:
    """`value`, from which `source` gets `gradient(upstream)`, and nothing else gets any."""
    return with_joint_gradient([value], source, gradient)[0]


def with_joint_gradient(
    values: list[tf.Tensor], source: tf.Tensor, gradient: Callable[..., Any]
) -> list[tf.Tensor]:
    """`values`, from which `source` gets `gradient(*upstreams)`, and nothing else gets any.

    `tf.custom_gradient` would register the function for the life of the process, and with it the
    graph and every table that the graph reads. Here the graph holds it.
    """
    with record.stop_recording():
        if tf.executing_eagerly():
            results = [tf.identity(value) for value in values]
        else:
            graph = tf.compat.v1.get_default_graph()
            with graph.gradient_override_map({"IdentityN": _register_with(graph, gradient)}):
                results = tf.identity_n([*values, source])[:-1]
    record.record_operation("with_gradient", results, [source], lambda *g: [gradient(*g)])
    return results


def graph_gradient(result: tf.Tensor, source: tf.Tensor, upstream: tf.Tensor) -> Any:
    """`tf.gradients`, which also works from within the backward function of `result`'s graph."""
    graph = result.graph
    source = graph.capture(source) if graph.building_function else source
    return gradients_util._GradientsHelper(result, source, upstream, src_graph=graph)[0]


def _register_with(graph: tf.Graph, gradient: Callable[..., Any]) -> str:
    """Registers `gradient` for as long as `graph` lives, under a name of its own."""

    def of_identity(op: Any, *upstreams: Any) -> list[Any]:
        return [None] * (len(upstreams) - 1) + [gradient(*upstreams[:-1])]

    if not hasattr(graph, "_tf_embag_gradients"):
        graph._tf_embag_gradients = []
    graph._tf_embag_gradients.append(of_identity)
    name, held = f"CustomGradient-{ops.uid()}", weakref.proxy(of_identity)
    tf.RegisterGradient(name)(lambda op, *upstreams: held(op, *upstreams))
    weakref.finalize(of_identity, ops.gradient_registry._registry.pop, name, None)
    return name
