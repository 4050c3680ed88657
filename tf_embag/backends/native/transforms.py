"""What `tf.vectorized_map`, forward mode and second derivatives do with the C++ ops."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_embag._internals import (
    tf_gradients,
)
from tf_embag.backends.options import FLOAT_TYPES

_FIX = 'Compute them under `with tf_embag.backend("portable"):`.'


def _no_second_derivative(op: Any, *upstreams: Any) -> list[Any]:
    message = f"tf_embag's native op has no second derivatives, nor forward-mode ones. {_FIX}"
    # A tape passes a stand-in for the op, both eagerly and in a graph.
    if not isinstance(op, tf.Operation) or op.graph is tf.compat.v1.get_default_graph():
        raise NotImplementedError(message)
    # Under a persistent tape, TensorFlow traces the second derivatives of nested functions whether
    # or not they are used. So these fail only if they are run.
    with tf.control_dependencies([tf.raw_ops.Assert(condition=False, data=[message])]):
        return [_zero_gradient(op, tensor) for tensor in op.inputs]


def _zero_gradient(op: Any, tensor: tf.Tensor) -> tf.Tensor | None:
    if tensor.dtype == tf.resource:
        dtype = tf.compat.as_str(op.get_attr("storage"))
        shape = tf.raw_ops.VariableShape(input=tensor, out_type=tf.int64)
        return tf.zeros(shape, dtype) if dtype in FLOAT_TYPES else None
    return tf.identity(tf.zeros_like(tensor)) if tensor.dtype.is_floating else None


def _no_forward_derivative(*arguments: Any) -> None:
    raise NotImplementedError(f"tf_embag's native op has no forward-mode derivatives. {_FIX}")


def _table_gradient_of_each(
    op: tf.Operation, inputs: list[tuple[tf.Tensor, bool]], count: tf.Tensor
) -> list[tf.Tensor]:
    """Examples touch different numbers of rows, so zero slices for row 0 fill the shorter."""

    def run(example: tf.Tensor) -> list[tf.Tensor]:
        own = [tensor[example] if stacked else tensor for tensor, stacked in inputs]
        types = [output.dtype for output in op.outputs]
        graph = tf.compat.v1.get_default_graph()
        return list(graph.create_op(op.type, own, types, attrs=op.node_def.attr).outputs)

    specs = [tf.RaggedTensorSpec(one.shape, one.dtype, ragged_rank=0) for one in op.outputs]
    return [one.to_tensor() for one in tf.map_fn(run, tf.range(count), fn_output_signature=specs)]


for _prefix in ("Embag", "EmbagDirect"):
    tf.RegisterGradient(f"{_prefix}TableGrad")(_no_second_derivative)
    tf.RegisterGradient(f"{_prefix}WeightsGrad")(_no_second_derivative)
    tf_gradients.register_forward_derivative(f"{_prefix}Lookup", _no_forward_derivative)
    tf_gradients.register_vectorized(f"{_prefix}TableGrad", _table_gradient_of_each)
