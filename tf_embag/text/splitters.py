"""Splitters turn strings `[batch]` into ragged tokens `[batch, None]`, with TensorFlow ops."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_embag.text import ragged
from tf_embag.text.arguments import as_strings

# Saved vocabularies depend on what separates words: to change it, add an option.
# Each class is a category without its ASCII part, which `_words_in` sees to faster. NUL is here
# because Unicode lower-casing stops at it.
_UNICODE_SEPARATOR = "|".join(
    [rf"[^\P{{{category}}}\x01-\x7f]" for category in ("P", "Z", "Cc", "Sm", "Sc")]
    + [r"[\x{b4}\x{200b}\x{feff}]"]
)


@keras.saving.register_keras_serializable(package="tf_embag")
@dataclasses.dataclass(frozen=True)
class Words:
    """The default splitter: lower-cased words, in any script.

    White space, control characters, punctuation, and currency and mathematical signs separate
    words. Letters, digits, combining marks and emoji are parts of words. When it lower-cases, it
    turns invalid UTF-8 into U+FFFD.

    Args:
        lowercase: `False` keeps the case, as cased pretrained vectors need.

    Example:

    >>> Words().tokenize(["Hello, WORLD!", "«Привет»"]).row_lengths().numpy().tolist()
    [2, 1]
    """

    lowercase: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.lowercase, bool):
            raise TypeError(f"`lowercase` must be True or False. Received: {self.lowercase!r}")

    def tokenize(self, texts: Any) -> tf.RaggedTensor:
        """Splits strings `[batch]` into tokens `[batch, None]`."""
        texts = _as_batch(texts)
        words, splits = (_as_graph(self) if tf.executing_eagerly() else self._split)(texts)
        return tf.RaggedTensor.from_row_splits(words, splits, validate=False)

    def _split(self, texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        joined = _joined(texts)

        def with_unicode_rules() -> tuple[tf.Tensor, tf.Tensor]:
            simplified = self._simplified(texts)
            return simplified, _joined(simplified)

        is_ascii = tf.reduce_max(tf.io.decode_raw(joined, tf.uint8)) < 128
        texts, joined = tf.cond(is_ascii, lambda: (texts, joined), with_unicode_rules)
        places, words = _words_in(tf.strings.lower(joined) if self.lowercase else joined)
        text_ends = tf.cumsum(tf.cast(tf.strings.length(texts), tf.int64) + 1)
        return words, tf.searchsorted(places, tf.pad(text_ends, [[1, 0]]), out_type=tf.int64)

    def _simplified(self, texts: tf.Tensor) -> tf.Tensor:
        """Does what lies beyond ASCII, which is slow, in the texts that need it."""
        places = tf.where(tf.logical_not(tf.strings.regex_full_match(texts, r"[\x00-\x7f]*")))
        chosen = tf.strings.regex_replace(tf.gather_nd(texts, places), _UNICODE_SEPARATOR, " ")
        if self.lowercase:
            # ASCII goes first, as the Unicode op follows the locale, and in Turkish I is not i.
            chosen = tf.strings.lower(tf.strings.lower(chosen), encoding="utf-8")
        return tf.tensor_scatter_nd_update(texts, places, chosen)

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Words":
        return cls(**config)


@keras.saving.register_keras_serializable(package="tf_embag")
@dataclasses.dataclass(frozen=True)
class Delimited:
    """Splits at a separator and keeps each piece as it is: for tags, or text split beforehand.

    Args:
        separator: what stands between tokens. Empty pieces are left out.

    Example:

    >>> Delimited("|").tokenize(["Sci-Fi|Film Noir"]).to_list()
    [[b'Sci-Fi', b'Film Noir']]
    """

    separator: str = " "

    def __post_init__(self) -> None:
        if not isinstance(self.separator, str) or not self.separator:
            raise ValueError(f"`separator` must be a non-empty str. Received: {self.separator!r}")

    def tokenize(self, texts: Any) -> tf.RaggedTensor:
        """Splits strings `[batch]` into tokens `[batch, None]`."""
        pieces = tf.strings.split(_as_batch(texts), self.separator)
        return ragged.keep(pieces, tf.strings.length(pieces.values) > 0)

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Delimited":
        return cls(**config)


def split(splitter: Any, texts: tf.Tensor) -> tf.RaggedTensor:
    """Runs any splitter on strings `[batch]`, and returns its tokens as `[batch, None]`."""
    tokens = getattr(splitter, "tokenize", splitter)(texts)
    if isinstance(tokens, tf.SparseTensor):
        tokens = tf.RaggedTensor.from_sparse(tokens)
    if not isinstance(tokens, tf.Tensor | tf.RaggedTensor) or (tokens.shape.rank or 0) < 2:
        raise TypeError(
            "A splitter must turn strings of shape [batch] into a tensor of shape "
            f"[batch, tokens], usually ragged. {splitter!r} returned {tokens!r}"
        )
    if tokens.dtype != tf.string:
        raise TypeError(
            f"A splitter must return strings, but {splitter!r} returned {tokens.dtype.name}. Give "
            "a TensorFlow Text tokenizer `token_out_type=tf.string` or `out_type=tf.string`."
        )
    if isinstance(tokens, tf.Tensor):
        tokens = tf.RaggedTensor.from_tensor(tokens)
    if tokens.shape.rank > 2:  # Subword splitters return [batch, words, pieces].
        tokens = tokens.merge_dims(1, -1)
    return tokens.with_row_splits_dtype(tf.int64)


def check_splitter(splitter: Any) -> None:
    """Raises now, and not in the middle of training, if `splitter` cannot run in a graph."""
    if isinstance(splitter, type) or not callable(getattr(splitter, "tokenize", splitter)):
        raise TypeError(
            "A splitter must be a function or an object with a `tokenize` method, such as "
            f"`tf_embag.text.Words()`. Received: {splitter!r}"
        )
    if type(splitter) in (Words, Delimited):
        return
    try:
        tf.function(lambda texts: split(splitter, texts)).get_concrete_function(
            tf.TensorSpec([None], tf.string)
        )
    except (AttributeError, TypeError) as error:
        raise TypeError(
            "A splitter gets a string tensor of shape [batch], and must split it with TensorFlow "
            f"ops, as `tf.strings.split` does. Tracing {splitter!r} failed: {error}"
        ) from error


@functools.cache
def _as_graph(splitter: Words) -> Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
    """One graph call costs far less than the splitter's many small ops do eagerly."""
    function = tf.function(splitter._split, autograph=False)
    return function.get_concrete_function(tf.TensorSpec([None], tf.string))


