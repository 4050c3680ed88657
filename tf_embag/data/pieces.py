"""The pieces in which files are read, and their division among buffers and workers."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pyarrow as pa

from tf_embag.data.contents import Nested
from tf_embag.data.delimited import DelimitedFile
from tf_embag.data.discovery import Partition
from tf_embag.data.outputs import Output
from tf_embag.data.parquet import ParquetFile
from tf_embag.data.records import Records, write_records


@dataclass(frozen=True, eq=False)
class OpenedFile:
    reader: ParquetFile | DelimitedFile
    partition: Partition
    version: tuple[int, int]  # its size, and when it was changed


@dataclass(frozen=True, slots=True)
class Piece:
    """A stretch of a file that can be read without the rest."""

    file: OpenedFile
    number: int
    share: tuple[Fraction, Fraction] = (Fraction(0), Fraction(1))  # of its rows

    @property
    def size(self) -> int:
        """In rows for Parquet, and in bytes for text."""
        whole = self.file.reader.piece_sizes[self.number]
        return int(self.share[1] * whole) - int(self.share[0] * whole)


def read_piece(piece: Piece, outputs: Sequence[Output], native: bool) -> Iterator[Records]:
    reader, partition = piece.file.reader, piece.file.partition
    columns = [column for output in outputs for column in output.columns]
    with naming_file(reader.path, isinstance(reader, DelimitedFile)):
        if version_of(reader.path) != piece.file.version:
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


def version_of(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def naming_file(path: str, is_text: bool) -> Iterator[None]:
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
