"""The layer that turns strings into ids."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from tf_embag._arguments import check_count
from tf_embag.ids.limits import NO_ID
from tf_embag.text import counting, coverage, ngrams, pretrained, ragged, splitter_saving, splitters
from tf_embag.text.arguments import as_strings, flat_strings
from tf_embag.text.vocabulary import UNKNOWN, Vocabulary, fingerprints, read_tokens
from tf_embag.text.wordpiece import WordPiece

# Covers the config's keys, the order of the ids and both hashes.
FORMAT_VERSION = 1
_ROLES = ("input", "decoder", "target")
# Each length adds ops to the graph and an id per word or character; none this long is of use.
_LONGEST_NGRAM = 32

Tokens = Iterable[str | bytes] | str | os.PathLike[str]


@keras.saving.register_keras_serializable(package="tf_embag")
class Tokenizer(keras.layers.Layer):
    """Turns strings into ragged int64 ids, ready for a bag layer, with TensorFlow ops.

    Strings `[batch]` give ids `[batch, None]`, and strings `[batch, n]`, dense or ragged, give
    `[batch, n, None]`. A text's ids are those of its words, then of its word n-grams, then of its
    character n-grams.

    Token i of the vocabulary has id i. The `oov_buckets` follow, then the `char_buckets`, and last,
    unless the role is `"input"`, `start_id` and `end_id`.

    Args:
        vocabulary: tokens, or a file of them. Or call `adapt` or `set_vocabulary` later.
        tokenizer: the splitter; see `set_tokenizer`. The default is `tf_embag.text.Words()`.
        word_ngrams: runs of up to this many words, joined by spaces, are tokens too.
        char_ngrams: `(shortest, longest)` lengths of the character n-grams of each word, which is
            first put between `<` and `>`. They are hashed, so they need no vocabulary.
        char_buckets: the number of ids that character n-grams are hashed to.
        oov_buckets: the number of ids that unknown tokens are hashed to. With 0 they are dropped.
        role: `"input"`, `"decoder"` (ids begin with `start_id`) or `"target"` (ids end with
            `end_id`).
        output_length: makes the ids dense, cut to this length or padded with `tf_embag.NO_ID`,
            which bag layers leave out. The start or end token is never cut.

    Example:

    >>> tokenizer = Tokenizer()
    >>> tokenizer.adapt(["The cat sat.", "The dog!"], verbose=False)
    >>> tokenizer.get_vocabulary()
    ['the', 'cat', 'dog', 'sat']
    >>> tokenizer(["the DOG barked", ""]).to_list()
    [[0, 2], []]
    """

    def __init__(
        self,
        vocabulary: Tokens | None = None,
        *,
        tokenizer: Any = None,
        word_ngrams: int = 1,
        char_ngrams: tuple[int, int] | None = None,
        char_buckets: int = 2**17,
        oov_buckets: int = 0,
        role: Literal["input", "decoder", "target"] = "input",
        output_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        # Keras takes a model's input type from its first layer, and casts nothing for this one.
        super().__init__(**{**kwargs, "dtype": "string", "autocast": False})
        if role not in _ROLES:
            raise ValueError(f"`role` must be one of {_ROLES}. Received: {role!r}")
        if output_length is not None:
            output_length = check_count("output_length", output_length)
        self._word_ngrams = check_count("word_ngrams", word_ngrams, 1, _LONGEST_NGRAM)
        self._char_ngrams = None if char_ngrams is None else _checked_lengths(char_ngrams)
        self._char_buckets = check_count("char_buckets", char_buckets)
        self._oov_buckets = check_count("oov_buckets", oov_buckets, 0)
        self._role = role
        self._output_length = output_length
        self._use_splitter(tokenizer)
        self._vocabulary = Vocabulary()
        if vocabulary is not None:
            self._assign_checked(vocabulary)
        self.supports_jit = False  # XLA has no strings.
        self.built = True

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str], **options: Any) -> "Tokenizer":
        """Returns a tokenizer that gives the ids of a Hugging Face WordPiece model, such as BERT.

        It adds no special tokens, and ignores the file's padding and truncation. It needs
        TensorFlow Text, and its error says how to install that.

        Args:
            path: the model's `tokenizer.json`, or the folder that holds it.
            **options: the layer's other arguments, such as `output_length` and `name`.

        Raises:
            ValueError: for another kind of tokenizer, such as BPE or Unigram, which it names.
        """
        splitter, tokens = pretrained.read_tokenizer(path)
        return cls(tokens, tokenizer=splitter, **options)

    def adapt(
        self,
        data: Any,
        *,
        max_tokens: int | None = None,
        min_count: int = 1,
        verbose: bool = True,
        renumber: bool = False,
    ) -> None:
        """Replaces the vocabulary with the tokens of `data`, the most frequent first.

        Args:
            data: strings, in a list, array, tensor, iterator or `tf.data.Dataset` (batched or not).
            max_tokens: the most tokens to keep. Buckets and the start and end ids come on top.
            min_count: rarer tokens are left out.
            verbose: whether to show a progress bar.
            renumber: whether the tokens that it has already may get other ids. Otherwise that is
                an error, since a table may have been trained on them.
        """
        if max_tokens is not None:
            max_tokens = check_count("max_tokens", max_tokens)
        min_count = check_count("min_count", min_count)

        def tokenize(texts: tf.Tensor) -> tf.RaggedTensor:
            words = splitters.split(self._splitter, texts)
            return ngrams.with_word_ngrams(words, self._word_ngrams)

        tokens = counting.frequent_tokens(data, tokenize, max_tokens, min_count, verbose)
        old = read_tokens(self.get_vocabulary())
        ids_follow_the_tokens = self.vocabulary_size() > len(old)
        keeps_ids = not old or old == (tokens if ids_follow_the_tokens else tokens[: len(old)])
        if not (keeps_ids or renumber):
            raise ValueError(
                f"`adapt` would renumber the ids of '{self.name}', so a table that was trained on "
                "them would no longer fit. If there is no such table, pass renumber=True. To keep "
                "its rows, build a new model with a new Tokenizer, and fill it with "
                "`tf_embag.warm_start`; see also `remap_from`."
            )
        self._vocabulary.assign(tokens)

    def remap_from(self, old: "Tokenizer") -> np.ndarray:
        """Returns the id in `old` of each of this tokenizer's ids, or -1 where there is none.

        This is a table's `remap` for `tf_embag.warm_start`, which derives it by itself if the
        tokenizer is a layer of the model. Tokens are matched by their spelling.
        Buckets are matched where both tokenizers have the same number of that kind, and the start
        and end ids where both have them.

        Example:

        >>> Tokenizer(["b", "c"], oov_buckets=1).remap_from(Tokenizer(["a", "b"], oov_buckets=1))
        array([ 1, -1,  2])
        """
        if not isinstance(old, Tokenizer):
            raise TypeError(f"`remap_from` takes the earlier Tokenizer. Received: {type(old)}")
        old_ids = old.get_vocabulary_map()
        remap = [np.array([old_ids.get(token, -1) for token in self.get_vocabulary()], np.int64)]
        start = len(old_ids)
        for size, old_size in zip(self._further_ids(), old._further_ids(), strict=True):
            remap.append(start + np.arange(size) if size == old_size else np.full(size, -1))
            start += old_size
        return np.concatenate(remap)

    def set_vocabulary(self, vocabulary: Tokens) -> None:
        """Replaces the vocabulary, also in functions, datasets and models traced earlier.

        It warns if the splitter can never produce most of the tokens.

        Args:
            vocabulary: distinct tokens, or the path of a UTF-8 file with one on each line.
        """
        self._assign_checked(vocabulary)

    def get_vocabulary(self) -> list[str]:
        """Returns the tokens in the order of their ids."""
        return self._vocabulary.tokens()

    def get_vocabulary_map(self) -> dict[str, int]:
        """Returns the id of each token."""
        return {token: place for place, token in enumerate(self.get_vocabulary())}

    def vocabulary_size(self) -> int:
        """Returns the rows that a table needs: tokens, buckets, and the start and end ids."""
        return self._vocabulary.count() + sum(self._further_ids())

    @property
    def start_id(self) -> int | None:
        """The id that a `"decoder"` puts first, or `None` in the `"input"` role."""
        return None if self._role == "input" else self.vocabulary_size() - 2

    @property
    def end_id(self) -> int | None:
        """The id that a `"target"` puts last, or `None` in the `"input"` role."""
        return None if self._role == "input" else self.vocabulary_size() - 1

    def set_tokenizer(self, tokenizer: Any) -> None:
        """Replaces the splitter, and keeps the vocabulary.

        Code that was traced with the old splitter raises an error from now on.

        Args:
            tokenizer: a function, or an object with a `tokenize` method, that turns a string tensor
                `[batch]` into string tokens `[batch, ...]` with TensorFlow ops. `None` is the
                default splitter.
        """
        self._use_splitter(tokenizer)
        old, self._vocabulary = self._vocabulary, Vocabulary()
        tokens = read_tokens(old.tokens())
        self._vocabulary.assign(tokens)
        old.retire()
        if problem := coverage.mismatch(tokens, self._splitter, self._word_ngrams):
            warnings.warn(problem, stacklevel=2)

    def get_tokenizer(self) -> Any:
        """Returns the splitter."""
        return self._splitter

    def to_json(self) -> str:
        """Returns the options, splitter and vocabulary as JSON text, for `from_json`."""
        return json.dumps(self.get_config())

    @classmethod
    def from_json(
        cls, text: str, *, custom_objects: dict[str, Any] | None = None, safe_mode: bool = True
    ) -> "Tokenizer":
        """Returns the tokenizer that `to_json` described.

        Args:
            text: the JSON text.
            custom_objects: the splitter's class by name, if it is not registered with Keras.
            safe_mode: `False` allows a splitter that was saved as a graph, which is a program.
        """
        try:
            config = json.loads(text)
        except json.JSONDecodeError as error:
            raise ValueError(f"`from_json` takes the text that `to_json` gave: {error}") from None
        _check_version(config)
        config["tokenizer"] = keras.saving.deserialize_keras_object(
            config.get("tokenizer"), custom_objects=custom_objects, safe_mode=safe_mode
        )
        return cls.from_config(config)

    def __call__(self, texts: Any, **kwargs: Any) -> Any:
        # Keras would take a list of strings for a list of inputs.
        if not isinstance(texts, keras.KerasTensor):
            texts = as_strings(texts)
        return super().__call__(texts, **kwargs)

    def call(self, texts: tf.Tensor | tf.RaggedTensor) -> tf.Tensor | tf.RaggedTensor:
        _check_rank(texts.shape)
        # Strings live on the CPU, and the integer ops between them would each hop to a GPU.
        with tf.device("CPU:0"):
            ids = self._ids(texts if texts.shape.rank == 1 else flat_strings(texts))
        if texts.shape.rank == 1:
            return ids
        if isinstance(texts, tf.RaggedTensor):
            return texts.with_values(ids)
        batch, columns = keras.ops.shape(texts)
        if self._output_length is not None:
            return tf.reshape(ids, [batch, columns, self._output_length])
        return tf.RaggedTensor.from_uniform_row_length(
            ids, tf.cast(columns, tf.int64), tf.cast(batch, tf.int64), validate=False
        )

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        _check_rank(tf.TensorShape(input_shape))
        return (*input_shape, self._output_length)

    def compute_output_spec(self, texts: keras.KerasTensor) -> keras.KerasTensor:
        if texts.dtype != "string":
            raise TypeError(
                f"Texts must be strings, but their dtype is {texts.dtype}. Declare them with "
                '`keras.Input(shape=(), dtype="string")`.'
            )
        is_ragged = self._output_length is None or texts.ragged
        return keras.KerasTensor(self.compute_output_shape(texts.shape), "int64", ragged=is_ragged)

    def get_config(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "trainable": self.trainable,
            "tokenizer": splitter_saving.serialize_splitter(self._splitter),
            "word_ngrams": self._word_ngrams,
            "char_ngrams": self._char_ngrams and list(self._char_ngrams),
            "char_buckets": self._char_buckets,
            "oov_buckets": self._oov_buckets,
            "role": self._role,
            "output_length": self._output_length,
            "vocabulary": self.get_vocabulary(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Tokenizer":
        _check_version(config)
        options = {key: value for key, value in config.items() if key != "format_version"}
        if isinstance(options.get("tokenizer"), dict):
            options["tokenizer"] = keras.saving.deserialize_keras_object(options["tokenizer"])
        return cls(**{**options, "vocabulary": _saved_tokens(config)})

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        # A weights file has no config, and a table's rows mean nothing without their tokens.
        saved = {"format_version": FORMAT_VERSION, "vocabulary": self.get_vocabulary()}
        store["vocabulary"] = np.frombuffer(json.dumps(saved).encode(), np.uint8)

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        saved = json.loads(np.asarray(store["vocabulary"]).tobytes())
        _check_version(saved)
        self._vocabulary.assign(read_tokens(_saved_tokens(saved)))

    # These two are for the package's own use, so they have no docstrings.
    def id_table(self) -> tf.lookup.experimental.MutableHashTable:
        return self._vocabulary.id_of

    def id_options(self) -> dict[str, Any]:
        # What decides a text's ids besides the vocabulary, as far as that is short and stable.
        plain = isinstance(self._splitter, splitters.Words | splitters.Delimited)
        options: dict[str, Any] = {"splitter": repr(self._splitter)} if plain else {}
        options |= {"word_ngrams": self._word_ngrams, "char_ngrams": str(self._char_ngrams)}
        return options | {"number of further ids": list(self._further_ids())}

    def _use_splitter(self, splitter: Any) -> None:
        splitter = splitters.Words() if splitter is None else splitter
        self._splitter_resources = splitter_saving.resources(splitter)
        self._splitter = splitter
        self._splitter_owner = splitter_saving.owner(splitter)

    def _assign_checked(self, vocabulary: Tokens) -> None:
        tokens = read_tokens(vocabulary)
        if problem := coverage.mismatch(tokens, self._splitter, self._word_ngrams):
            warnings.warn(problem, stacklevel=3)
        self._vocabulary.assign(tokens)

    def _further_ids(self) -> tuple[int, int, int]:
        """Returns how many ids follow the tokens: for unknown tokens, characters, and the role."""
        char_buckets = self._char_buckets if self._char_ngrams else 0
        return self._oov_buckets, char_buckets, 0 if self._role == "input" else 2

    def _buckets(self) -> int:
        return sum(self._further_ids()[:2])

    def _ids(self, texts: tf.Tensor) -> tf.Tensor | tf.RaggedTensor:
        known = self._known_tokens()
        if type(self._splitter) is WordPiece and self._word_ngrams == 1 and not self._char_ngrams:
            keys = self._splitter.fingerprints(texts)
        else:
            words = splitters.split(self._splitter, texts)
            tokens = ngrams.with_word_ngrams(words, self._word_ngrams)
            keys = tokens.with_values(fingerprints(tokens.values))
        ids = self._token_ids(keys, known)
        if self._char_ngrams:
            buckets = ngrams.hash_char_ngrams(words, *self._char_ngrams, self._char_buckets)
            buckets = buckets.with_values(buckets.values + (known + self._oov_buckets))
            ids = tf.concat([ids, buckets], axis=1)
        if self._role != "input":
            ids = self._with_start_or_end(ids, start_id=known + self._buckets())
        if self._output_length is None:
            return ids
        padded = ids.to_tensor(NO_ID, shape=[None, self._output_length])
        return tf.ensure_shape(padded, [texts.shape[0], self._output_length])

    def _known_tokens(self) -> tf.Tensor:
        """Returns the vocabulary's length when the graph runs, and checks that it is usable."""
        known = self._vocabulary.size()
        problem = (
            "this code was traced before `set_tokenizer` changed the splitter: make the "
            "`tf.function` or dataset again, or `compile` the model again."
        )
        if not self._buckets():
            problem = f"there is no vocabulary: call `adapt` or `set_vocabulary`. Or {problem}"
        # `tf.debugging.Assert` wraps this op in a conditional, which costs more than the check.
        check = tf.raw_ops.Assert(
            condition=tf.greater_equal(known, 0 if self._buckets() else 1),
            data=[f"In {self.name}, {problem}"],
        )
        with tf.control_dependencies([check]):
            return tf.identity(known)

    def _token_ids(self, keys: tf.RaggedTensor, known: tf.Tensor) -> tf.RaggedTensor:
        ids = self._vocabulary.lookup(keys.values)
        if self._oov_buckets:
            buckets = known if self._oov_buckets == 1 else known + keys.values % self._oov_buckets
            return keys.with_values(tf.where(ids == UNKNOWN, buckets, ids))
        return ragged.keep(keys.with_values(ids), ids != UNKNOWN)

    def _with_start_or_end(self, ids: tf.RaggedTensor, start_id: tf.Tensor) -> tf.RaggedTensor:
        if self._output_length is not None:
            ids = ids[:, : self._output_length - 1]
        starts = tf.fill([ids.nrows(), 1], start_id)
        return tf.concat([starts, ids] if self._role == "decoder" else [ids, starts + 1], axis=1)


