"""Moves work of a TPU step to the host, ahead of the step.

An engine needs its ids before the chip starts, so they cannot come from the chip.
"""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from tf_embag._internals import (
    tf_tpu,
)

# TPUStrategy pads an input whose shape is not known, and this op tells the chip its true size.
_SET_SIZE = "XlaSetDynamicDimensionSize"


def move_to_host(name: str, tensors: Iterable[tf.Tensor]) -> None:
    """Has the host compute these tensors of feature `name`, and all that they come from."""
    for op in _ancestors(tensors):
        if problem := _obstacle(op):
            raise ValueError(f"The TPU embedding engine cannot take feature '{name}': {problem}.")
        if tf_tpu.in_tpu_step(op):
            tf_tpu.run_on_host(op)


def is_padded(tensors: Iterable[tf.Tensor]) -> bool:
    """Whether the tensors come from an input that TPUStrategy has padded for the chip."""
    return any(op.type == _SET_SIZE for op in _ancestors(tensors))


def unpadded(tensors: dict[str, list[tf.Tensor]]) -> dict[str, list[tf.Tensor]]:
    """The same tensors, computed anew from inputs that are cut back to their true sizes.

    The host cannot run the op that hides the padding, and the chip may still need the originals.
    """
    copies: dict[str, tf.Tensor] = {}
    needed = set(filter(tf_tpu.in_tpu_step, _ancestors(tf.nest.flatten(tensors))))
    for op in filter(needed.__contains__, tf.compat.v1.get_default_graph().get_operations()):
        inputs = [copies.get(x.name, x) for x in op.inputs]
        if op.type == _SET_SIZE:
            padded, _, size = inputs
            axis = int(tf.get_static_value(op.inputs[1]))
            outputs = [padded[(slice(None),) * axis + (slice(size),)]]
        else:
            attrs = {attr.name: op.node_def.attr[attr.name] for attr in op.op_def.attr}
            types = [x.dtype for x in op.outputs]
            outputs = op.graph.create_op(op.type, inputs, types, attrs=attrs).outputs
        for original, copy in zip(op.outputs, outputs, strict=True):
            copy.set_shape(original.shape)
            copies[original.name] = copy
    return tf.nest.map_structure(lambda x: copies.get(x.name, x), tensors)


def _ancestors(tensors: Iterable[tf.Tensor]) -> list[tf.Operation]:
    """The step's ops behind the tensors, and those that feed them from outside."""
    waiting = [x.op for x in tensors]
    seen: dict[tf.Operation, None] = {}
    while waiting:
        op = waiting.pop()
        if op not in seen and tf_tpu.in_tpu_step(op):
            waiting += [x.op for x in op.inputs]
        seen[op] = None
    return list(seen)


def _obstacle(op: tf.Operation) -> str | None:
    if op.type == "TPUReplicatedInput" and any(":TPU:" in x.device for x in op.inputs):
        return (
            "its batch was prefetched to the chip. Distribute the dataset with "
            "tf.distribute.InputOptions(experimental_fetch_to_device=False)"
        )
    reads_state = any(x.dtype == tf.resource for x in op.inputs) and "Lookup" not in op.type
    if tf_tpu.in_tpu_step(op) and (reads_state or op.type in ("CrossReplicaSum", "AllToAll")):
        return (
            f"its ids or weights come from a variable or from other replicas (op '{op.name}'). "
            "Compute them from the step's inputs alone, or remove engine="
        )
    return None
