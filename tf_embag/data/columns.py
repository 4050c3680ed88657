"""What an Arrow column holds, and its conversion to NumPy."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tf_embag.ids.limits import NO_ID
from tf_embag.keys.hashing import integer_key

FLOATS = ("float16", "float32", "float64")
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_LISTS = (
    pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
)
_STRINGS = [pa.string(), pa.large_string(), pa.string_view()]
_STRINGS += [pa.binary(), pa.large_binary(), pa.binary_view()]


@dataclass(frozen=True)
class Contents:
    """An Arrow type, less the details of its storage."""

    kind: str | None  # "int64", "bool", "string", "time" or one of FLOATS; None if all is null
    depth: int = 0  # how many lists enclose a value
    shape: tuple[int, ...] = ()  # of each row, in a column of dense tensors


@dataclass(frozen=True)
class Column:
    """How one column is to be read."""

    name: str
    dtype: str  # "int64", "bool", "string" or one of FLOATS
    depth: int
    shape: tuple[int, ...]
    nullable: bool


def contents_of(name: str, arrow_type: pa.DataType) -> Contents:
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        order = arrow_type.permutation or []
        if order == sorted(order):
            kind = contents_of(name, arrow_type.value_type).kind
            return Contents(kind, shape=tuple(arrow_type.shape))
    elif (plain := _plain_type(arrow_type)) != arrow_type:
        return contents_of(name, plain)
    elif isinstance(arrow_type, _LISTS) and not pa.types.is_map(arrow_type):
        inner = contents_of(name, arrow_type.value_type)
        return Contents(inner.kind, inner.depth + 1, inner.shape)
    elif pa.types.is_null(arrow_type):
        return Contents(None)
    elif pa.types.is_boolean(arrow_type):
        return Contents("bool")
    elif pa.types.is_integer(arrow_type):
        return Contents("int64")
    elif pa.types.is_decimal(arrow_type):  # SQL databases store large ids as NUMERIC(20, 0)
        return Contents("float64" if arrow_type.scale else "int64")
    elif pa.types.is_floating(arrow_type):
        return Contents(f"float{arrow_type.bit_width}")
    elif arrow_type in _STRINGS or pa.types.is_fixed_size_binary(arrow_type):
        return Contents("string")
    elif pa.types.is_temporal(arrow_type) and not pa.types.is_interval(arrow_type):
        return Contents("time")
    raise TypeError(
        f"Column '{name}' holds {arrow_type}, which no tensor can. Convert it to numbers, strings "
        "or lists of them, or leave it out by naming the other columns in columns=."
    )


def to_numpy(column: Column, array: pa.ChunkedArray) -> list[np.ndarray]:
    """The column's values, then the lengths of its lists, from the outermost in."""
    lengths = []
    for _ in range(column.depth):
        array = _plain(array)
        if pa.types.is_null(array.type):
            array = array.cast(pa.list_(pa.null()))
        # Not the array's `offsets` and `values`: those may cover values that a null list hides.
        lengths.append(_filled(pc.list_value_length(array).cast(pa.int64()), 0))
        array = pc.list_flatten(array)
    count = len(array)
    if column.shape and array.null_count:
        raise ValueError(f"Column '{column.name}' has a null in place of a tensor. Fill it.")
    values = _converted(column, innermost(array))
    return [values.reshape(count, *column.shape), *lengths]


def innermost(array: pa.ChunkedArray) -> pa.ChunkedArray:
    """The values inside any lists, dictionaries and extension types."""
    array = _plain(array)
    return innermost(pc.list_flatten(array)) if isinstance(array.type, _LISTS) else array


def fractions(values: np.ndarray) -> np.ndarray:
    """The floats that are neither whole numbers nor NaN."""
    return values[(np.floor(values) < values) | np.isinf(values)]


