"""Turns tensors of raw keys, in any form, into integers."""

from __future__ import annotations

from collections.abc import Set as AbstractSet
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embag._internals import tf_functions
from tf_embag.ids.conversion import as_tensor, is_placeholder, values_of, with_values
from tf_embag.keys.hashing import integer_key, integer_keys


def encode_keys(keys: Any) -> Any:
    """The int64 keys that a table with `keys=` makes of strings or integers.

    A table gives the same result for a key and for its encoding, which never changes between
    releases. Encode strings in the input pipeline for XLA, which cannot take them.

    ```python
    batches = batches.map(lambda title, label: (tf_embag.encode_keys(title), label))
    ```

    Args:
        keys: A dense, ragged or sparse tensor, an array or a list. The result has the same form.
            The empty string becomes `NO_ID`.
    """
    holds_objects = getattr(getattr(keys, "dtype", None), "kind", None) == "O"  # pandas's text too
    if isinstance(keys, AbstractSet) or holds_objects:
        keys = list(keys)
    if isinstance(keys, list | tuple | int):  # no NumPy type holds both -1 and 2**63
        _check_one_kind(tf.nest.flatten(keys))
        keys = tf.nest.map_structure(_python_key, keys)
    tensor = as_tensor(keys, tf.int64)
    return with_values(tensor, integer_keys(values_of(tensor)))


def _check_one_kind(keys: list[Any]) -> None:
    others = [i for i, key in enumerate(keys) if key is None or isinstance(key, int | float)]
    if others and any(isinstance(key, str | bytes) for key in keys):
        raise TypeError(
            f"The keys are strings, but position {others[0]} holds {keys[others[0]]!r}. Give a "
            'missing key as "", and strings and integers in separate calls.'
        )


def _python_key(key: Any) -> Any:
    is_integer = isinstance(key, int | np.integer) and not isinstance(key, bool)
    return np.int64(integer_key(int(key))) if is_integer else key


def as_keys(tensor: Any, what: str) -> Any:
    """Raw keys of any form as int32 or int64."""
    if tensor.dtype in (tf.int32, tf.int64):
        return tensor
    if is_placeholder(tensor):
        return tf.cast(tensor, tf.int64)
    if tensor.dtype == tf.string and tf_functions.tracing_for_xla():
        raise TypeError(
            f"The {what} are strings, which XLA cannot take. Turn them into integers in the input "
            "pipeline, with layer.join or tf_embag.encode_keys, or use jit_compile=False."
        )
    return with_values(tensor, integer_keys(values_of(tensor), what))
