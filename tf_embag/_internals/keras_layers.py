"""What Keras keeps private of layers, masks and scopes."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.utils.naming import auto_name, to_snake_case

__all__ = [
    "auto_name",
    "get_keras_mask",
    "in_stateless_scope",
    "in_symbolic_scope",
    "set_keras_mask",
    "to_snake_case",
]


def resolving_auto_jit() -> keras.Model | None:
    """The model whose `jit_compile="auto"` Keras is settling. It asks layers just as for True."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_resolve_auto_jit_compile":
            return frame.f_locals["self"]
    return None


def maker_of(tensor: Any) -> Any:
    """The layer or operation that returned a symbolic Keras tensor, or None for other values."""
    history = getattr(tensor, "_keras_history", None)
    return None if history is None else history.operation


class CapturingLayer(keras.Layer):
    """A layer whose traced calls capture variables that belong in no checkpoint."""

    def _captured_variables(self) -> list[tf.Variable]:
        raise NotImplementedError

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        # A SavedModel must hold all that its functions capture.
        extra = self._captured_variables() if save_type == "savedmodel" else []
        children = {f"captured_{i}": variable for i, variable in enumerate(extra)}
        return children | super()._trackable_children(save_type, **kwargs)


def drop_quantize_wrapper(layer: keras.Layer) -> None:
    """Keras 3.15 wraps each layer's `quantize` in checks that are meant for its own kernels."""
    vars(layer).pop("quantize", None)


def track_weight(layer: keras.Layer, weight: keras.Variable) -> None:
    """What `add_weight` does with the weight that it makes, whose class a layer cannot choose."""
    layer._track_variable(weight)


def replace_weight(layer: keras.Layer, old: keras.Variable, add: Callable[[], Any]) -> Any:
    """Drops a built layer's weight in favour of the one that `add` makes."""
    layer._tracker.unlock()
    try:
        new = add()
    finally:
        layer._tracker.lock()
    layer._untrack_variable(old)
    return new


@contextlib.contextmanager
def outside_stateless_scope() -> Iterator[None]:
    """Makes weights at once, where Keras's symbolic build would put them off."""
    scope = global_state.get_global_attribute("stateless_scope")
    global_state.set_global_attribute("stateless_scope", None)
    try:
        yield
    finally:
        global_state.set_global_attribute("stateless_scope", scope)


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The layer and all that it holds, each once, in a stable order."""
    return model._flatten_layers()


def inner_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that it holds itself, in the order in which they were declared."""
    return list(layer._layers)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Those of no inner layer, in the order of a file."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def own_seeds(layer: keras.Layer) -> list[keras.Variable]:
    """The state of the layer's random number generators."""
    return [generator.state for generator in layer._seed_generators]


def takers_of(tensor: Any) -> Iterator[tuple[Any, int | None]]:
    """The operations whose first argument holds a symbolic Keras tensor.

    With each comes the tensor's place in that flattened argument, or None if it is all of it.
    """
    maker = maker_of(tensor)
    for node in [] if maker is None else maker._outbound_nodes:
        first = [*node.arguments.args, *node.arguments.kwargs.values()][0]
        for place, leaf in enumerate(keras.tree.flatten(first)):
            if leaf is tensor:
                yield node.operation, None if first is tensor else place