def _checked_lengths(lengths: Any) -> tuple[int, int]:
    if not isinstance(lengths, tuple | list) or len(lengths) != 2:
        raise TypeError(
            f"`char_ngrams` must be (shortest, longest), such as (3, 5). Received: {lengths!r}"
        )
    shortest = check_count("char_ngrams[0]", lengths[0], 1, _LONGEST_NGRAM)
    return shortest, check_count("char_ngrams[1]", lengths[1], shortest, _LONGEST_NGRAM)


def _check_rank(shape: tf.TensorShape) -> None:
    if shape.rank not in (1, 2):
        raise ValueError(
            "A Tokenizer takes strings of rank 1 or 2: [batch] or [batch, n]. Put a single text in "
            f"a list, and batch a dataset before mapping it. Received: shape {shape}"
        )


def _check_version(saved: Any) -> None:
    if not isinstance(saved, dict) or "format_version" not in saved:
        raise ValueError("This is not a saved tf_embag Tokenizer: it has no `format_version`.")
    if saved["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"This Tokenizer was saved in format version {saved['format_version']!r}, and this "
            f"release reads version {FORMAT_VERSION}. Upgrade tf_embag."
        )


def _saved_tokens(saved: dict[str, Any]) -> list[str]:
    # A string would be taken for a path, and a saved model must not be able to read files.
    if not isinstance(saved.get("vocabulary"), list):
        raise ValueError("This saved Tokenizer is damaged: its `vocabulary` is not a list.")
    return saved["vocabulary"]
