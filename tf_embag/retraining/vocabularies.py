"""The layers that number tokens: a `Tokenizer`, and Keras's lookup layers."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag.layers import Tokenizer, inventory
from tf_embag.text.vocabulary import fingerprints

_LOOKUPS = keras.layers.StringLookup, keras.layers.IntegerLookup
KINDS = Tokenizer, keras.layers.TextVectorization, *_LOOKUPS


def layers_in(model: keras.Layer) -> list[keras.Layer]:
    """Those that give ids. A `TextVectorization` counts by the lookup layer that it holds."""
    layers = inventory.layers_of(model)
    return [layer for layer in layers if isinstance(layer, Tokenizer) or is_lookup(layer)]


def is_lookup(layer: Any) -> bool:
    return isinstance(layer, _LOOKUPS) and layer.output_mode == "int" and not layer.invert


def remap(new: keras.Layer, old: keras.Layer) -> np.ndarray:
    """The old id of each new id, or -1."""
    if isinstance(new, Tokenizer) and isinstance(old, Tokenizer):
        return new.remap_from(old)
    old_ids = {token: i for i, token in enumerate(_tokens(old))}
    return np.array([old_ids.get(token, -1) for token in _tokens(new)], np.int64)


def digest(tokenizer: Tokenizer) -> str:
    """What files and exports know a vocabulary by."""
    return hashlib.sha256(json.dumps(tokenizer.get_vocabulary()).encode()).hexdigest()


def checksum(layer: keras.Layer) -> int:
    """Of the tokens and their ids. Unlike `digest`, it takes no Python work for each token."""
    table = layer.id_table() if isinstance(layer, Tokenizer) else layer.lookup_table
    if not table.size():
        return 0
    keys, ids = table.export()
    keys = fingerprints(keys) if keys.dtype == tf.string else keys
    return zlib.crc32(np.stack([keys, ids], axis=1)[np.argsort(ids)].astype("<i8").tobytes())


def _tokens(layer: keras.Layer) -> Iterator[tuple[Any, int]]:
    """Each with the number of its occurrence, since Keras calls all its buckets "[UNK]"."""
    seen: Counter[Any] = Counter()
    for token in layer.get_vocabulary():
        seen[token] += 1
        yield token, seen[token]
