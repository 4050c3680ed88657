"""A list of tokens, held in a TensorFlow table that traced code reads when it runs."""

import os
import pathlib
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import tensorflow as tf

UNKNOWN = -1
# The only key of a retired table. No text has it, as 0xff never occurs in UTF-8.
_RETIRED = b"\xfftf_embag: retired"


class Vocabulary(tf.Module):
    """Maps tokens to their positions.

    The table is the only state, and changes in place. So functions and datasets that were traced
    earlier follow a change, and checkpoints and SavedModels hold the tokens with no asset file.
    Tokens are `str` in Python; bytes that are not UTF-8 appear as surrogate escapes.
    """

    def __init__(self) -> None:
        super().__init__(name="vocabulary")
        with tf.init_scope(), tf.device("CPU:0"):
            # Checkpoints hold this attribute's name.
            self.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, UNKNOWN)

    def assign(self, tokens: Iterable[str | bytes] | str | os.PathLike[str]) -> None:
        """Replaces the tokens with those of a list, or of a file that has one on each line."""
        if isinstance(tokens, str | os.PathLike):
            keys = _unique_keys(_read_lines(tokens), f"{os.fspath(tokens)}, lines", first=1)
        else:
            keys = _unique_keys(_ordered(tokens), "positions", first=0)
        self._replace(keys)

    def tokens(self) -> list[str]:
        with tf.init_scope():
            keys, ids = self.table.export()
        ordered = keys.numpy()[np.argsort(ids.numpy())]
        return [key.decode("utf-8", "surrogateescape") for key in ordered]

    def count(self) -> int:
        """Returns the number of tokens now, even while tracing."""
        with tf.init_scope():
            return int(self.size())

    def size(self) -> tf.Tensor:
        """Returns the number of tokens when the graph runs."""
        return self.table.size()

    def lookup(self, tokens: tf.Tensor) -> tf.Tensor:
        """Returns the tokens' ids, or `UNKNOWN`."""
        # The op loses the static shape in a graph.
        return tf.ensure_shape(self.table.lookup(tokens), tokens.shape)

    def retire(self) -> None:
        """Marks the table, so that code which still holds it can tell that it is out of date."""
        self._replace([_RETIRED])

    def is_retired(self) -> tf.Tensor:
        return self.lookup(tf.constant(_RETIRED)) != UNKNOWN

    def _replace(self, keys: list[bytes]) -> None:
        with tf.init_scope():
            # One op clears and fills the table under its lock: no reader sees it half full.
            tf.raw_ops.LookupTableImportV2(
                table_handle=self.table.resource_handle,
                keys=tf.constant(keys, tf.string),
                values=np.arange(len(keys), dtype=np.int64),
            )


def _read_lines(path: str | os.PathLike[str]) -> list[str]:
    try:
        text = pathlib.Path(path).read_text(encoding="utf-8-sig").rstrip("\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None
    # Not `splitlines`, which also breaks at characters that tokens hold, such as U+0085.
    return text.split("\n") if text else []


def _ordered(tokens: Any) -> Iterable[Any]:
    if isinstance(tokens, Set | Mapping) or not isinstance(tokens, Iterable):
        raise TypeError(
            "A vocabulary must be a list of tokens in the order of their ids, or the path of a "
            f"file. Received a {type(tokens).__name__}."
        )
    return tokens.numpy() if isinstance(tokens, tf.Tensor) else tokens


def _unique_keys(tokens: Iterable[Any], places: str, first: int) -> list[bytes]:
    seen: dict[bytes, int] = {}
    for place, token in enumerate(tokens, first):
        if not isinstance(token, str | bytes):
            raise TypeError(f"Tokens must be strings, but the one at {place} is {token!r}.")
        key = token.encode("utf-8", "surrogateescape") if isinstance(token, str) else bytes(token)
        if seen.setdefault(key, place) != place:
            raise ValueError(
                f"The vocabulary has a duplicate token, {token!r} ({places} {seen[key]} and "
                f"{place}). A token has one id: remove one of them."
            )
    return list(seen)
