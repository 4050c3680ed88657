"""Raw keys as 64-bit integers, and their hashes. Saved tables depend on both staying fixed."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_embag.ids.limits import NO_ID

# SplitMix64's finalizer, as in cc/core/key_index.h, with the factors as signed numbers.
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
# The key of the one uint64, or fingerprint, whose bits would read as NO_ID.
_NOT_NO_ID = 0x5BD1E9955BD1E995


def integer_keys(values: tf.Tensor, what: str = "keys") -> tf.Tensor:
    """The int64 key of each string or integer, in stock ops. The empty string becomes `NO_ID`."""
    if values.dtype == tf.string:
        fingerprints = tf.bitcast(tf.fingerprint(tf.reshape(values, [-1])), tf.int64)
        keys = tf.ensure_shape(tf.reshape(fingerprints, tf.shape(values)), values.shape)
        return tf.where(tf.equal(values, ""), tf.constant(NO_ID, tf.int64), _never_no_id(keys))
    if values.dtype == tf.uint64:
        return _never_no_id(tf.bitcast(values, tf.int64))
    if not values.dtype.is_integer and values.shape.num_elements() != 0:  # tf.constant([]) is float
        raise TypeError(
            f"The {what} must be strings or integers; got {values.dtype.name}. Keras casts inputs "
            'to floats unless given keras.Input(..., dtype="int64") or dtype="string".'
        )
    return tf.cast(values, tf.int64)


def integer_key(number: int) -> int:
    """The key of a Python integer from -2**63 to 2**64 - 1."""
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"The key {number} does not fit in 64 bits. Pass it as a string.")
    if number < 2**63:
        return number
    return _NOT_NO_ID if number - 2**64 == NO_ID else number - 2**64


def mix(keys: Any) -> Any:
    """A one-to-one hash of an int64 tensor or array, which leaves no pattern in any bits."""
    for shift, factor in _ROUNDS:
        keys = _xor(keys, top_bits(keys, 64 - shift))
        keys = keys if factor == 1 else keys * factor
    return keys


def top_bits(values: Any, count: int) -> Any:
    """The highest `count` bits of each int64, as a number from 0."""
    if tf.is_tensor(values):
        return tf.bitwise.bitwise_and(tf.bitwise.right_shift(values, 64 - count), 2**count - 1)
    return (values >> (64 - count)) & (2**count - 1)


def hashed_rows(keys: tf.Tensor, rows: Any) -> tf.Tensor:
    """The row, from 0 to `rows` - 1, that each key is hashed to."""
    return top_bits(mix(keys), 63) % rows


def spread(keys: Any) -> Any:
    """A second hash, by whose ranges keys are divided among shards."""
    return mix(mix(keys))


def _xor(a: Any, b: Any) -> Any:
    return tf.bitwise.bitwise_xor(a, b) if tf.is_tensor(a) else a ^ b


def _never_no_id(keys: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(keys, NO_ID), tf.constant(_NOT_NO_ID, tf.int64), keys)
