"""Picks the backend for a table."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_embag import _internals
from tf_embag.backends import library
from tf_embag.options import check_choice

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


def is_native(device: str) -> bool:
    """Whether a table on `device`, which may be blank while tracing, goes to the C++ op."""
    if _forced:
        return _forced[-1] == "native"
    if library.PROBLEM or _internals.tracing_for_xla():
        return False
    kind = tf.DeviceSpec.from_string(device).device_type
    return kind == "CPU" if kind else not tf.config.get_visible_devices("GPU")


def device_of(values: Any) -> str:
    return values.device or ""
