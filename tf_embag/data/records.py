"""Rows as records: all the columns of a row in adjacent bytes, as cc/core/records.h describes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tf_embag.backends import library
from tf_embag.data.columns import Converted, as_keys, converted
from tf_embag.data.contents import Nested
from tf_embag.data.outputs import Output


@dataclass(frozen=True)
class Records:
    data: np.ndarray  # of bytes
    offsets: np.ndarray  # at which each record starts and ends

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return int(self.offsets[-1] - self.offsets[0])

    def slice(self, start: int, stop: int) -> Records:
        return Records(self.data, self.offsets[start : stop + 1])

    def take(self, rows: np.ndarray, native: bool) -> Records:
        if not native:
            buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
            taken = pa.Array.from_buffers(pa.large_binary(), len(self), buffers).take(rows)
            _, bounds, text = taken.buffers()
            return Records(np.frombuffer(text, "u1"), np.frombuffer(bounds, "i8", len(rows) + 1))
        # Arrow's `take` does not prefetch, and so waits for memory at every row.
        rows = np.ascontiguousarray(rows, np.int64)
        offsets = np.append(0, np.cumsum(self.offsets[rows + 1] - self.offsets[rows]))
        data = new_bytes(offsets[-1])
        _library().embag_take_records(
            self.data.ctypes,
            self.offsets.ctypes,
            rows.ctypes,
            ctypes.c_int64(len(rows)),
            data.ctypes,
        )
        return Records(data, offsets)


def new_bytes(count: int) -> np.ndarray:
    """From Arrow, which reuses its pages, and aligns them so that TensorFlow needs no copy."""
    return np.frombuffer(pa.allocate_buffer(count), np.uint8)


class _Part(NamedTuple):
    """An array of which every record takes a stretch."""

    items: np.ndarray
    bounds: np.ndarray | None  # of each row's items; None if every row has one
    item_bytes: int


def write_records(
    outputs: Sequence[Output], rows: int, read: Callable[[str], Nested], native: bool
) -> Records:
    """The records of the columns that `read` gives by name."""
    parts = []
    for output in outputs:
        by_column = []
        for column in output.columns:
            own = converted(column, read(column.name))
            own = own if column.dtype == output.dtype else as_keys(own)
            by_column.append(_parts(own, output.repeats // len(output.columns)))
        # A joined batch is read as one column, so the lengths of all its columns come first.
        if output.repeats:
            parts += [part for level in zip(*by_column, strict=True) for part in level]
    return (_write_natively if native else _write_portably)(parts, rows)


def _parts(column: Converted, repeats: int) -> Iterator[_Part]:
    bounds = None
    for splits in column.splits:
        lengths = np.subtract(splits[1:], splits[:-1], dtype=np.uint32, casting="unsafe")
        yield _Part(lengths, bounds, 4 * repeats)
        bounds = np.ascontiguousarray(splits[::repeats] if bounds is None else splits[bounds])
        repeats = 1
    yield _Part(np.ascontiguousarray(column.values), bounds, column.values.itemsize * repeats)


def _write_natively(parts: list[_Part], rows: int) -> Records:
    described = np.array(
        [
            (items.ctypes.data, 0 if bounds is None else bounds.ctypes.data, item_bytes)
            for items, bounds, item_bytes in parts
        ],
        np.uint64,
    )
    offsets = np.empty(rows + 1, np.int64)
    arguments = described.ctypes, ctypes.c_int64(len(parts)), ctypes.c_int64(rows), offsets.ctypes
    _library().embag_measure_records(*arguments)
    data = new_bytes(offsets[-1])
    _library().embag_write_records(*arguments, data.ctypes)
    return Records(data, offsets)


def _write_portably(parts: list[_Part], rows: int) -> Records:
    def byte_bounds(part: _Part) -> np.ndarray:
        return (np.arange(rows + 1) if part.bounds is None else part.bounds) * part.item_bytes

    offsets = sum(map(byte_bounds, parts), np.zeros(rows + 1, np.int64))
    data, cursors = np.empty(offsets[-1], np.uint8), offsets[:-1].copy()
    for part in parts:
        bounds = byte_bounds(part)
        sizes = np.diff(bounds)
        places = np.repeat(cursors - bounds[:-1], sizes) + np.arange(bounds[-1])
        data[places] = part.items.view(np.uint8)
        cursors += sizes
    return Records(data, offsets)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(library.PATH))
