"""Converts the values of a column to the type of its tensor, and refuses any that would change."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import tensorflow as tf

from tf_embag.data.contents import is_string
from tf_embag.ids.limits import NO_ID
from tf_embag.keys.hashing import integer_key

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_NULL_SPELLINGS = pa.array(pyarrow.csv.ConvertOptions().null_values, pa.large_string())
_TIMES = (pa.timestamp("us"), pa.timestamp("us", "UTC"), pa.timestamp("ns"))


@dataclass(frozen=True)
class Column:
    """How one column is to be read."""

    name: str
    dtype: tf.DType
    shape: tuple[int | None, ...]  # of a row, with None for a list of any length
    null_error: str | None = None  # why it must have no null
    holds_keys: bool = False  # whether an int64 may stand for the uint64 with the same bits
    list_sep: str | None = None
    joined: bool = False


def _check_nulls(column: Column, values: pa.ChunkedArray) -> None:
    if not column.null_error:
        return
    if values.null_count or (pa.types.is_floating(values.type) and np.isnan(values).any()):
        raise ValueError(column.null_error)


def strings(column: Column, values: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """The strings' bytes, and the offsets at which they start and end."""
    _check_nulls(column, values)
    if not is_string(values.type):
        values = values.cast(pa.large_string())
    values = values.cast(pa.large_binary())
    array = _whole(values)
    if not len(array):
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    _, bounds, data = array.buffers()
    offsets = np.frombuffer(bounds, np.int64, len(array) + 1, 8 * array.offset)
    if array.null_count and ((offsets[1:] > offsets[:-1]) > _present(array)).any():
        return strings(column, values.fill_null(b""))  # a null may hide bytes
    text = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return text, offsets - offsets[0] if offsets[0] else offsets


def numbers(column: Column, values: pa.ChunkedArray) -> np.ndarray:
    if is_string(values.type):
        values = _parsed(column, values)
    if pa.types.is_temporal(values.type):
        values = _seconds(values)
    _check_nulls(column, values)
    if pa.types.is_boolean(values.type) or pa.types.is_null(values.type):
        values = values.cast(pa.int8())
    if column.dtype.is_floating:
        return _floats(column, values)
    return _narrowed(column, _integers(column, values))


def missing(column: Column) -> Any:
    """The number that stands for a null."""
    if column.null_error:
        raise ValueError(column.null_error)
    if column.dtype.is_floating:
        return np.nan
    if column.dtype not in (tf.int32, tf.int64):
        raise ValueError(
            f"Column '{column.name}' has a null, for which {column.dtype.name} has no value. Fill "
            "it, or use inputs or dtypes to ask for int64, to get NO_ID, or float32, to get NaN."
        )
    return NO_ID


