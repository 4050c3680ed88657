"""The types that ids, offsets and weights may have, and their conversion."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf

from tf_embag import _assertions
from tf_embag._internals import keras_layers

_LARGEST = 2**63 - 1


def as_tensor(value: Any, empty_type: tf.DType) -> Any:
    """A dense, ragged or sparse tensor. Python's integers become int64, so that none wraps."""
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        return value
    if isinstance(value, Mapping):
        raise TypeError(f"Pass one feature at a time; got a dict of {list(value)}.")
    if getattr(value, "dtype", None) is np.dtype(object):  # such as a pandas column of lists
        value = list(value)
    if isinstance(value, list | tuple):
        leaves = tf.nest.flatten(value)
        if any(tf.is_tensor(leaf) for leaf in leaves):
            same_shape = all(np.shape(leaf) == np.shape(leaves[0]) for leaf in leaves)
            return tf.convert_to_tensor(value) if same_shape else tf.ragged.stack(value)
        try:
            if any(isinstance(leaf, str | bytes) for leaf in leaves):
                return tf.constant(value)  # NumPy would make text of numbers, and drop final zeros
            value = np.asarray(value)
        except ValueError:  # rows of unequal length
            types = {np.asarray(leaf).dtype for leaf in leaves if np.size(leaf)}
            dtype = np.result_type(*types) if types else np.dtype(empty_type.as_numpy_dtype)
            return tf.ragged.constant(value, tf.string if dtype.kind in "SU" else dtype)
        if not value.size:
            return tf.zeros(value.shape, empty_type)
    return tf.convert_to_tensor(value)


def is_ragged(value: Any) -> bool:
    """Whether a tensor, which may be symbolic, is ragged."""
    return isinstance(value, tf.RaggedTensor) or getattr(value, "ragged", False)


def is_sparse(value: Any) -> bool:
    return isinstance(value, tf.SparseTensor) or getattr(value, "sparse", False)


def map_values(function: Callable[[tf.Tensor], tf.Tensor], tensor: Any) -> Any:
    """Applies a function from vector to vector to the values of a tensor of any form."""
    if isinstance(tensor, tf.RaggedTensor | tf.SparseTensor):
        return tensor.with_values(map_values(function, tensor.values))
    if tensor.shape.rank == 1:
        return function(tensor)
    mapped = tf.reshape(function(tf.reshape(tensor, [-1])), tf.shape(tensor))
    mapped.set_shape(tensor.shape)
    return mapped


def values_of(tensor: Any) -> tf.Tensor:
    """The values of a tensor of any form."""
    has_values = isinstance(tensor, tf.RaggedTensor | tf.SparseTensor)
    return values_of(tensor.values) if has_values else tensor


def with_values(tensor: Any, values: tf.Tensor) -> Any:
    """The tensor with others in place of its `values_of`."""
    has_values = isinstance(tensor, tf.RaggedTensor | tf.SparseTensor)
    return tensor.with_values(with_values(tensor.values, values)) if has_values else values


def as_integers(values: tf.Tensor, what: str, largest: int | None = None) -> tf.Tensor:
    """A vector as int32 or int64, unchanged in value. `largest` is the most it may need to hold."""
    dtype = values.dtype
    if dtype in (tf.int32, tf.int64):
        return values
    if dtype == tf.uint64:  # a plain cast would wrap, possibly to NO_ID
        signed = tf.cast(values, tf.int64)
        return tf.where(signed < 0, tf.constant(_LARGEST, tf.int64), signed)
    if dtype.is_integer:
        return tf.cast(values, tf.int64)
    if not dtype.is_floating:
        raise TypeError(
            f"The {what} must be integers; got {dtype.name}. For raw strings, give the table "
            'keys="hash" or keys=tf_embag.Keys(). For running text, use tf_embag.layers.Tokenizer.'
        )
    fix = (
        'Pass integers: Keras casts inputs to floats unless given keras.Input(..., dtype="int64").'
    )
    exact = 2 ** (ml_dtypes.finfo(dtype.as_numpy_dtype).nmant + 1)
    if largest is not None and largest > exact and not is_placeholder(values):
        raise TypeError(
            f"The {what} are {dtype.name}, which is exact only up to {exact}, but they may reach "
            f"{largest}. {fix}"
        )
    wide = values if dtype == tf.float64 else tf.cast(values, tf.float32)
    whole = tf.math.is_finite(wide) & (tf.floor(wide) == wide)
    if largest is None:
        whole &= wide <= exact
    assertions = _assertions.require_none(
        ~whole,
        f"The {what} hold {{value}} at position {{position}}, which is not an exact whole "
        f"number. {fix}",
        value=wide,
    )
    # Under XLA a fraction becomes -1, which is a bad id and a bad offset.
    bounded = tf.clip_by_value(tf.where(whole, wide, -tf.ones_like(wide)), -(2.0**62), 2.0**62)
    return _assertions.after(assertions, tf.cast(bounded, tf.int64))


def is_placeholder(ids: Any) -> bool:
    """Keras builds a loaded subclassed model on floats, whatever type its ids will have."""
    return ids.dtype.is_floating and keras_layers.in_symbolic_scope()


def check_weights_type(weights: Any, feature: str) -> None:
    if not weights.dtype.is_floating:
        raise TypeError(
            f"The weights of feature '{feature}' must be floats; got {weights.dtype.name}. If "
            "these are PyTorch's offsets, pass them as offsets=; otherwise cast them."
        )
