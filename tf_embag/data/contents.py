"""What an Arrow column holds, and its division into the lengths of its lists and their values."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

LISTS = (
    pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
)
_STRINGS = {pa.string(), pa.large_string(), pa.string_view()}
_STRINGS |= {pa.binary(), pa.large_binary(), pa.binary_view()}


@dataclass(frozen=True)
class Contents:
    """An Arrow type, less the details of its storage.

    `kind` is "int64", "bool", "string", "time" or a float type. It is "null" if every value is,
    "text" for cells that have no type until they are parsed, and "other" if no tensor can hold it.
    """

    kind: str
    shape: tuple[int | None, ...] = ()  # of a row, with None for a list


class Leaf(NamedTuple):
    """A column, or a field of a column of structs."""

    name: str
    column: str
    fields: tuple[int, ...]  # which one to take of each struct, from the outermost in
    contents: Contents
    type: pa.DataType


class Nested(NamedTuple):
    lengths: list[np.ndarray]  # of each level of lists, from the outermost in
    values: pa.ChunkedArray


def leaves(column: str, arrow_type: pa.DataType) -> Iterator[Leaf]:
    """`history`, a list of structs, has leaves such as `history.item`, which are lists."""
    kind = _plain_type(arrow_type)
    if isinstance(kind, pa.FixedShapeTensorType):
        order = kind.permutation or []
        values = _kind(kind.value_type) if order == sorted(order) else "other"
        yield Leaf(column, column, (), Contents(values, tuple(kind.shape)), arrow_type)
    elif isinstance(kind, pa.StructType):
        for number, field in enumerate(kind):
            for leaf in leaves(f"{column}.{field.name}", field.type):
                yield leaf._replace(column=column, fields=(number, *leaf.fields))
    elif isinstance(kind, LISTS) and not pa.types.is_map(kind):
        for leaf in leaves(column, kind.value_type):
            contents = replace(leaf.contents, shape=(None, *leaf.contents.shape))
            yield leaf._replace(contents=contents, type=pa.list_(leaf.type))
    else:
        yield Leaf(column, column, (), Contents(_kind(kind)), arrow_type)


def unnest(array: pa.ChunkedArray, fields: Sequence[int] = ()) -> Nested:
    """A null list is an empty one."""
    lengths, remaining = [], iter(fields)
    while True:
        array = _plain(array)
        kind = array.type
        if isinstance(kind, pa.FixedShapeTensorType):
            present = array.is_valid().to_numpy()
            lengths.append(present * kind.shape[0])
            for axis in range(1, len(kind.shape)):
                count = present.sum() * math.prod(kind.shape[:axis])
                lengths.append(np.full(count, kind.shape[axis]))
            array = pc.list_flatten(array.cast(kind.storage_type))
        elif isinstance(kind, pa.StructType):
            array = pc.struct_field(array, [next(remaining)])
        elif isinstance(kind, LISTS):
            # Not the array's `offsets` and `values`: those may cover values that a null list hides.
            counts = pc.list_value_length(array)
            lengths.append((counts.fill_null(0) if counts.null_count else counts).to_numpy())
            array = pc.list_flatten(array)
        else:
            return Nested(lengths, array)


def is_string(arrow_type: pa.DataType) -> bool:
    return arrow_type in _STRINGS or pa.types.is_fixed_size_binary(arrow_type)


def column_names(names: Sequence[str], place: str) -> list[str]:
    """The names, less those under which Arrow stores a DataFrame's unnamed index."""
    if repeated := sorted(name for name, count in Counter(names).items() if count > 1):
        raise ValueError(f"There are several columns named {repeated} in {place}. Rename them.")
    return [name for name in names if not re.fullmatch(r"__index_level_\d+__", name)]


def range_index(schema: pa.Schema) -> dict[str, range]:
    """The DataFrame's named index, if it is evenly spaced: pandas then writes no column for it."""
    levels = (schema.pandas_metadata or {}).get("index_columns", [])
    return {
        str(level["name"]): range(level["start"], level["stop"], level["step"])
        for level in levels
        if isinstance(level, dict)
        and level["name"] is not None
        and str(level["name"]) not in schema.names
    }


def index_values(name: str, index: range, rows: int, start: int, stop: int) -> pa.ChunkedArray:
    """Part of a `range_index`, of a table with that many rows."""
    if len(index) != rows:
        raise ValueError(
            f"The index '{name}' is lost: pandas recorded only its range, of {len(index):,} rows, "
            f"and the table now has {rows:,}. Call reset_index() before converting or saving it."
        )
    return pa.chunked_array([index.start + index.step * np.arange(start, stop)])


def _kind(arrow_type: pa.DataType) -> str:
    if pa.types.is_null(arrow_type):
        return "null"
    if pa.types.is_boolean(arrow_type):
        return "bool"
    if pa.types.is_integer(arrow_type):
        return "int64"
    if pa.types.is_decimal(arrow_type):  # SQL databases store large ids as NUMERIC(20, 0)
        return "float64" if arrow_type.scale else "int64"
    if pa.types.is_floating(arrow_type):
        return f"float{arrow_type.bit_width}"
    if pa.types.is_temporal(arrow_type) and not pa.types.is_interval(arrow_type):
        return "time"
    return "string" if is_string(arrow_type) else "other"


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.DictionaryType):
        return _plain_type(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType) and not isinstance(kind, pa.FixedShapeTensorType):
        return _plain_type(kind.storage_type)
    return kind


def _plain(array: pa.ChunkedArray) -> pa.ChunkedArray:
    """The array with no dictionary or extension type at its top."""
    kind = array.type
    if isinstance(kind, pa.DictionaryType):
        # Arrow cannot take from the string views in Polars's dictionaries, nor past 2 GB of others.
        plain = pa.large_binary() if is_string(kind.value_type) else kind.value_type
        chunks = [chunk.dictionary.cast(plain).take(chunk.indices) for chunk in array.chunks]
        return _plain(pa.chunked_array(chunks, plain))
    return array if _plain_type(kind) is kind else _plain(array.cast(kind.storage_type))
