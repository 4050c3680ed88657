"""Splitters turn strings `[batch]` into ragged tokens `[batch, None]`, with TensorFlow ops."""

import dataclasses
import string
from typing import Any

import keras
import tensorflow as tf

from tf_embag.text import ragged
from tf_embag.text.arguments import as_strings

# Saved vocabularies depend on what separates words: to change it, add an option.
_ASCII_SEPARATORS = "".join(map(chr, range(33))) + "\x7f" + string.punctuation
# \p{Zs} is spelled out without the plain space, which needs no replacing and would be most matches.
_SEPARATOR = (
    r"[\p{P}\p{Cc}\p{Sm}\p{Sc}\p{Zl}\p{Zp}^`"
    r"\x{a0}\x{1680}\x{2000}-\x{200b}\x{202f}\x{205f}\x{3000}\x{feff}\x{b4}]"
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

    def tokenize(self, texts: Any) -> tf.RaggedTensor:
        """Splits strings `[batch]` into tokens `[batch, None]`."""
        texts = _as_batch(texts)
        is_ascii = tf.strings.regex_full_match(texts, r"[\x00-\x7f]*")
        others = tf.where(tf.logical_not(is_ascii))
        if self.lowercase:
            # For every text: Unicode lower-casing follows the locale, and in Turkish I is not i.
            texts = tf.strings.lower(texts)

        # Both ways give the same words. Unicode's rules take twice as long as ASCII's, and keeping
        # them to the texts that need them pays as long as those are the fewer.
        def split_all_as_unicode() -> tuple[tf.Tensor, tf.Tensor]:
            return _split_at(self._with_spaces_between_words(texts), " ")

        def split_most_as_ascii() -> tuple[tf.Tensor, tf.Tensor]:
            spaced = self._with_spaces_between_words(tf.gather_nd(texts, others))
            return _split_at(tf.tensor_scatter_nd_update(texts, others, spaced), _ASCII_SEPARATORS)

        count = tf.size(texts, tf.int64)
        rows, words = tf.cond(
            2 * tf.size(others, tf.int64) > count, split_all_as_unicode, split_most_as_ascii
        )
        return ragged.from_rows(words, rows, count)

    def _with_spaces_between_words(self, texts: tf.Tensor) -> tf.Tensor:
        spaced = tf.strings.regex_replace(texts, _SEPARATOR, " ")
        # Lower-casing stops at a NUL, so it has to follow the replacement.
        return tf.strings.lower(spaced, encoding="utf-8") if self.lowercase else spaced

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


def _split_at(texts: tf.Tensor, separators: str) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each piece's row, and the pieces. Any one of the ASCII `separators` ends a piece."""
    indices, pieces, _ = tf.raw_ops.StringSplit(input=texts, delimiter=separators)
    return indices[:, 0], pieces


def _as_batch(texts: Any) -> tf.Tensor:
    texts = as_strings(texts)
    if texts.shape.rank != 1:
        raise ValueError(f"A splitter takes strings of shape [batch]. Received: {texts.shape}")
    return texts
