"""Finds the most frequent tokens of a corpus, reading it once, a batch at a time."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag.text.arguments import as_strings, flat_strings

# Large enough that a graph call's fixed cost, about 0.2 ms, does not count.
_BATCH_SIZE = 4096


def frequent_tokens(
    data: Any,
    tokenize: Callable[[tf.Tensor], tf.RaggedTensor],
    max_tokens: int | None,
    min_count: int,
    verbose: bool,
) -> list[bytes]:
    """Returns the tokens by falling count, and ties by their bytes: data order has no effect."""

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def count(texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        tokens, _, counts = tf.unique_with_counts(tokenize(texts).values)
        return tokens, counts

    batches, total = _batches(data)
    progress = keras.utils.Progbar(total, verbose=int(verbose), unit_name="batch")
    totals: dict[bytes, int] = collections.defaultdict(int)
    done = 0
    for done, batch in enumerate(batches, 1):
        tokens, counts = count(flat_strings(as_strings(batch)))
        for token, times in zip(tokens.numpy(), counts.numpy().tolist(), strict=True):
            totals[token] += times
        progress.update(done, finalize=False)
    if done:
        progress.update(done, finalize=True)

    frequent = sorted(token for token, times in totals.items() if times >= min_count)
    if not frequent:
        raise ValueError(
            f"`adapt` found {len(totals)} different tokens, and none occurs `min_count="
            f"{min_count}` times or more. Give it more text, or lower `min_count`."
        )
    frequent.sort(key=totals.__getitem__, reverse=True)
    return frequent[:max_tokens]


def _batches(data: Any) -> tuple[Iterable[Any], int | None]:
    """Returns batches of texts, and their number if it is known."""
    if isinstance(data, tf.data.Dataset):
        return _dataset_batches(data)
    if len(columns := list(getattr(data, "columns", ()))) > 1:
        raise TypeError(f"`adapt` takes one column of texts. Select one of {columns}.")
    if isinstance(data, tf.RaggedTensor):
        data = data.flat_values
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise TypeError(
            "`adapt` takes many texts: a list, array, tensor, `tf.data.Dataset` or iterator of "
            f"strings, such as an open file. Received a {type(data).__name__}."
        )
    if hasattr(data, "__array__"):
        texts = np.asarray(data).reshape(-1)
        starts = range(0, len(texts), _BATCH_SIZE)
        return (texts[start : start + _BATCH_SIZE] for start in starts), len(starts)
    total = -(-len(data) // _BATCH_SIZE) if isinstance(data, Sized) else None
    return _chunks(iter(data)), total


def _dataset_batches(data: tf.data.Dataset) -> tuple[tf.data.Dataset, int | None]:
    spec = data.element_spec
    if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec):
        raise TypeError(
            "`adapt` takes a dataset of texts alone: select them, as in "
            f"`dataset.map(lambda text, label: text)`. Its elements are {spec}"
        )
    if data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("`adapt` cannot read an endless dataset: limit it with `take`.")
    if spec.shape.rank == 0:
        data = data.batch(_BATCH_SIZE)
    total = int(data.cardinality())
    return data, total if total > 0 else None


def _chunks(texts: Iterator[Any]) -> Iterator[list[Any]]:
    while chunk := list(itertools.islice(texts, _BATCH_SIZE)):
        yield chunk