def _joined(texts: tf.Tensor) -> tf.Tensor:
    """Returns one string `[1]` of all the texts, with a space before each and after the last."""
    padded = tf.concat([[""], texts, [""]], axis=0)
    return tf.strings.reduce_join(padded, axis=0, keepdims=True, separator=" ")


def _words_in(joined: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the words of a `_joined` string, and the place of the byte before each.

    Comparing all the bytes at once is faster than TensorFlow's ops that split text by text.
    """
    byte = tf.reshape(tf.io.decode_raw(joined, tf.uint8), [-1])
    # Bytes wrap around, so one comparison tests a range. Bit 5 is all that tells "a" from "A".
    is_letter = tf.bitwise.bitwise_or(byte, 32) - ord("a") < 26
    in_word = is_letter | (byte - ord("0") < 10) | (byte > 127)
    edges = tf.reshape(tf.where(in_word[1:] != in_word[:-1]), [-1, 2])
    before, last = tf.unstack(edges, axis=1)
    return before, tf.strings.substr(joined, before + 1, last - before)


def _as_batch(texts: Any) -> tf.Tensor:
    texts = as_strings(texts)
    if texts.shape.rank != 1:
        raise ValueError(f"A splitter takes strings of shape [batch]. Received: {texts.shape}")
    return texts
