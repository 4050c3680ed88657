"""BERT's subword splitter, with the rules of Hugging Face's `tokenizers`.

TensorFlow Text cuts words into pieces. It also finds the words of plain ASCII texts. Other texts
are normalized and split into words here, because its rules differ from Hugging Face's on ß, on
control characters and on the length of a word.
"""

import functools
import itertools
import re
import string
import types
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag.text import characters, joined
from tf_embag.text.arguments import as_batch
from tf_embag.text.characters import ITSELF
from tf_embag.text.vocabulary import fingerprints

# The ideographs that BERT takes as words. Later blocks, and U+2B820 to U+2B91F, are not among them.
_IDEOGRAPH = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f"
    "\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f]"
)
_FIRST_SURROGATE = 0xD800
# TensorFlow Text's op uses one thread. Each further part costs a small batch a few ops.
_PARALLEL_PARTS = 4
_MOST_BYTES_PER_CHARACTER = 4

Split = Callable[[tf.Tensor], tf.RaggedTensor]


@functools.cache
def current_tables(clean: bool, ideographs: bool, strip_accents: bool, lowercase: bool) -> str:
    """Returns what BERT's normalizer makes of each character, from this Python's `unicodedata`."""

    def replacement(character: str) -> str:
        category = unicodedata.category(character)
        is_control = category in ("Cc", "Cf", "Co") and character not in "\t\n\r"
        if clean and (is_control or character == "\ufffd"):
            return ""
        if category[0] == "Z" or character in "\t\n\v\f\r\x85":
            return " "
        text = character
        if strip_accents:
            text = unicodedata.normalize("NFD", text)
            text = "".join(one for one in text if unicodedata.category(one) != "Mn")
        if lowercase:
            text = "".join(map(str.lower, text))
        # ASCII punctuation is set apart later, in every text.
        is_punctuation = category[0] == "P" and not text.isascii()
        text = ITSELF if text == character else text
        return (
            f" {text} " if is_punctuation or (ideographs and _IDEOGRAPH.match(character)) else text
        )

    return characters.pack(characters.tabulate(replacement))


