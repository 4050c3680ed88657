"""`tf_embag.dataset`."""

from __future__ import annotations

import importlib.util
import numbers
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embag._arguments import check_choice, check_count
from tf_embag._internals import tf_training
from tf_embag.backends.choice import runtime
from tf_embag.data.keras_inputs import KerasInputs


def dataset(
    data: Any,
    batch_size: int,
    *,
    inputs: Any = None,
    label: str | Sequence[str] | None = None,
    sample_weight: str | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    shard: tuple[int, int] | None = None,
    sep: str | None = None,
    names: Sequence[str] | None = None,
    quotes: bool = True,
    list_sep: str | None = None,
    join: Mapping[str, Sequence[str]] | None = None,
    columns: Sequence[str] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    drop_remainder: bool = False,
    buffer_bytes: int = 800_000_000,
    buffer_rows: int | None = None,
) -> tf.data.Dataset:
    """Batches of a table of data, ready for `model.fit`. It needs pyarrow (the `data` extra).

    ```python
    model.fit(tf_embag.dataset("clicks/*.tsv", 4096, inputs=model, label="clicked", shuffle=True))
    ```

    A null becomes NaN in a float tensor, `NO_ID` in an integer one, and an empty string or list.
    A value that its tensor cannot hold is an error.

    Args:
        data: A pandas or Polars DataFrame, a dict of columns or an Arrow table. Or Parquet, CSV or
            TSV files, which are streamed: a path, a folder, a pattern or a list of those.
        batch_size: The number of rows in a batch.
        inputs: A model, or a dict of `keras.Input`s by column. It decides which columns are read,
            and their types, shapes and forms. Without it, a column has the type that it is stored
            in, and a null among single integers is an error, since it may be an id or a number.
        label: The column of labels, or a list of columns, which gives a dict of labels.
        sample_weight: The column that becomes the third part of each batch.
        shuffle: Whether each epoch has a new order. The shuffle is complete for data in memory,
            and for files whose rows fit in `buffer_bytes`, which are then read only once.
        seed: Chooses the orders, together with any global seed. They repeat from run to run.
        shard: `(index, count)`, to read one of `count` nearly equal shares of the rows.
        sep: The character between the cells of a text file. By default, its suffix decides.
        names: The columns of text files that have no header.
        quotes: Whether a cell of text that starts with `"` is quoted, as in CSV. With False, that
            is a character like any other, as in most raw logs.
        list_sep: What separates the items in a cell of text, for the inputs that take lists.
        join: For each joined batch, its columns in the order of the layer's features. It is ragged,
            `[batch, features, None]`, and holds int64 ids, with strings as their integer keys.
            Columns that are all floats make a joined batch of weights.
        columns: Without `inputs`, the columns to give as tensors of their own. By default, all
            that are not joined.
        dtypes: `"int64"`, `"float16"`, `"float32"`, `"float64"` or `"string"` for a column or a
            joined batch that is not an input, by its name.
        drop_remainder: Whether to leave out a last short batch, which makes the batch size static.
        buffer_bytes: The memory for the rows of files that are shuffled together. Decoding the
            files takes about 250 MB more.
        buffer_rows: Also limits how many rows of files are shuffled together.

    Returns:
        A `tf.data.Dataset`, whose length is known unless it reads text files. It yields features,
        `(features, labels)` or `(features, labels, weights)`. The features are a dict by name,
        or a tensor for a model whose input is a single tensor.
        `tf.train.Checkpoint` saves and restores its iterators.
    """
    if importlib.util.find_spec("pyarrow") is None:
        raise ImportError("tf_embag.dataset needs pyarrow. Install it with: pip install pyarrow")
    from tf_embag.data.delimited import TextFormat
    from tf_embag.data.file_set import FileSet
    from tf_embag.data.in_memory import InMemory
    from tf_embag.data.outputs import Request, plan_outputs
    from tf_embag.data.pieces import share_of
    from tf_embag.data.pipelines import Batching
    from tf_embag.data.records import write_records
    from tf_embag.data.streaming import Limits, Stream
    from tf_embag.data.tensors import read_records

    limits = Limits(
        check_count("batch_size", batch_size),
        check_count("buffer_bytes", buffer_bytes, 2**10, 2**62),
        None if buffer_rows is None else check_count("buffer_rows", buffer_rows),
    )
    # Not a random default: workers that divide one dataset among them must agree on its order.
    seed = 0 if seed is None else check_count("seed", seed, 0, 2**63 - 1)
    index, count = _share(shard)
    paths = _paths(data)
    names = None if names is None else _names("names", names)
    _check_separators(sep, names, list_sep, from_files=paths is not None)
    declared = None if inputs is None else KerasInputs(inputs)
    one_label = isinstance(label, str | numbers.Integral)
    request = Request(
        declared.by_column if declared else None,
        [] if label is None else _names("label", [label] if one_label else label),
        None if sample_weight is None else _weight_name(sample_weight, label),
        {n: _names(f"join['{n}']", one) for n, one in _dict("join", join, "['user']").items()},
        None if columns is None else _names("columns", columns),
        {n: _dtype(n, one) for n, one in _dict("dtypes", dtypes, "'int64'").items()},
        list_sep,
    )
    if declared and columns is not None:
        raise ValueError("inputs already says which columns to read. Leave out columns.")
    if not declared and list_sep is not None:
        raise ValueError("list_sep splits the cells for inputs that take lists. Pass inputs too.")
    if declared:
        declared.check_joins(request.joins)

    text_format = TextFormat(sep, names, quotes)
    table = InMemory(data) if paths is None else FileSet(paths, text_format)
    outputs = plan_outputs(table, request)

    def read(*records: tf.Tensor) -> Any:
        named = list(
            zip((one.name for one in outputs), read_records(outputs, *records), strict=True)
        )
        weights = [] if sample_weight is None else [named.pop()[1]]
        labels = dict(named.pop() for _ in request.labels)
        features = declared.arrange(dict(named)) if declared else dict(named)
        if not labels:
            return (features,) if isinstance(features, tuple) else features
        return features, labels.popitem()[1] if one_label else labels, *weights

    native = runtime().backend == "native"
    batching = Batching(read, limits.batch_size, drop_remainder, seed if shuffle else None, native)
    with tf.device("CPU"):
        if isinstance(table, InMemory):
            records = write_records(outputs, table.rows, table.read, native)
            if count > 1:
                records = records.take(np.arange(index, table.rows, count), native)
            batches = batching.from_memory(records)
            contents = zlib.crc32(records.data[: 2**20].data, len(records))
        else:
            table.check_headers(outputs)
            pieces = share_of(table.pieces(), index, count)
            described = repr((table.sizes, limits, index, count, bool(shuffle), outputs))
            stream = Stream(pieces, outputs, limits, native)
            rows = sum(piece.size for piece in pieces) if table.counts_rows else None
            batches = batching.from_files(stream, rows, zlib.crc32(described.encode()))
            contents = zlib.crc32(repr((table.sizes, table.file_names)).encode())
        tf_training.note_contents(batches, contents)
        options, policies = tf.data.Options(), tf.data.experimental.AutoShardPolicy
        # Or a strategy with several workers would divide each worker's share again.
        options.experimental_distribute.auto_shard_policy = (
            policies.DATA if shard is None else policies.OFF
        )
        return batches.with_options(options)


