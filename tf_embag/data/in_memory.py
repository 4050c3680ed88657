"""A DataFrame, a dict of columns or an Arrow table, as Arrow columns."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tf_embag.data.contents import (
    Leaf,
    Nested,
    column_names,
    index_values,
    leaves,
    range_index,
    unnest,
)
from tf_embag.data.outputs import Stored


class InMemory:
    """Converts a column when it is first asked for, so that unused ones may hold anything."""

    def __init__(self, data: Any) -> None:
        named = _named_columns(data)
        kept = column_names([name for name, _ in named], "the data")
        given = dict(named)
        self._given = {name: given[name] for name in kept}
        self._converted: dict[str, pa.ChunkedArray] = {}
        lengths = {_length(name, column): name for name, column in self._given.items()}
        if len(lengths) > 1:
            described = ", ".join(f"'{name}' has {length}" for length, name in lengths.items())
            raise ValueError(f"Every column needs the same number of rows, but {described}.")
        self.rows = next(iter(lengths), 0)
        self._index = range_index(data.schema) if isinstance(data, pa.Table) else {}
        self._given = self._index | self._given

    def names(self) -> list[str]:
        names = []
        for column in self._given:
            try:
                names += [leaf.name for leaf in leaves(column, self._column(column).type)]
            except (TypeError, ValueError):  # which is raised again if the column is read
                names.append(column)
        return column_names(names, "the data")

    def has(self, name: str) -> bool:
        return self._leaf(name) is not None

    def stored(self, name: str, infer: bool) -> Stored:
        leaf = self._leaf(name)
        return {leaf.contents: f"{leaf.type}"} if leaf else {}

    def absence(self) -> str:
        return ""

    def read(self, name: str) -> Nested:
        leaf = self._leaf(name)
        assert leaf is not None
        return unnest(self._column(leaf.column), leaf.fields)

    def _leaf(self, name: str) -> Leaf | None:
        owners = (name[:end] for end in range(len(name), -1, -1) if name[end : end + 1] in ".")
        for column in filter(self._given.__contains__, owners):
            for leaf in leaves(column, self._column(column).type):
                if leaf.name == name:
                    return leaf
        return None

    def _column(self, name: str) -> pa.ChunkedArray:
        if name in self._index:
            return index_values(name, self._index[name], self.rows, 0, self.rows)
        if name not in self._converted:
            try:
                array = _to_arrow(self._given[name])
            except (pa.ArrowException, TypeError, OverflowError) as error:
                raise TypeError(
                    f"Column '{name}' cannot be read as one type: {error}. Make its rows all "
                    "integers, all floats, all strings or all lists of one of those, or leave it "
                    "out by passing inputs= or columns=."
                ) from None
            chunked = isinstance(array, pa.ChunkedArray)
            self._converted[name] = array if chunked else pa.chunked_array([array])
        return self._converted[name]


def _named_columns(data: Any) -> list[tuple[str, Any]]:
    if isinstance(data, Mapping):
        return [(str(name), column) for name, column in data.items()]
    if hasattr(data, "iloc") and hasattr(data, "columns"):  # pandas, which need not be installed
        levels = [name for name in data.index.names if name is not None and name not in data]
        index = [(str(name), data.index.get_level_values(name)) for name in levels]
        return index + [(str(name), column) for name, column in data.items()]
    if hasattr(data, "__arrow_c_stream__") and not hasattr(data, "dtype"):
        table = pa.table(data)
        return list(zip(table.column_names, table.columns, strict=True))
    raise TypeError(
        "data must be a pandas DataFrame, a Polars one, a dict of columns, an Arrow table, or the "
        f"paths of Parquet, CSV or TSV files; got a {type(data).__name__}."
    )


def _length(name: str, column: Any) -> int:
    if isinstance(column, tf.RaggedTensor):
        return int(column.nrows())
    single = isinstance(column, str | bytes | Mapping | Set) or getattr(column, "ndim", 1) == 0
    if single or not hasattr(column, "__len__"):
        raise TypeError(
            f"Column '{name}' must be a list or an array with one item for each row; got a "
            f"{type(column).__name__}."
        )
    return len(column)


def _to_arrow(column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if isinstance(column, tf.RaggedTensor):
        splits = column.row_splits.numpy().astype(np.int64)
        return pa.LargeListArray.from_arrays(splits, _to_arrow(column.values))
    if isinstance(column, tf.Tensor):
        column = column.numpy()
    if hasattr(column, "sparse"):  # pandas's sparse columns, which Arrow refuses
        column = column.sparse.to_dense()
    if isinstance(column, np.ndarray) and column.ndim > 1:
        return _from_tensor(column)
    if isinstance(column, list | tuple) or getattr(column, "dtype", None) is np.dtype(object):
        return _from_objects(list(column))
    return pa.array(column, from_pandas=True)


def _from_tensor(tensor: np.ndarray) -> pa.Array | pa.ChunkedArray:
    size = math.prod(tensor.shape[1:])
    values = _to_arrow(tensor.reshape(-1))
    rows = pa.Array.from_buffers(
        pa.list_(values.type, size), len(tensor), [None], children=[values]
    )
    return pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(values.type, tensor.shape[1:]), rows
    )


def _from_objects(rows: list[Any]) -> pa.Array | pa.ChunkedArray:
    # Arrow reads vectors of one type quickly. It would make floats of integer vectors that stand
    # beside `np.array([])`, so other rows go through Python's own lists and integers.
    forms = {
        (row.dtype, row.ndim) if isinstance(row, np.ndarray) else None
        for row in rows
        if row is not None
    }
    if len(forms) != 1 or not all(form and form[1] == 1 for form in forms):
        rows = [_as_python(row) for row in rows]
    try:
        return pa.array(rows, from_pandas=True)
    except OverflowError:  # hashes from 2**63 on, since Arrow takes Python's integers for int64
        return pa.array(rows, _unsigned(pa.infer_type(rows, from_pandas=True)), from_pandas=True)


def _as_python(row: Any) -> Any:
    if isinstance(row, np.integer) or getattr(row, "ndim", 0) > 0:
        # pandas's own `tolist` keeps integers that stand beside a null, which NumPy makes floats.
        return (row if hasattr(row, "tolist") else np.asarray(row)).tolist()
    return row


def _unsigned(arrow_type: pa.DataType) -> pa.DataType:
    is_list = pa.types.is_list(arrow_type)
    return pa.list_(_unsigned(arrow_type.value_type)) if is_list else pa.uint64()
