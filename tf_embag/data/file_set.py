"""Many files as one table, which is read in pieces."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pyarrow as pa

from tf_embag.data import delimited
from tf_embag.data.contents import Contents, Nested
from tf_embag.data.delimited import DelimitedFile
from tf_embag.data.discovery import Partition, find
from tf_embag.data.outputs import Output, Stored
from tf_embag.data.parquet import ParquetFile
from tf_embag.data.records import Records, write_records

# A parsed footer takes about ten times its stored size. One that is not kept is parsed again for
# each piece of its file, so a file among many has few pieces.
_KEPT_FOOTER_BYTES = 4 * 2**20
_PARQUET_PIECES, _FEWEST_PIECES_OF_A_FILE = 512, 16


@dataclass(frozen=True, eq=False)
class _File:
    reader: ParquetFile | DelimitedFile
    partition: Partition
    version: tuple[int, int]  # its size, and when it was changed


@dataclass(frozen=True, slots=True)
class Piece:
    """A stretch of a file that can be read without the rest."""

    file: _File
    number: int
    share: tuple[Fraction, Fraction] = (Fraction(0), Fraction(1))  # of its rows

    @property
    def size(self) -> int:
        """In rows for Parquet, and in bytes for text."""
        whole = self.file.reader.piece_sizes[self.number]
        return int(self.share[1] * whole) - int(self.share[0] * whole)


class FileSet:
    def __init__(self, paths: Sequence[str], sep: str | None, names: list[str] | None) -> None:
        found = [file for path in paths for file in find(path)]
        most_pieces = max(_FEWEST_PIECES_OF_A_FILE, _PARQUET_PIECES // len(found))
        self._files: list[_File] = []
        self._stored: dict[str, Stored] = {}
        earlier, footer_bytes = None, 0
        for path, partition in found:
            reader: ParquetFile | DelimitedFile
            with _reading(path, is_text := _is_text(path, sep, names)):
                version = _version(path)
                if is_text:
                    reader = DelimitedFile(path, sep, names)
                else:
                    reader = earlier = ParquetFile(path, most_pieces, earlier)
                    if footer_bytes > _KEPT_FOOTER_BYTES:
                        reader.footer = None
                    footer_bytes += reader.footer.serialized_size if reader.footer else 0
            columns = reader.columns()
            # Polars also keeps a partition's column in the files, where it has its type.
            partition = {key: value for key, value in partition.items() if key not in columns}
            self._files.append(_File(reader, partition, version))
            for name, (contents, kind) in columns.items():
                if contents not in self._stored.setdefault(name, {}):
                    self._stored[name][contents] = f"{kind} in '{path}'"
            for name in partition:
                self._stored.setdefault(name, {}).setdefault(Contents("text"), f"text in '{path}'")
        self._texts = [f.reader for f in self._files if isinstance(f.reader, DelimitedFile)]
        self._uninferred = iter(self._texts)
        self._inferred: dict[str, Stored] = {}
        self.counts_rows = not self._texts
        self.sizes = [file.version[0] for file in self._files]

    def names(self) -> list[str]:
        return list(self._stored)

    def has(self, name: str) -> bool:
        return name in self._stored

    def stored(self, name: str, infer: bool) -> Stored:
        stored = self._stored[name]
        if not infer or Contents("text") not in stored:
            return stored
        stored = {one: place for one, place in stored.items() if one.kind != "text"}
        for file in self._files:
            if (value := file.partition.get(name)) is not None:
                kind = "int64" if re.fullmatch(r"-?[0-9]+", value) else "string"
                stored.setdefault(Contents(kind), f"{kind} in '{file.reader.path}'")
        in_folders_alone = all(name in file.partition for file in self._files)
        return stored | ({} if in_folders_alone else self._infer(name)) or {
            Contents("null"): "null"
        }

    def absence(self) -> str:
        if not self._texts:
            return ""
        return f" The columns are those of '{self._texts[0].path}'. {delimited.ADVICE}"

    def check_headers(self, outputs: Sequence[Output]) -> None:
        """Parquet files may lack a column. In a text file, the cause is more likely its header."""
        names = {column.name for output in outputs for column in output.columns}
        for file in self._files:
            if isinstance(file.reader, DelimitedFile) and (
                absent := names - file.reader.columns().keys() - file.partition.keys()
            ):
                raise ValueError(
                    f"'{file.reader.path}' has no column '{min(absent)}'. {delimited.ADVICE}"
                )

    def pieces(self) -> list[Piece]:
        return [
            Piece(file, number)
            for file in self._files
            for number, size in enumerate(file.reader.piece_sizes)
            if size
        ]

    def _infer(self, name: str) -> Stored:
        """From the first text file in whose first rows the column has a value."""
        while name not in self._inferred and (reader := next(self._uninferred, None)):
            with _reading(reader.path, is_text=True):
                for column, (contents, kind) in reader.inferred().items():
                    if contents.kind != "null":
                        self._inferred.setdefault(column, {contents: f"{kind} in '{reader.path}'"})
        return self._inferred.get(name, {})


def read_piece(piece: Piece, outputs: Sequence[Output], native: bool) -> Iterator[Records]:
    reader, partition = piece.file.reader, piece.file.partition
    columns = [column for output in outputs for column in output.columns]
    with _reading(reader.path, isinstance(reader, DelimitedFile)):
        if _version(reader.path) != piece.file.version:
            raise ValueError("It has changed since the dataset was made. Make the dataset again.")
        for rows, part in reader.read(piece.number, piece.share, columns):
            for name in {column.name for column in columns} - part.keys():
                kind = pa.string() if name in partition else pa.null()
                values = pa.repeat(pa.scalar(partition.get(name), kind), rows)
                part[name] = Nested([], pa.chunked_array([values]))
            records = write_records(outputs, rows, part.__getitem__, native)
            part.clear()  # or its memory would be held until the next part is asked for
            if rows:
                yield records


def reader_bytes(pieces: Sequence[Piece], outputs: Sequence[Output]) -> int:
    """About how much memory it takes to read the largest piece."""
    if not pieces:
        return 0
    reader = max(pieces, key=lambda piece: piece.size).file.reader
    return reader.reader_bytes([column for output in outputs for column in output.columns])


def spread_order(count: int, stretches: int, random: np.random.Generator) -> np.ndarray:
    """A random order in which neighbours come from all of that many stretches of the data."""
    turns = [
        (random.permutation(len(stretch)) + random.random(len(stretch))) / max(1, len(stretch))
        for stretch in np.array_split(np.arange(count), stretches)
    ]
    return np.argsort(np.concatenate(turns), kind="stable")


def share_of(pieces: list[Piece], index: int, count: int) -> list[Piece]:
    """One of `count` equal shares. At most two of its pieces are also read for another share."""
    # From all over the data, by a rule that is the same for every worker and version of NumPy.
    order = sorted(range(len(pieces)), key=lambda number: number * 0x9E3779B9 % 2**32)
    total = sum(piece.size for piece in pieces)
    first, last = total * index // count, total * (index + 1) // count
    shared, start = {}, 0
    for number in order:
        piece, size = pieces[number], pieces[number].size
        low, high = max(0, first - start), min(size, last - start)
        if low < high:
            share = Fraction(low, size), Fraction(high, size)
            shared[number] = Piece(piece.file, piece.number, share)
        start += size
    return [shared[number] for number in sorted(shared)]


def _is_text(path: str, sep: str | None, names: list[str] | None) -> bool:
    suffix, compression = delimited.suffixes(path)
    if suffix in (".parquet", ".parq", ".pq"):
        return False
    return bool(sep or names or compression) or suffix in (*delimited.SEPARATORS, ".txt")


def _version(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _reading(path: str, is_text: bool) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        advice = (
            "A text file must be UTF-8, and a compressed one whole."
            if is_text
            else "If it is text, name it .csv or .tsv, or pass sep."
        )
        raise ValueError(
            f"'{path}' cannot be read as {'text' if is_text else 'Parquet'}: {error}\n{advice}"
        ) from None
    except ValueError as error:
        raise ValueError(f"In '{path}': {error}") from None
