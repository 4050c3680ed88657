"""Checkpoints that hold all of a Keras model's training state."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_embag import _internals


def checkpoint(model: keras.Layer, optimizer: Any = None) -> tf.train.Checkpoint:
    """A `tf.train.Checkpoint` of every variable of a built model and of its optimizer.

    `tf.train.Checkpoint(model)` silently leaves out state that Keras keeps in lists, such as the
    slots under `Split`. This one leaves out nothing, so that training resumes to the same bits.

    ```python
    path = tf_embag.checkpoint(model).save("checkpoints/step")
    tf_embag.checkpoint(fresh_model).restore(path).assert_consumed()
    ```

    Args:
        model: A built Keras model or layer.
        optimizer: By default, the one that the model was compiled with. It is built if need be.
    """
    if not model.built:
        raise ValueError(f"'{model.name}' has no variables yet: call it on a batch, or build it.")
    optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
    state = {"model": _by_position(model.variables)}
    if optimizer is not None:
        if not optimizer.built:
            optimizer.build(model.trainable_variables)
        state["optimizer"] = _by_position(optimizer.variables)
    return tf.train.Checkpoint(**state)


def _by_position(variables: list[Any]) -> list[Any]:
    # Keras numbers names and paths anew in each process, so only the order is stable.
    return [_internals.unwrap(variable) for variable in variables]