def _plain_type(arrow_type: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(arrow_type):
        return arrow_type.value_type
    return arrow_type.storage_type if isinstance(arrow_type, pa.BaseExtensionType) else arrow_type


def _plain(array: pa.ChunkedArray) -> pa.ChunkedArray:
    plain = _plain_type(array.type)
    return array if plain == array.type else _plain(array.cast(plain))


def _filled(array: pa.ChunkedArray, filler: object) -> np.ndarray:
    return (array.fill_null(filler) if array.null_count else array).to_numpy()


def _converted(column: Column, values: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_temporal(values.type):
        values = _seconds(values)
    if not column.nullable and pc.any(pc.is_null(values, nan_is_null=True)).as_py():
        raise ValueError(
            f"The label '{column.name}' has a null. Drop those rows or fill them. To get NaN for "
            f"a null number, pass dtypes={{'{column.name}': 'float32'}}."
        )
    if column.dtype == "string":
        return _filled(values.cast(pa.large_binary()), b"")
    if column.dtype == "int64":
        return _integers(column.name, values)
    if column.dtype == "bool" and values.null_count:
        raise ValueError(
            f"Column '{column.name}' has a null among its booleans. Fill it, or pass "
            f"dtypes={{'{column.name}': 'int64'}} to read ids, or 'float32' to get NaN."
        )
    if pa.types.is_boolean(values.type) and column.dtype != "bool":
        values = values.cast(pa.int8())
    if pa.types.is_decimal(values.type) or pa.types.is_null(values.type):
        values = values.cast(pa.float64())
    return values.to_numpy().astype(column.dtype, copy=False)  # Arrow gives NaN for a null


def _integers(name: str, values: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_floating(values.type):
        return _exact_integers(name, values.to_numpy())
    if pa.types.is_uint64(values.type):  # as `integer_keys` reads them, but with nulls
        bits = values.cast(pa.int64(), safe=False)
        return _filled(pc.if_else(pc.equal(bits, NO_ID), integer_key(2**64 + NO_ID), bits), NO_ID)
    try:
        if pa.types.is_decimal(values.type):
            from_64_bits = pc.greater_equal(values, pa.scalar(2**63, pa.uint64()))
            if pc.any(from_64_bits).as_py():
                return _integers(name, values.cast(pa.uint64()))
        return _filled(values.cast(pa.int64()), NO_ID)
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"Column '{name}' holds a decimal that is no 64-bit integer ({error}). Store such ids "
            f"as strings, or for numbers pass dtypes={{'{name}': 'float64'}}."
        ) from None


def _exact_integers(name: str, values: np.ndarray) -> np.ndarray:
    as_numbers = f"dtypes={{'{name}': '{values.dtype}'}}, or that type for its joined batch"
    if (wrong := fractions(values)).size:
        raise ValueError(
            f"Column '{name}' is read as ids, but holds {wrong[0]}, which is not a whole number. "
            f"If it holds numbers or weights, keep it apart from ids and pass {as_numbers}."
        )
    limit = 2 ** (np.finfo(values.dtype).nmant + 1)
    if (wrong := values[np.abs(values) >= limit]).size:
        raise ValueError(
            f"Column '{name}' holds the id {wrong[0]:.0f} as a {values.dtype}, which is exact only "
            f"below {limit}, so it may have been rounded. pandas turns integers with a null into "
            "floats: load the column as 'Int64', or with dtype_backend='pyarrow'. If it holds "
            f"numbers, pass {as_numbers}."
        )
    return np.where(np.isnan(values), NO_ID, values.astype(np.float64)).astype(np.int64)


def _seconds(times: pa.ChunkedArray) -> pa.ChunkedArray:
    """One unit for all, since the stored one changes with the writer and with pandas's version."""
    if pa.types.is_date(times.type):
        times = times.cast(pa.timestamp("ms"))
    ticks = times.cast(pa.int32() if times.type.bit_width == 32 else pa.int64()).cast(pa.int64())
    per_second = _TICKS_PER_SECOND[times.type.unit]
    whole = pc.divide(ticks, per_second)  # apart, since nanoseconds pass float64's exact range
    rest = pc.subtract(ticks, pc.multiply(whole, per_second))
    return pc.add(whole, pc.divide(rest, float(per_second)))
