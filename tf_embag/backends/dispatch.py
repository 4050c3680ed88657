"""Picks the executor for a table that is whole on one device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import tensorflow as tf

from tf_embag._graphs import export_graph
from tf_embag._internals import tf_functions
from tf_embag.backends import ordering
from tf_embag.backends.choice import device_kind, device_of, is_native
from tf_embag.backends.cuda.executor import Cuda
from tf_embag.backends.executor import LocalExecutor
from tf_embag.backends.native.executor import Native
from tf_embag.backends.portable.convertible import Convertible
from tf_embag.backends.portable.executor import Portable
from tf_embag.backends.portable.serving import Serving
from tf_embag.backends.source import Source
from tf_embag.backends.step import Step, Target
from tf_embag.ids.limits import MAX_WIDTH

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

_EXPORTED: dict[str, type[Portable]] = {"serving": Serving, "convertible": Convertible}


def executor_for(source: Source) -> LocalExecutor:
    if source.on_host and tf_functions.tracing_for_xla():
        raise ValueError(
            f"Table '{source.name}' has placement=\"host\", so it cannot be looked up under XLA or "
            "on a TPU. Use jit_compile=False, or compile the dense layers alone."
        )
    executor = _on_device(device_of(source.values), source.storage)
    if executor != Portable():
        return executor
    graph = export_graph()
    kind = _EXPORTED[graph] if graph is not None and source.rows and source.width else Portable
    return kind(on_host=source.on_host)


def update(targets: list[Target], step: Step) -> None:
    """Applies `IndexedSlices` gradients to variables of one type."""
    ordering.keep()
    for executor, own in group(targets, _updater).items():
        executor.update(own, step)


def sum_repeats(name: str, gradient: tf.IndexedSlices, rows: int, device: str) -> tf.IndexedSlices:
    """The same gradient in the math type, with at most one non-zero slice for each row."""
    return _on_device(device, gradient.dtype.name).sum_repeats(name, gradient, rows)


def group(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _on_device(device: str, storage: str) -> LocalExecutor:
    if not is_native(device, storage):
        return Portable()  # stock ops take any mix of devices and types
    return (Cuda if device_kind(device) == "GPU" else Native)(device, storage)


def _updater(target: Target) -> LocalExecutor:
    """Any variable may have a sparse gradient, and the ops take rows up to a table's width."""
    variable = target.variable
    if variable.shape[1:].num_elements() > MAX_WIDTH:
        return Portable()
    return _on_device(device_of(variable), variable.dtype.name)
