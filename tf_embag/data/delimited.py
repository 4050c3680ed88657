"""Reads a CSV or TSV file in blocks of whole rows, each of which Arrow parses."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
from pyarrow import csv

from tf_embag.data.contents import Contents, Nested, column_names, leaves
from tf_embag.data.values import Column

BLOCK_BYTES = 4 * 2**20
LONGEST_ROW_BYTES = 2**20

SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
ADVICE = (
    "The first line must name the columns, with no title above it; for a file without a header, "
    "pass names. If another character separates the cells, pass sep."
)

_QUOTE_ADVICE = (
    "If the file does not quote its cells, pass quotes=False. Otherwise, write such a cell within "
    'quotes, and its own quotes twice, as in """a".'
)

_LINE_END = re.compile(rb"[\r\n]")
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class TextFormat(NamedTuple):
    """The arguments of `dataset` that describe text files."""

    sep: str | None
    names: list[str] | None
    quotes: bool


def suffixes(path: str) -> tuple[str, str | None]:
    """The suffix of the file's format, and its compression."""
    stem, last = os.path.splitext(path.lower())
    return (os.path.splitext(stem)[1], COMPRESSIONS[last]) if last in COMPRESSIONS else (last, None)


class DelimitedFile:
    """A plain file's pieces are its blocks. A compressed one cannot seek, so it is one piece."""

    rows = None

    def __init__(self, path: str, text_format: TextFormat) -> None:
        sep, names, quotes = text_format
        self._quote = '"' if quotes else False
        suffix, self._compression = suffixes(path)
        if sep is None and suffix not in SEPARATORS:
            raise ValueError("Its suffix is not .csv or .tsv, so pass sep to give the separator.")
        self.path, self._sep, self._typed = path, sep or SEPARATORS[suffix], True
        size = os.path.getsize(path)
        step = max(1, size) if self._compression else BLOCK_BYTES
        self.piece_sizes = [min(step, size - start) for start in range(0, size, step)]
        first = self._first_row()
        if first is None and names is None:
            raise ValueError("It is empty, and has not even a header. Remove it, or pass names.")
        self._has_header = first is not None and (names is None or first == names)
        self._cells = names or first or []
        if names is None and sep is None and re.search(r"[,;\t|]", self._only_name()):
            raise ValueError(f"It has the single column {self._only_name()!r}. {ADVICE}")
        # pandas writes its index under an empty name.
        self._names = column_names([name for name in self._cells if name], "it")

    def columns(self) -> dict[str, tuple[Contents, Any]]:
        return dict.fromkeys(self._names, (Contents("text"), "text"))

    def inferred(self) -> dict[str, tuple[Contents, Any]]:
        """The types that Arrow infers from the first megabyte."""
        block = next(self._blocks(0, LONGEST_ROW_BYTES), b"")
        table = self._parse(block, self._has_header, csv.ConvertOptions())
        for number, (name, cells) in enumerate(zip(self._cells, table.columns, strict=True)):
            if number and not name and cells.null_count < len(cells):
                raise ValueError(f"Its column {number + 1} has no name. {ADVICE}")
        kinds = {f.name: pa.string() if pa.types.is_time(f.type) else f.type for f in table.schema}
        for name in self._names:
            # Arrow takes integers from 2**63 on, such as hashes, for floats, which rounds them.
            if kinds[name] == pa.float64() and (pc.max(table[name]).as_py() or 0) >= 2**63:
                hashes = csv.ConvertOptions(column_types={name: "uint64"}, include_columns=[name])
                with contextlib.suppress(pa.ArrowInvalid):
                    kinds[name] = self._parse(block, self._has_header, hashes)[name].type
        return {
            name: (next(leaves(name, kinds[name])).contents, kinds[name]) for name in self._names
        }

    def reader_bytes(self, columns: Sequence[Column]) -> int:
        return 6 * BLOCK_BYTES

    def read(
        self, piece: int, share: tuple[Fraction, Fraction], columns: Sequence[Column]
    ) -> Iterator[tuple[int, dict[str, Nested]]]:
        """Each part's number of rows, and those of the columns that the file has."""
        own = set(self._names)
        columns = [column for column in columns if column.name in own]
        for number, block in enumerate(self._blocks(piece, BLOCK_BYTES), piece):
            table = self._table(block, self._has_header and not number, columns)
            start, stop = (int(fraction * len(table)) for fraction in share)
            table = table[start:stop]
            part = dict(zip(table.column_names, table.columns, strict=True))
            for column in columns:
                cells = part[column.name]
                if column.null_error and cells.type == pa.string():
                    part[column.name] = pc.if_else(pc.equal(cells, ""), None, cells)
            yield len(table), {name: Nested([], cells) for name, cells in part.items()}

    def _only_name(self) -> str:
        return self._cells[0] if len(self._cells) == 1 else ""

    def _open(self) -> pa.NativeFile:
        return pa.input_stream(self.path, self._compression)

    def _first_row(self) -> list[str] | None:
        with self._open() as stream:
            start = stream.read(LONGEST_ROW_BYTES)
        if start.removeprefix(_BYTE_ORDER_MARK).strip() == b"":
            return None
        try:
            # Arrow needs a row to skip after the names.
            reading = csv.ReadOptions(
                use_threads=False, block_size=len(start) + 8, skip_rows_after_names=2**30
            )
            parsing = csv.ParseOptions(delimiter=self._sep, quote_char=self._quote)
            return csv.read_csv(pa.py_buffer(start + b"\n-\n"), reading, parsing).column_names
        except UnicodeDecodeError:
            raise ValueError("It is not UTF-8 text. Save it again as UTF-8.") from None

    def _blocks(self, piece: int, size: int) -> Iterator[bytes]:
        """The piece's blocks. Each ends at a row that starts after `size` bytes."""
        with self._open() as stream:
            if not self._compression:

                def row_after(place: int) -> int:
                    place = min(place, stream.size())
                    return place + self._row_start(stream.read_at(LONGEST_ROW_BYTES, place))

                start = row_after(piece * size) if piece else 0
                yield stream.read_at(row_after((piece + 1) * size) - start, start)
                return
            rest = b""
            while data := rest + stream.read(size + LONGEST_ROW_BYTES - len(rest)):
                end = size + self._row_start(data[size:])
                rest = data[end:]
                yield data[:end]

    def _row_start(self, window: bytes) -> int:
        return _row_start(window if self._quote else window.replace(b'"', b" "), self._sep)

    def _table(self, block: bytes, has_header: bool, columns: Sequence[Column]) -> pa.Table:
        as_text = {column.name: pa.string() for column in columns}
        # Arrow reads every column if it is given none.
        converting = csv.ConvertOptions(include_columns=list(as_text) or self._names[:1])
        converting.check_utf8 = not block.isascii()
        if self._typed:
            converting.column_types = _parsed_types(columns)
            with contextlib.suppress(pa.ArrowInvalid):
                return self._parse(block, has_header, converting)
            self._typed = False  # values.py reads more spellings, and names the column in an error
        converting.column_types = as_text
        return self._parse(block, has_header, converting)

    def _parse(self, block: bytes, has_header: bool, converting: csv.ConvertOptions) -> pa.Table:
        if self._quote and b'"' in block:
            _check_quotes(block.removeprefix(_BYTE_ORDER_MARK), self._sep)
        invalid = []

        def on_invalid(row: csv.InvalidRow) -> str:
            if not row.text.strip(" "):
                return "skip"
            invalid.append(row)
            return "error"

        text = pa.py_buffer(block + b"\n")
        reading = csv.ReadOptions(
            use_threads=False,
            block_size=len(text),
            column_names=None if has_header else self._cells,
        )
        parsing = csv.ParseOptions(
            delimiter=self._sep,
            quote_char=self._quote,
            newlines_in_values=True,
            invalid_row_handler=on_invalid,
        )
        try:
            return csv.read_csv(text, reading, parsing, converting)
        except pa.ArrowInvalid:
            if not invalid:
                raise
        row = invalid[-1]
        raise ValueError(
            f"A row has {row.actual_columns} cells, but there are {row.expected_columns} "
            f"columns: {row.text[:200]!r}. {ADVICE}"
        )


