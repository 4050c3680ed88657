"""Has a SavedModel's variables load into the host's memory, on a machine with a GPU too.

A session, as in the C and C++ APIs, follows the devices in the saved graph. Python's loader ignores
them, but lets a registered class make a variable. Without that class it loads it in the usual way.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.saved_model import registration

from tf_embag._internals import tf_placement
from tf_embag._weak import ByIdentity

_always: ByIdentity[bool] = ByIdentity()
_for_now: ContextVar[frozenset[int]] = ContextVar("for_now", default=frozenset())


def load_on_host(variable: tf.Variable) -> None:
    """For every SavedModel that holds the variable."""
    _always[variable] = True
    _place_in_saved_graphs(variable)


@contextlib.contextmanager
def loading_on_host(variables: Sequence[tf.Variable]) -> Iterator[None]:
    """For the SavedModels that are written within it."""
    for variable in variables:
        _place_in_saved_graphs(variable)
    token = _for_now.set(frozenset(map(id, variables)))
    try:
        yield
    finally:
        _for_now.reset(token)


def loads_on_host(variable: Any) -> bool:
    return bool(_always.get(variable)) or id(variable) in _for_now.get()


def _place_in_saved_graphs(variable: tf.Variable) -> None:
    """For a session. `SaveOptions` could only fix the device of every variable or of none."""
    reference = weakref.ref(variable)

    def export(*args: Any, **kwargs: Any) -> Any:
        own: Any = reference()
        with tf.device("CPU:0") if loads_on_host(own) else contextlib.nullcontext():
            return type(own)._export_to_saved_model_graph(own, *args, **kwargs)

    variable._export_to_saved_model_graph = export


# SavedModels hold this name, so it must not change.
@registration.register_serializable("tf_embag", "HostVariable", predicate=loads_on_host)
class _HostVariable:
    @classmethod
    def _deserialize_from_proto(cls, object_proto: Any, **unused: Any) -> tf.Variable:
        saved = object_proto.variable
        with tf.device("CPU:0"):
            variable = resource_variable_ops.UninitializedVariable(
                shape=saved.shape, dtype=saved.dtype, name=saved.name, trainable=saved.trainable
            )
        load_on_host(variable)
        tf_placement.access_in_place(variable)
        return variable
