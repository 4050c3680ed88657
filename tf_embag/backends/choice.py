"""Picks the backend for a table."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_embag._arguments import check_choice
from tf_embag._internals import (
    tf_functions,
)
from tf_embag.backends import library

# One for the process: thread-locals and context variables do not reach mirrored replicas.
_forced: list[str] = []


class Runtime(NamedTuple):
    backend: str
    instruction_set: str | None


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces `"native"` or `"portable"`, in every thread, for eager calls and new traces.

    ```python
    with tf_embag.backend("portable"):
        traced = tf.function(model).get_concrete_function(ids)  # holds stock ops only
    ```

    Raises:
        RuntimeError: `"native"` was asked for and the op library is not usable.
    """
    check_choice("backend", name, ("native", "portable"))
    if name == "native":
        library.ops()
    _forced.append(name)
    try:
        yield
    finally:
        _forced.pop()


def runtime() -> Runtime:
    """The `backend` that a table on the CPU would get here, and the op's `instruction_set`."""
    return Runtime("native" if is_native("/CPU:0") else "portable", library.instruction_set())


def is_native(device: str, storage: str = "float32") -> bool:
    """Whether a table on `device`, which may be blank while tracing, goes to the C++ op."""
    kind = tf.DeviceSpec.from_string(device).device_type
    if _forced:
        native = _forced[-1] == "native"
    elif library.PROBLEM or tf_functions.tracing_for_xla():
        return False
    else:
        kind = device_kind(device)
        native = kind == "CPU" or (kind == "GPU" and storage != "float64" and _gpu_is_opted_in())
    if native and kind == "GPU":
        _check_gpu_kernels(storage)
    return native


def device_kind(device: str) -> str:
    """Such as "CPU". Where a trace leaves the device blank, TensorFlow prefers a GPU."""
    kind = tf.DeviceSpec.from_string(device).device_type
    return kind or ("GPU" if tf.config.get_visible_devices("GPU") else "CPU")


def _gpu_is_opted_in() -> bool:
    name = os.environ.get("TF_EMBAG_GPU") or "portable"
    check_choice("TF_EMBAG_GPU", name, ("native", "portable"))
    return name == "native"


def _check_gpu_kernels(storage: str) -> None:
    if storage == "float64":
        raise TypeError(
            "The native backend has no GPU kernels for float64. Use float32, or the portable "
            "backend."
        )
    if not library.HAS_CUDA:
        raise RuntimeError(
            "The native backend was asked for on a GPU, but tf_embag's op library has no CUDA "
            f"kernels. Run `{library.REBUILD} --cuda`, or use the portable backend."
        )


def device_of(values: Any) -> str:
    return values.device or ""
