"""The key of each row as a Keras weight, so that `get_weights` and `set_weights` carry the keys.

People compute with weights, and a float cannot hold 64 bits. Each key is therefore two whole
numbers of 40 bits: half of the key each, and half of a checksum. An average of equal weights rounds
back to the same keys, and an average of different keys fails the checksum.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embag._internals import keras_layers, keras_weights
from tf_embag.distribute import devices
from tf_embag.keys import editing, layout
from tf_embag.keys.hashing import mix, top_bits
from tf_embag.keys.key_map import KeyMap
from tf_embag.keys.keyed_rows import KeyedRows

_SHARED = -1  # stands for an `oov_buckets` row, and 0 for a free one
_TOLERANCE = 0.05


class KeysWeight(keras_weights.ComputedWeight):
    """float64 `[rows, 2]`. It takes no memory, since it reads and writes the map."""

    def __init__(self, key_map: KeyMap, rows: KeyedRows, name: str) -> None:
        self._key_map, self._rows = key_map, rows
        entries = key_map.shards[0].variables.entries
        super().__init__(entries, (key_map.shards[-1].rows.stop, 2), "float64", name, False)

    @property
    def value(self) -> tf.Tensor:
        parts = []
        for shard in self._key_map.shards:
            with shard.on_device():
                keys, words = tf.unstack(shard.variables.entries, axis=1)
                state = top_bits(words, 32) % 4
                has_key = tf.equal(state, layout.HELD) | tf.equal(state, layout.FRESH)
                shared = tf.range(shard.rows.start, shard.rows.stop) < self._key_map.shared_rows
                without = tf.cast(shared, tf.int64)[:, None] * _SHARED
                parts.append(tf.where(has_key[:, None], tf.stack(_halves(keys), 1), without))
        with devices.on_host_of(parts[0]):
            return tf.cast(tf.concat(parts, 0), tf.float64)

    def assign(self, value: Any) -> Any:
        if keras_layers.in_stateless_scope():
            return super().assign(value)
        value = tf.cast(value, tf.float64) if tf.is_tensor(value) else np.asarray(value, np.float64)
        if not self.shape.is_compatible_with(value.shape):
            raise ValueError(f"'{self.path}' has the shape {self.shape}; got {value.shape}.")
        self._eagerly(lambda given: self._rows.forget(self._take(given)), value)
        return value

    def restore(self, value: tf.Tensor) -> None:
        """Keeps the optimizer state, which the same checkpoint may have restored already."""
        self._eagerly(self._take, value)

    def _eagerly(self, write: Callable[[Any], Any], value: Any) -> None:
        if tf.executing_eagerly():
            with devices.on_host_of(self._key_map.shards[0].variables.entries):
                write(value)
        else:
            tf.py_function(write, [value], [])

    def _take(self, value: Any) -> np.ndarray:
        """Returns the rows whose key has changed."""
        values, shared = np.asarray(value), self._key_map.shared_rows
        with np.errstate(invalid="ignore"):  # NaN is refused below
            words = np.rint(values).astype(np.int64)
        keys = words[:, 0] << 32 | words[:, 1] % 2**32
        has_key = words[:, 1] > 0
        has_key[:shared] = False
        expected = np.where(has_key[:, None], np.stack(_halves(keys), 1), 0)
        expected[:shared] = np.clip(words[:shared], _SHARED, 0)
        if len(bad := np.flatnonzero(~(np.abs(values - expected) < _TOLERANCE).all(1))):
            raise ValueError(
                f"The weight '{self.path}' says which key has each row of table "
                f"'{self._rows.store.table.name}', and its row {bad[0]} is no key. It must stay "
                "float64, come from a table with the same oov_buckets, and be averaged only over "
                "models whose keys are in the same rows. To merge others, use key_map.items() and "
                "key_map.assign()."
            )
        return editing.replace_keys(self._key_map, self._rows, keys, has_key)


def _halves(keys: Any) -> list[Any]:
    checksum = top_bits(mix(keys), 15) * 2 + 1  # odd, so that no key's second half is zero
    return [top_bits(keys, 32) + checksum // 256 * 2**32, keys % 2**32 + checksum % 256 * 2**32]
