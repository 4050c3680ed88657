"""What an optimizer needs to know of a variable, which may be Keras's or TensorFlow's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_embag.tables.store import Store, store_of, table_name_of


def tables_among(weights: Sequence[Any]) -> list[tuple[Any, Store]]:
    return [(one, store) for one in weights if (store := store_of(one)) is not None]


def is_half(value: Any) -> bool:
    return tf.as_dtype(value.dtype) in (tf.float16, tf.bfloat16)


def name_of(variable: Any) -> str:
    return table_name_of(variable) or path_of(variable)


def path_of(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name