@keras.saving.register_keras_serializable(package="tf_embag")
class WordPiece:
    """The splitter that `Tokenizer.from_pretrained` makes.

    Args:
        pieces: the model's vocabulary.
        unknown: the piece for a word that is too long, or cannot be cut into pieces.
        prefix: what marks a piece that continues a word.
        longest_word: the most characters that a word may have.
        lowercase: whether the model is lower-casing.
        tables: the replacement of each character, from `current_tables`.
        raw_tokens: added tokens, such as `[MASK]`, that are found in the text as it is.
        normalized_tokens: added tokens that are found in the normalized text.
    """

    def __init__(
        self,
        *,
        pieces: Sequence[str],
        unknown: str,
        prefix: str,
        longest_word: int,
        lowercase: bool,
        tables: str,
        raw_tokens: Sequence[str],
        normalized_tokens: Sequence[str],
    ) -> None:
        self._pieces, self._unknown, self._prefix = list(pieces), unknown, prefix
        self._longest_word, self._lowercase, self._tables = longest_word, lowercase, tables
        self._raw_tokens, self._normalized_tokens = list(raw_tokens), list(normalized_tokens)
        # Inside the graph, a token is its index in this list.
        self._tokens = list(dict.fromkeys([*pieces, *raw_tokens, *normalized_tokens]))
        index_of = {token: index for index, token in enumerate(self._tokens)}
        steps = characters.unpack(tables)
        self._replacements = characters.Replacements(steps)
        unchanged = characters.character_class(steps, ITSELF, below=_FIRST_SURROGATE)
        self._normalized_pattern = rf"[\t\n\r -~{unchanged}]*"
        with tf.init_scope(), tf.device("CPU:0"):
            self._strings = tf.constant(self._tokens, tf.string)
            self._fingerprints = fingerprints(self._strings)
            self._word_cutter = self._cutter(self._pieces, whole_texts=False)
            # The op would match other pieces across the end of a word, or refuse them as too long.
            word = re.compile(f"(?:{re.escape(prefix)})?[0-9A-Za-z]{{1,{longest_word}}}|[!-~]")
            fits = [word.fullmatch(piece) is not None for piece in self._pieces]
            fits[index_of[unknown]] = True
            self._ascii_indices = tf.constant(np.flatnonzero(fits), tf.int32)
            self._text_cutter = self._cutter(list(itertools.compress(pieces, fits)), True)
            spellings = self._rewrite(tf.constant(self._normalized_tokens, tf.string)).numpy()
        self._raw_spellings = {token: index_of[token] for token in self._raw_tokens}
        self._normalized_spellings = {
            spelling.decode(): index_of[token]
            for spelling, token in zip(spellings, self._normalized_tokens, strict=True)
            if spelling
        }
        self._plain_pattern = self._plain_texts()
        self._graph = tf.function(
            self._split, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False
        )

    @property
    def unknown(self) -> str:
        """The piece for a word that the model cannot spell, such as `[UNK]`."""
        return self._unknown

    def tokenize(self, texts: Any) -> tf.RaggedTensor:
        """Splits strings `[batch]` into pieces `[batch, None]`."""
        return self._gathered(self._strings, texts)

    def fingerprints(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Returns the fingerprints of `tokenize`'s pieces, without making or hashing strings."""
        return self._gathered(self._fingerprints, texts)

    def tokens(self) -> set[str]:
        """Returns every token that it can give."""
        return set(self._tokens)

    def get_config(self) -> dict[str, Any]:
        return {
            "pieces": self._pieces,
            "unknown": self._unknown,
            "prefix": self._prefix,
            "longest_word": self._longest_word,
            "lowercase": self._lowercase,
            "tables": self._tables,
            "raw_tokens": self._raw_tokens,
            "normalized_tokens": self._normalized_tokens,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WordPiece":
        return cls(**config)

    def __repr__(self) -> str:
        return f"<WordPiece of {len(self._pieces):,} pieces>"

    def _cutter(self, pieces: list[str], whole_texts: bool) -> Any:
        """Returns TensorFlow Text's tokenizer, for whole ASCII texts or for any single words."""
        bytes_per_character = 1 if whole_texts else _MOST_BYTES_PER_CHARACTER
        return _tensorflow_text().FastWordpieceTokenizer(
            pieces,
            suffix_indicator=self._prefix,
            max_bytes_per_word=self._longest_word * bytes_per_character,
            token_out_type=tf.int32,
            unknown_token=self._unknown,
            no_pretokenization=not whole_texts,
        )

    def _plain_texts(self) -> str:
        """Returns a pattern for printable ASCII texts that cannot hold an added token."""
        allowed = set(string.ascii_letters + string.digits + string.punctuation + " \t\n\r")
        for spelling in [*self._raw_spellings, *self._normalized_spellings]:
            # Ruling out one of its characters is enough, and a bracket is rarer than a letter.
            rarest = min(spelling, key=lambda one: (one.isascii(), one.isspace(), one.isalnum()))
            allowed -= set(string.whitespace) if rarest == " " else {rarest, rarest.upper()}
        return f"[{characters.escaped(sorted(allowed))}]*"

    def _gathered(self, values: tf.Tensor, texts: Any) -> tf.RaggedTensor:
        indices, splits = self._graph(as_batch(texts))
        return tf.RaggedTensor.from_row_splits(tf.gather(values, indices), splits, validate=False)

    def _split(self, texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Deals the plain texts into parts that run in parallel, and the others into a last one."""
        rows = tf.range(tf.size(texts))
        is_plain = tf.strings.regex_full_match(texts, self._plain_pattern)
        part_of = tf.where(is_plain, rows % _PARALLEL_PARTS, _PARALLEL_PARTS)
        *plain, others = tf.dynamic_partition(texts, part_of, _PARALLEL_PARTS + 1)
        parts = [self._text_cutter.tokenize(self._lowered(part)) for part in plain]
        values, lengths = tf.cond(
            tf.size(others) > 0,
            lambda: self._split_any(others),
            lambda: (tf.zeros([0], tf.int32), tf.zeros([0], tf.int64)),
        )
        plain_values = tf.gather(self._ascii_indices, tf.concat([one.values for one in parts], 0))
        dealt = tf.RaggedTensor.from_row_lengths(
            tf.concat([plain_values, values], 0),
            tf.concat([*(one.row_lengths() for one in parts), lengths], 0),
            validate=False,
        )
        order = tf.concat(tf.dynamic_partition(rows, part_of, _PARALLEL_PARTS + 1), 0)
        pieces = tf.gather(dealt, tf.math.invert_permutation(order))
        return pieces.values, pieces.row_splits

    def _split_any(self, texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        def normalize_and_cut(texts: tf.Tensor) -> tf.RaggedTensor:
            texts = characters.rewrite_unless(self._normalized_pattern, texts, self._rewrite)
            return _around_tokens(self._normalized_spellings, self._lowered(texts), self._cut)

        pieces = _around_tokens(self._raw_spellings, texts, normalize_and_cut)
        return pieces.values, pieces.row_lengths()

    def _lowered(self, texts: tf.Tensor) -> tf.Tensor:
        """Lower-cases ASCII letters. `_rewrite` does the others."""
        return tf.strings.lower(texts) if self._lowercase else texts

    def _rewrite(self, texts: tf.Tensor) -> tf.Tensor:
        return characters.encode(self._replacements.apply(characters.decode(texts)))

    def _cut(self, texts: tf.Tensor) -> tf.RaggedTensor:
        words = _words_and_punctuation(texts)
        too_long = tf.strings.length(words.values, unit="UTF8_CHAR") > self._longest_word
        pieces = self._word_cutter.tokenize(
            tf.cond(
                tf.reduce_any(too_long),
                lambda: tf.where(too_long, self._unknown, words.values),
                lambda: words.values,
            )
        )
        return _regrouped(pieces, words.row_splits)


def _words_and_punctuation(texts: tf.Tensor) -> tf.RaggedTensor:
    """Splits at ASCII white space, and makes a word of each ASCII punctuation mark."""
    whole = joined.join(texts)
    byte = joined.bytes_of(whole)
    is_punctuation = (byte - ord("!") <= ord("~") - ord("!")) & ~joined.in_word(byte)
    is_space = (byte == ord(" ")) | (byte - ord("\t") <= ord("\r") - ord("\t"))
    stands_apart = is_space | is_punctuation
    is_edge = stands_apart[:-1] | stands_apart[1:]
    before = tf.reshape(tf.where(is_edge & ~is_space[1:]), [-1])
    last = tf.reshape(tf.where(is_edge & ~is_space[:-1]), [-1])
    words = tf.strings.substr(whole, before + 1, last - before)
    return tf.RaggedTensor.from_row_splits(words, joined.row_splits(texts, before), validate=False)


def _around_tokens(tokens: dict[str, int], texts: tf.Tensor, split: Split) -> tf.RaggedTensor:
    """Takes added tokens, by spelling, out of the texts whole, and splits what is between them."""
    if not tokens:
        return split(texts)
    spellings = sorted(tokens, key=len, reverse=True)  # Of two at one place, the longer counts.
    pattern = "|".join(map(characters.escaped, spellings))

    def parts_and_tokens() -> tuple[tf.Tensor, ...]:
        # `regex_split` ends a text at NUL, so another control character takes its place.
        without_nul = tf.strings.regex_replace(texts, r"\x00", "\x01")
        parts = _tensorflow_text().regex_split(without_nul, pattern, pattern)
        places = tf.where(tf.strings.regex_full_match(parts.values, pattern))
        matches = tf.gather_nd(parts.values, places)[:, None] == spellings
        found = tf.gather([tokens[text] for text in spellings], tf.argmax(matches, axis=1))
        # A full stop holds the token's place, since it always gives exactly one piece.
        held = tf.tensor_scatter_nd_update(parts.values, places, tf.fill(tf.shape(found), "."))
        return held, parts.row_splits, places, found

    def whole_texts() -> tuple[tf.Tensor, ...]:
        splits = tf.range(tf.size(texts, tf.int64) + 1)
        return texts, splits, tf.zeros([0, 1], tf.int64), tf.zeros([0], tf.int32)

    has_tokens = tf.strings.regex_full_match(joined.join(texts), rf"\C*(?:{pattern})\C*")[0]
    parts, splits, places, found = tf.cond(has_tokens, parts_and_tokens, whole_texts)
    pieces = split(parts)
    values = tf.cond(
        has_tokens,
        lambda: tf.tensor_scatter_nd_update(
            pieces.values, tf.gather(pieces.row_splits, places), found
        ),
        lambda: pieces.values,
    )
    return _regrouped(pieces.with_values(values), splits)


def _regrouped(rows: tf.RaggedTensor, groups: tf.Tensor) -> tf.RaggedTensor:
    """Joins the rows between each two of the row numbers `groups`."""
    splits = tf.gather(rows.row_splits, groups)
    return tf.RaggedTensor.from_row_splits(rows.values, splits, validate=False)


def _tensorflow_text() -> types.ModuleType:
    try:
        import tensorflow_text
    except (ImportError, tf.errors.NotFoundError) as error:
        release = ".".join(tf.__version__.split(".")[:2])
        raise ImportError(
            f"WordPiece needs the TensorFlow Text that was built for TensorFlow {release}. Run "
            f"`pip install --no-deps 'tensorflow-text=={release}.*'`: without --no-deps, pip may "
            f"replace your TensorFlow. Importing it failed: {error}"
        ) from error
    return tensorflow_text