def _check_quotes(block: bytes, sep: str) -> None:
    """Arrow lets a stray quote take in all the rows up to the next one, or to the end."""
    ends = rf"\x{ord(sep):02x}\r\n"
    cell = rf'(?:"[^"]*(?:""[^"]*)*" *|[^"{ends}][^{ends}]*)?'
    cells = rf"^(?:{cell}[{ends}])*"
    text = pa.array([block + b"\n"], pa.large_binary())
    if not pc.match_substring_regex(text, f"{cells}$")[0].as_py():
        rest = pc.replace_substring_regex(text, cells, "", max_replacements=1)[0].as_py()
        shown = rest[:100].splitlines()[0].decode(errors="replace")
        raise ValueError(
            'A cell starts with a quote (") that is never closed, or is closed before the cell '
            f"ends: {shown!r}. {_QUOTE_ADVICE}"
        )


def _parsed_types(columns: Sequence[Column]) -> dict[str, pa.DataType]:
    types: dict[str, pa.DataType] = {}
    for column in columns:
        if column.list_sep or column.dtype == tf.string:
            kind = pa.string()
        else:
            kind = pa.float64() if column.dtype.is_floating else pa.int64()
        types[column.name] = kind if types.get(column.name, kind) == kind else pa.string()
    return types


def _row_start(window: bytes, sep: str) -> int:
    """Where a row starts within some bytes from the middle of a file.

    A line may also start within a quoted cell. It doesn't if no quote follows, nor if the next one
    opens a cell, which shows in what comes after it. A wrong cut would leave a quote open, which
    `_parse` refuses.
    """
    if len(window) < LONGEST_ROW_BYTES:
        return len(window)
    last_quote = window.rfind(b'"')
    opening = rf'[\r\n][^"\r\n]*+(?:""[^"\r\n]*+)*+"[^"\r\n{re.escape(sep)}]'.encode()
    found = last_quote >= 0 and re.search(opening, window)
    found = found or _LINE_END.search(window, last_quote + 1) or _LINE_END.search(window)
    if not found:
        raise ValueError(f"It has a line of more than {LONGEST_ROW_BYTES:,} bytes. Use Parquet.")
    return found.start() + 1