def _paths(data: Any) -> list[str] | None:
    paths = list(data) if isinstance(data, list | tuple | Iterator) else [data]
    if not paths:
        raise ValueError("data is an empty list: give at least one file.")
    are_paths = all(isinstance(path, str | os.PathLike) for path in paths)
    return list(map(os.fspath, paths)) if are_paths else None


def _share(shard: Any) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    if not isinstance(shard, Sequence) or len(shard) != 2:
        raise TypeError(f"shard must be (index, count), such as (0, 4); got {shard!r}.")
    count = check_count("shard's count", shard[1])
    return check_count("shard's index", shard[0], 0, count - 1), count


def _check_separators(sep: Any, names: Any, list_sep: Any, from_files: bool) -> None:
    if not from_files and (sep is not None or names is not None):
        raise ValueError("sep and names describe text files, but data is not a path.")
    if names == []:
        raise ValueError("names is empty: list the file's columns, or leave it out.")
    is_character = isinstance(sep, str) and len(sep) == 1 and sep.isascii()
    if sep is not None and not (is_character and sep not in '"\r\n\0'):
        raise ValueError(f"sep must be one ASCII character, such as ';' or '\\t'; got {sep!r}.")
    if list_sep is not None and not (isinstance(list_sep, str) and list_sep):
        raise ValueError(f"list_sep must be a string such as ' ' or '|'; got {list_sep!r}.")


def _weight_name(sample_weight: Any, label: Any) -> str:
    if not isinstance(sample_weight, str | numbers.Integral):
        raise TypeError(f"sample_weight must name a column; got a {type(sample_weight).__name__}.")
    if label is None:
        raise ValueError("sample_weight is the third part of a batch, so it needs a label too.")
    return str(sample_weight)


def _names(argument: str, names: Any) -> list[str]:
    if isinstance(names, str | bytes | set | frozenset) or not isinstance(names, Iterable):
        raise TypeError(f"{argument} must be a list of column names; got {names!r}.")
    return [str(name) for name in names]


def _dict(argument: str, given: Any, example: str) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dict such as {{'ids': {example}}}; got {given!r}.")
    return {str(name): value for name, value in (given or {}).items()}


def _dtype(name: str, asked: Any) -> tf.DType:
    """Python's `int`, `float` and `str` mean what they do to pandas."""
    if not isinstance(asked, str):
        asked = asked.name if isinstance(asked, tf.DType) else np.dtype(asked).name
    asked = "string" if asked == "str" else asked
    check_choice(f"dtypes['{name}']", asked, ("int64", "float16", "float32", "float64", "string"))
    return tf.as_dtype(asked)
