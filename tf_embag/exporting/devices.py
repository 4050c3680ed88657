"""Makes a SavedModel run both on machines with a GPU and on those without."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_embag._internals import tf_functions, tf_saved_models
from tf_embag.backends.choice import device_kind
from tf_embag.distribute import replicas

_STOCK_READS = {"ReadVariableOp", "ResourceGather", "DisableCopyOnRead", "VariableShape"}


def native_variables(serve: Any, state: Sequence[Any]) -> list[tf.Variable]:
    """The variables that the op library may read, which it can do only in the host's memory.

    They are those on a CPU whose handles go to anything but one of TensorFlow's own reads.
    """
    readers = {id(outer): inner.consumers() for outer, inner in serve.graph.captures}
    return [
        variable
        for variable in state
        if isinstance(variable, tf.Variable) and device_kind(variable.device) == "CPU"
        for copy in replicas.copies_of(variable)
        if any(op.type not in _STOCK_READS for op in readers.get(id(copy.handle), ()))
    ]


def for_any_device(on_cpu: Any, trace_elsewhere: Callable[[], Any]) -> Any:
    """XLA has no fused segment ops, so the export holds both graphs where it can.

    TensorFlow drops the other when it optimizes the graph for a device, and XLA compiles the last.
    The op that chooses needs all its resources on one device, and so does XLA, which also
    takes no strings.
    """
    if _has_host_resources(on_cpu) or any(one.dtype == tf.string for one in on_cpu.inputs):
        return on_cpu
    elsewhere = trace_elsewhere()

    def serve(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        return tf_functions.run_by_device(
            {"CPU": lambda: on_cpu(*tensors)}, lambda: elsewhere(*tensors)
        )

    specs = on_cpu.structured_input_signature[0]
    return tf.function(serve, autograph=False).get_concrete_function(*specs)


def _has_host_resources(serve: Any) -> bool:
    """Whether it has a lookup table, or a variable that is not loaded onto a GPU."""
    handles = [one for one in serve.captured_inputs if one.dtype == tf.resource]
    movable = [
        variable
        for variable in serve.variables
        if variable.dtype not in (tf.int32, tf.string)
        and not tf_saved_models.loads_on_host(variable)
    ]
    return len(handles) > len(movable)
