"""Keeps a variable in the host's memory, where TensorFlow would use a GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import mirrored_strategy, numpy_dataset


class _OneForAll(tuple):
    """The copies of a mirrored variable that has only one, which is every replica's."""

    def __getitem__(self, place: Any) -> Any:
        return super().__getitem__(place if isinstance(place, slice) else 0)


def variable_on(device: str, create: Callable[[], Any]) -> Any:
    """What `create` makes, as one copy on `device` that all of this process's replicas share.

    Strategies ignore `tf.device`. Under a mirrored one it is still a mirrored variable, so it takes
    the first worker's initial values, and an optimizer keeps state beside it and updates it once.
    """
    if not tf.distribute.has_strategy():
        with tf.device(device):
            return create()
    mirrors = isinstance(tf.distribute.get_strategy().extended, mirrored_strategy.MirroredExtended)
    place = SimpleNamespace(_devices=(device,)) if mirrors else numpy_dataset.SingleDevice(device)
    with tf.variable_creator_scope(lambda then, **kwargs: then(**kwargs, colocate_with=place)):
        variable = create()
    if mirrors:
        variable._values = _OneForAll(variable._values)
    return variable


def access_in_place(variable: Any) -> None:
    """TensorFlow passes all of a CPU's variable through the GPU to read or assign it eagerly."""
    if tf.config.get_visible_devices("GPU"):
        for one in (variable, *getattr(variable, "values", ())):
            one.__class__ = _in_place(one.__class__)


@functools.cache
def _in_place(kind: Any) -> type:
    def on_own_device(method: Callable[..., Any]) -> Callable[..., Any]:
        def placed(self: tf.Variable, *args: Any, **kwargs: Any) -> Any:
            with tf.device(self.device) if tf.executing_eagerly() else contextlib.nullcontext():
                return method(self, *args, **kwargs)

        return placed

    names = ("read_value", "read_value_no_copy", "sparse_read", "assign")
    methods = {name: on_own_device(getattr(kind, name)) for name in names if hasattr(kind, name)}
    return type(kind)(kind.__name__, (kind,), methods)