def _whole(values: pa.ChunkedArray) -> pa.Array:
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def _present(array: pa.Array) -> np.ndarray:
    """Which values are not null, in an array that has a null."""
    first, skipped = divmod(array.offset, 8)
    bitmap = np.frombuffer(array.buffers()[0], np.uint8)[first:]
    return np.unpackbits(bitmap, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def _floats(column: Column, values: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.float64())
    # Not `to_numpy`, which tests each value's bit in turn.
    array, kind = _whole(values), pa.array([], values.type).to_numpy().dtype
    given = np.frombuffer(array.buffers()[1] or b"", kind, len(array), array.offset * kind.itemsize)
    with np.errstate(over="ignore", invalid="ignore"):
        floats = given.astype(column.dtype.as_numpy_dtype, copy=bool(array.null_count))
    if array.null_count:
        floats[np.flatnonzero(~_present(array))] = np.nan
    if floats is not given and np.isinf(floats).any():
        _refuse(column, given[np.isinf(floats) & np.isfinite(given)], "Use a wider type.")
    if column.dtype == tf.float64 and pa.types.is_integer(values.type):
        advice = "If it holds ids, use inputs or dtypes to ask for int64."
        _refuse(column, _changed_by_float64(values), advice)
    return floats


def _changed_by_float64(integers: pa.ChunkedArray) -> np.ndarray:
    given = integers.drop_null().to_numpy()
    with np.errstate(invalid="ignore"):
        return given[given.astype(np.float64).astype(given.dtype) != given]


def _integers(column: Column, values: pa.ChunkedArray) -> np.ndarray:
    """As int64, or as uint64 if they need it."""
    if pa.types.is_decimal(values.type):
        values = _whole_decimals(column, values)
    if pa.types.is_floating(values.type):
        return _whole_floats(column, values.to_numpy())
    if not pa.types.is_uint64(values.type):
        values = values.cast(pa.int64())
        return (values.fill_null(missing(column)) if values.null_count else values).to_numpy()
    given = values.fill_null(0).to_numpy()
    if not column.holds_keys:
        _refuse(column, given[given > _largest(column)], "Use a wider type, such as uint64.")
    if column.dtype == tf.uint64 and not values.null_count:
        return given
    keys = given.view(np.int64)  # as `integer_keys` reads them
    keys = np.where(keys == NO_ID, integer_key(2**64 + NO_ID), keys)
    return np.where(values.is_null(), missing(column), keys) if values.null_count else keys


def _narrowed(column: Column, integers: np.ndarray) -> np.ndarray:
    if integers.dtype != column.dtype.as_numpy_dtype:
        smallest = 0 if column.dtype == tf.bool else column.dtype.min
        wrong = integers[(integers < smallest) | (integers > min(_largest(column), 2**63 - 1))]
        _refuse(column, wrong, "Use a wider type, such as int64.")
    return integers.astype(column.dtype.as_numpy_dtype, copy=False)


def _largest(column: Column) -> int:
    return 1 if column.dtype == tf.bool else int(column.dtype.max)


def _refuse(column: Column, wrong: np.ndarray, advice: str) -> None:
    if wrong.size:
        raise ValueError(
            f"Column '{column.name}' holds {wrong[0]}, which {column.dtype.name} cannot. {advice}"
        )


def _whole_decimals(column: Column, values: pa.ChunkedArray) -> pa.ChunkedArray:
    for kind in (pa.int64(), pa.uint64()):
        with contextlib.suppress(pa.ArrowInvalid):
            return values.cast(kind)
    raise ValueError(
        f"Column '{column.name}' holds a decimal that is no 64-bit integer. Read such ids as "
        "strings, and numbers as floats, by asking for that type in inputs or dtypes."
    )


def _whole_floats(column: Column, values: np.ndarray) -> np.ndarray:
    as_numbers = "If it holds numbers or weights, use inputs or dtypes to ask for floats"
    if (wrong := values[(np.floor(values) < values) | np.isinf(values)]).size:
        raise ValueError(
            f"Column '{column.name}' is read as {column.dtype.name}, but holds {wrong[0]}, which "
            f"is not a whole number. {as_numbers}, and join it with no ids."
        )
    limit = 2 ** (np.finfo(values.dtype).nmant + 1)
    if (wrong := values[np.abs(values) >= limit]).size:
        raise ValueError(
            f"Column '{column.name}' holds the id {wrong[0]:.0f} as a {values.dtype}, which is "
            f"exact only below {limit}, so it may have been rounded. pandas turns integers with a "
            "null into floats: load the column as 'Int64', or with dtype_backend='pyarrow'. "
            f"{as_numbers}."
        )
    nulls, values = np.isnan(values), values.astype(np.float64)
    return (np.where(nulls, missing(column), values) if nulls.any() else values).astype(np.int64)


def _seconds(times: pa.ChunkedArray) -> pa.ChunkedArray:
    """One unit for all, since the stored one changes with the writer and with pandas's version."""
    if pa.types.is_date(times.type):
        times = times.cast(pa.timestamp("ms"))
    ticks = times.cast(pa.int32() if times.type.bit_width == 32 else pa.int64()).cast(pa.int64())
    per_second = _TICKS_PER_SECOND[times.type.unit]
    whole = pc.divide(ticks, per_second)  # apart, since nanoseconds pass float64's exact range
    rest = pc.subtract(ticks, pc.multiply(whole, per_second))
    return pc.add(whole, pc.divide(rest, float(per_second)))


def _parsed(column: Column, cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """The numbers that the cells spell."""
    cells = pc.ascii_trim_whitespace(cells.cast(pa.large_string()))
    cells = pc.if_else(pc.is_in(cells, _NULL_SPELLINGS), None, cells)
    if column.dtype.is_floating:
        kinds = [pa.float64(), pa.bool_(), *_TIMES]
    else:
        kinds = [pa.int64(), pa.uint64(), pa.bool_()]
        # pandas writes 7.0 in a column of integers that has a null. Longer ones may be rounded.
        if pc.any(pc.ends_with(cells, ".0")).as_py():
            cells = pc.replace_substring_regex(cells, r"^(-?\d{1,15})\.0$", r"\1")
    errors = []
    for kind in kinds:
        try:
            return cells.cast(kind)
        except pa.ArrowInvalid as error:
            errors.append(error)
    raise ValueError(
        f"Column '{column.name}' is read as {column.dtype.name}, but a cell holds something else "
        f"({errors[0]}). Correct the cell, ask for another type in inputs or dtypes, or pass "
        "list_sep if the cells are lists."
    )
