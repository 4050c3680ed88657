"""Reads a Parquet file in parts of bounded size, however large its row groups and values are."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tf_embag.data.contents import (
    LISTS,
    Contents,
    Leaf,
    Nested,
    column_names,
    index_values,
    is_string,
    leaves,
    range_index,
    unnest,
)
from tf_embag.data.values import Column

_MEGABYTE = 2**20
_OPTIONS = {
    # Without a buffer, Arrow reads a column's whole chunk, and a file may be one row group.
    "buffer_size": 64 * 2**10,
    "pre_buffer": False,
    "page_checksum_verification": True,
    # Spark's timestamps. In Arrow's default, nanoseconds, those after the year 2262 wrap around.
    "coerce_int96_timestamp_unit": "us",
}
_COLUMNS_AT_ONCE = 32


class ParquetFile:
    """A file is read in pieces, each of which is a run of row groups."""

    def __init__(self, path: str, most_pieces: int, like: ParquetFile | None) -> None:
        self.path = path
        with pq.ParquetFile(path, **_OPTIONS) as opened:
            schema, footer = opened.schema_arrow, opened.metadata
        self.footer: pq.FileMetaData | None = footer  # may be dropped, to be read again
        self.rows: int = footer.num_rows
        self._index = range_index(schema)
        # Files of one schema share its description.
        same = like is not None and like._schema == schema
        self._schema: pa.Schema = like._schema if like and same else schema
        self._leaves: dict[str, Leaf] = like._leaves if like and same else _leaves(schema, path)
        counts = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        self._starts = [0, *itertools.accumulate(counts)]
        step = max(1, -(-len(counts) // most_pieces))
        self._pieces = [range(g, min(g + step, len(counts))) for g in range(0, len(counts), step)]
        self.piece_sizes = [self._starts[p.stop] - self._starts[p.start] for p in self._pieces]

    def columns(self) -> dict[str, tuple[Contents, Any]]:
        index = dict.fromkeys(self._index, (Contents("int64"), pa.int64()))
        return index | {name: (leaf.contents, leaf.type) for name, leaf in self._leaves.items()}

    def reader_bytes(self, columns: Sequence[Column]) -> int:
        """About how much memory it takes to read a piece."""
        footer = self._footer()
        group = max(map(footer.row_group, range(footer.num_row_groups)), key=lambda g: g.num_rows)
        chunks = list(map(group.column, _chunk_numbers(footer, self._stored(columns))))
        size = sum(map(_decoded_bytes, chunks))
        return min(size, sum(map(_open_bytes, chunks))) + 4 * min(size, _part_bytes(len(chunks)))

    def read(
        self, piece: int, share: tuple[Fraction, Fraction], columns: Sequence[Column]
    ) -> Iterator[tuple[int, dict[str, Nested]]]:
        """Each part's number of rows, and those of the columns that the file has."""
        groups = self._pieces[piece]
        start, stop = (self._starts[groups.start] + int(f * self.piece_sizes[piece]) for f in share)
        used = [self._leaves[one.name] for one in columns if one.name in self._leaves]
        index = [one.name for one in columns if one.name in self._index]
        for table in self._tables(groups, start, stop, self._stored(columns)):
            stored = dict(zip(table.column_names, table.columns, strict=True))
            part = {leaf.name: unnest(stored[leaf.column], leaf.fields) for leaf in used}
            for name in index:
                values = index_values(name, self._index[name], self.rows, start, start + len(table))
                part[name] = Nested([], values)
            start += len(table)
            yield len(table), part

    def _stored(self, columns: Sequence[Column]) -> list[str]:
        used = (self._leaves[one.name].column for one in columns if one.name in self._leaves)
        # Arrow needs a column to count the rows by.
        return list(dict.fromkeys(used)) or self._schema.names[:1]

    def _footer(self) -> pq.FileMetaData:
        return self.footer or pq.read_metadata(self.path)

    def _tables(self, groups: range, start: int, stop: int, names: list[str]) -> Iterator[pa.Table]:
        footer = self._footer()
        numbers = _chunk_numbers(footer, names)
        limit = _part_bytes(len(numbers))

        def batches(file: pa.NativeFile) -> Iterator[tuple[pa.RecordBatch, int]]:
            for group in groups:
                row = self._starts[group]
                if row >= stop or self._starts[group + 1] <= max(row, start):
                    continue
                for batch in _batches(file, footer, group, names, numbers, limit):
                    first, row = row, row + len(batch)
                    if row > start:
                        yield from _bounded(batch[max(0, start - first) : stop - first], limit)
                    if row >= stop:
                        break

        with pa.OSFile(self.path) as file:
            yield from _combined(batches(file), limit // 2)


def _leaves(schema: pa.Schema, path: str) -> dict[str, Leaf]:
    names = set(column_names(schema.names, f"'{path}'"))
    found = [one for f in schema if f.name in names for one in leaves(f.name, f.type)]
    return dict(zip(column_names([one.name for one in found], f"'{path}'"), found, strict=True))


def _part_bytes(chunks: int) -> int:
    """A part costs some Python for each column, which this many decoded bytes make small."""
    return max(4 * _MEGABYTE, min(chunks * 2**18, 16 * _MEGABYTE), chunks * 2**14)


def _chunk_numbers(footer: pq.FileMetaData, names: list[str]) -> list[int]:
    """Which of a row group's chunks belong to the columns, by paths like 'items.list.element'."""
    wanted, schema = set(names), footer.schema
    return [
        number
        for number in range(footer.num_columns)
        if wanted.intersection(
            itertools.accumulate(schema.column(number).path.split("."), "{}.{}".format)
        )
    ]


def _open_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    """Arrow holds a buffer, a page and a dictionary. Writers keep the last two to 1 MB each."""
    return 64 * 2**10 + 3 * min(chunk.total_uncompressed_size, _MEGABYTE)


def _decoded_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    is_text = chunk.physical_type.endswith("BYTE_ARRAY")
    return 8 * chunk.num_values + is_text * chunk.total_uncompressed_size


def _batches(
    file: pa.NativeFile,
    footer: pq.FileMetaData,
    group: int,
    names: list[str],
    numbers: list[int],
    limit: int,
) -> Iterator[pa.RecordBatch]:
    described = footer.row_group(group)
    chunks = list(map(described.column, numbers))
    # A footer doesn't tell how long repeated strings are in all. They stay codes until we know.
    coded = [
        one.path_in_schema
        for one in chunks
        if one.physical_type == "BYTE_ARRAY"
        and one.has_dictionary_page
        and one.total_uncompressed_size < 2 * _MEGABYTE + 3 * one.num_values
    ]
    opened = pq.ParquetFile(file, metadata=footer, read_dictionary=coded, **_OPTIONS)
    size = sum(map(_decoded_bytes, chunks))
    if size > sum(map(_open_bytes, chunks)):
        rows = limit * described.num_rows // size
        return opened.iter_batches(min(max(1, rows), 2**16), [group], names)
    # Here the whole group takes less memory than an open page of every column would.
    columns: dict[str, pa.ChunkedArray] = {}
    for start in range(0, len(names), _COLUMNS_AT_ONCE):
        band = names[start : start + _COLUMNS_AT_ONCE]
        table = opened.read_row_group(group, band, use_threads=size > _MEGABYTE)
        columns |= dict(zip(table.column_names, table.columns, strict=True))
    return iter(pa.table(columns).to_batches())


def _bounded(batch: pa.RecordBatch, limit: int) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Slices that stay near the limit when their codes become strings, with their sizes."""
    size = sum(map(_expanded_bytes, batch.columns))
    if size <= 2 * limit or len(batch) == 1:
        yield batch, size
        return
    step = max(1, len(batch) * limit // size)
    for start in range(0, len(batch), step):
        yield from _bounded(batch[start : start + step], limit)


def _expanded_bytes(array: pa.Array) -> int:
    kind = array.type
    if isinstance(kind, pa.DictionaryType) and is_string(kind.value_type):
        lengths = pc.binary_length(array.dictionary)
        if (longest := pc.max(lengths).as_py() or 0) <= 16:  # near enough, and much quicker
            return (8 + longest) * len(array)
        return 8 * len(array) + (pc.sum(lengths.take(array.indices)).as_py() or 0)
    if isinstance(kind, pa.StructType):
        return sum(map(_expanded_bytes, array.flatten()))
    if isinstance(kind, LISTS) and not pa.types.is_primitive(kind.value_type):
        is_map = pa.types.is_map(kind)  # beside a field that is read
        return array.nbytes if is_map else 4 * len(array) + _expanded_bytes(array.flatten())
    return array.nbytes


def _combined(batches: Iterable[tuple[pa.RecordBatch, int]], least: int) -> Iterator[pa.Table]:
    """Joins small batches, as small row groups give."""
    held: list[pa.RecordBatch] = []
    total = 0
    for batch, size in batches:
        if held and batch.schema != held[0].schema:
            yield pa.Table.from_batches(held)
            held, total = [], 0
        held.append(batch)
        total += size
        if total >= least:
            yield pa.Table.from_batches(held)
            held, total = [], 0
    if held:
        yield pa.Table.from_batches(held)
