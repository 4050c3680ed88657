"""Refuses the inputs that Keras would silently change to fit a `keras.Input`."""

from __future__ import annotations

import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag import _assertions
from tf_embag._internals import keras_layers, keras_trainer, tf_functions
from tf_embag.layers import EmbeddingBagCollection


def checked(given: Any, declared: keras.KerasTensor) -> Any:
    """`given`, once it is known that the `Input` takes it as it is."""
    if given is None or isinstance(given, keras.KerasTensor):
        return given
    dtype = tf.as_dtype(declared.dtype)
    if isinstance(given, np.ndarray) and given.dtype.kind in "iu":
        given = tf.convert_to_tensor(given)
    if not tf.is_tensor(given):
        return given
    is_sparse = isinstance(given, tf.SparseTensor)
    if is_sparse and not declared.sparse and not (given.dtype.is_floating and dtype.is_floating):
        raise ValueError(
            f"Input '{declared.name}' is dense, but it got sparse ids, whose gaps Keras would fill "
            "with id 0. Declare it with keras.Input(..., sparse=True)."
        )
    # Compiled code cannot raise, so there `checked_ahead` has looked already.
    if _always_fits(given.dtype, dtype) or tf_functions.tracing_for_xla():
        return given
    if isinstance(given, tf.RaggedTensor):
        return given.with_flat_values(_exact(given.flat_values, dtype, declared.name))
    if is_sparse:
        sparse = given.with_values(_exact(given.values, dtype, declared.name))
        sparse.set_shape(given.shape)
        return sparse
    return _exact(given, dtype, declared.name)


def checked_ahead(model: keras.Model, data: Any) -> Any:
    """The batch for a step that will be compiled, once the model's inputs in it have passed."""
    if not isinstance(model, keras_trainer.Functional):
        return data
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the step gives the same warnings
            taken = keras_trainer.match_inputs(model, keras.utils.unpack_x_y_sample_weight(data)[0])
    except ValueError:
        return data  # The step raises it again, unless it is the user's and takes other batches.
    tensors = filter(tf.is_tensor, tf.nest.flatten(taken, expand_composites=True))
    with tf.control_dependencies(list(tensors)):
        return tf.nest.map_structure(lambda x: x if x is None else tf.identity(x), data)


def refuse_nameless_columns(model: keras.Model, x: Any) -> None:
    """Keras makes an array of a DataFrame, which a collection would read in the columns' order."""
    if not (hasattr(x, "iloc") and x.ndim == 2):
        return
    if any(isinstance(one, EmbeddingBagCollection) for one in keras_layers.all_layers(model)):
        raise TypeError(
            f"Model '{model.name}' does not take a DataFrame, whose column names would be lost. "
            "Make batches with tf_embag.dataset, or pass a dict of arrays by input. If the order "
            "of the columns is right, pass frame.to_numpy()."
        )


def _always_fits(source: tf.DType, target: tf.DType) -> bool:
    if not source.is_integer or not (target.is_integer or target.is_floating):
        return True
    if target.is_floating:
        return source.size < target.size
    return target.min <= source.min and source.max <= target.max


def _exact(values: tf.Tensor, dtype: tf.DType, name: str) -> tf.Tensor:
    cast = tf.cast(values, dtype)
    changed = (tf.cast(cast, values.dtype) != values) | (_is_negative(cast) != _is_negative(values))
    assertions = _assertions.require(
        ~tf.reduce_any(changed),
        f"Input {name} has the type {dtype.name}, which cannot hold the integer {{value}}. For "
        f"ids, give the keras.Input the type {values.dtype.name}. For numbers that may be "
        "rounded, cast them in the data.",
        lambda: {"value": tf.reduce_max(tf.where(changed, values, values.dtype.min))},
    )
    return _assertions.after(assertions, cast)


def _is_negative(values: tf.Tensor) -> tf.Tensor:
    return tf.zeros_like(values, tf.bool) if values.dtype.is_unsigned else values < 0


def of_any_size(spec: tf.TypeSpec) -> tf.TypeSpec:
    """The same type, with any number of examples and, for sparse ids, any length of bags."""
    if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec):
        return spec
    shape = [None, *spec.shape[1:]] if spec.shape.rank else spec.shape
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    if isinstance(spec, tf.SparseTensorSpec):
        is_ids = not spec.dtype.is_floating
        return tf.SparseTensorSpec([*shape[:-1], None] if is_ids else shape, spec.dtype)
    return tf.TensorSpec(shape, spec.dtype)
