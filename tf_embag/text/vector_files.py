"""Reads the records of a file of word vectors, as text or in word2vec's binary layout."""

import array
import bz2
import codecs
import contextlib
import csv
import dataclasses
import gzip
import io
import itertools
import lzma
import math
import os
import re
import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import keras

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive. Unpack it first",
    b"\xba\x16\x4f\x2f": "a whole fastText model. Read the .vec file that goes with it",
}
_HEADER = re.compile(rb"(\d+) +(\d+) *\r?\n")
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ufffd]")
_SHORTEST_SAMPLE = 64  # The bytes of one or two floats are often text by chance.
# No token is this long, so a file that is not word2vec's fails before it fills the memory.
_LONGEST_TOKEN = 1 << 16
_BLOCK = 1 << 20
_RECORDS_PER_UPDATE = 1000
# Numbers that are unlikely to be part of a token, unlike those in "route 66" and "web 2.0".
_LIKE_A_VALUE = re.compile(rb"^[-+]|^0?\.|\.\d{3}|\d[eE]")

# A token, in which bytes that could not be decoded are surrogate escapes, and its vector.
Record = tuple[str, "array.array[float]"]


@dataclasses.dataclass
class Position:
    """What a reader has learned of the file, and how far it is."""

    unit: str = "line"
    number: int = 0
    promised: int | None = None
    header_line: int = 1


def records(
    path: str | os.PathLike[str], at: Position, binary: bool | None, encoding: str, verbose: bool
) -> Generator[Record, None, None]:
    """Yields the file's records, and keeps `at` on the record that it yields or fails on."""
    with open(path, "rb") as file, contextlib.ExitStack() as stack:
        size = os.fstat(file.fileno()).st_size
        progress = keras.utils.Progbar(size, verbose=int(verbose and size > 0), unit_name="byte")
        suffix = os.path.splitext(path)[1].lower()
        opener = _OPENERS.get(suffix, contextlib.nullcontext)
        stream = io.BufferedReader(stack.enter_context(opener(file)), _BLOCK)
        try:
            for magic, what in _OTHER_FORMATS.items():
                if stream.peek().startswith(magic):
                    raise ValueError(f"this is {what}.")
            if binary is None:
                binary = _looks_binary(stream.peek())
            read = _binary_records if binary else _text_records
            for count, record in enumerate(read(stream, at, encoding), 1):
                if size and count % _RECORDS_PER_UPDATE == 0:
                    progress.update(file.tell(), finalize=False)
                yield record
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if suffix not in _OPENERS:
                raise
            at.number += 1
            raise ValueError(
                f"the file is damaged or truncated, or is not a {suffix} file ({error})."
            ) from None
        except GeneratorExit:
            pass  # The caller has read all that it wants.
        if size:
            progress.update(size, finalize=True)


def _looks_binary(start: bytes) -> bool:
    """Whether a header is followed by a token, and then by bytes that are not text."""
    header = _HEADER.match(start)
    if not header:
        return False
    width, rest = int(header[2]), start[header.end() :].lstrip()
    fields = re.split(rb"[\r\n]", rest, maxsplit=1)[0].split()
    if len(fields) > width and all(map(is_number, fields[-width:])):
        return False
    sample = rest.partition(b" ")[2][: max(4 * width, _SHORTEST_SAMPLE)]
    # An incremental decoder accepts a last character that the slice has cut in two.
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return _NOT_TEXT.search(decoder.decode(sample)) is not None


def _binary_records(stream: io.BufferedReader, at: Position, encoding: str) -> Iterator[Record]:
    """After the header, each token has a space, its little-endian floats, and perhaps a newline."""
    header = _HEADER.fullmatch(stream.readline(100))
    if not header or not int(header[2]):
        raise ValueError("a binary word2vec file begins with its count and width, as in `3 300`.")
    at.unit, at.promised, size = "vector", int(header[1]), 4 * int(header[2])
    if codecs.lookup(encoding).name == "utf-8-sig":
        encoding = "utf-8"  # Only a file begins with a byte order mark. In a token, it is text.
    block, start = b"", 0
    for at.number in itertools.count(1):
        while len(block) - start < _LONGEST_TOKEN + size and (more := stream.read(_BLOCK)):
            block, start = block[start:] + more, 0
        space = block.find(b" ", start, start + _LONGEST_TOKEN)
        if space < 0 and not block[start:].strip():
            return
        token, end = block[start:space].lstrip(b"\n"), space + 1 + size
        if space < 0 or end > len(block) or re.search(rb"[\x00\n]", token):
            raise ValueError(
                f"expected a token and {size // 4} binary floats, as the header says. The file is "
                "damaged or truncated."
            )
        vector = array.array("f", block[space + 1 : end])
        if sys.byteorder == "big":
            vector.byteswap()
        if not math.isfinite(sum(vector)):
            raise ValueError(f"the vector of {_shown(token)} is not finite.")
        yield token.decode(encoding, "surrogateescape"), vector
        start = end


class _Line(NamedTuple):
    number: int
    text: str
    fields: list[bytes]


def _text_records(stream: io.BufferedReader, at: Position, encoding: str) -> Iterator[Record]:
    lines = _lines(stream, encoding)
    start = list(itertools.islice(lines, 2))
    if not start:
        return
    first, at.number = start[0], start[0].number
    width, from_pandas = len(first.fields) - 1, False
    if columns := _numbered_columns(*start):
        width, from_pandas, start = columns, True, start[1:]
    elif width == 1 and all(field.isdigit() for field in first.fields):
        at.promised, width = map(int, first.fields)
        at.header_line, start = first.number, start[1:]
    has_header = from_pandas or at.promised is not None
    for at.number, text, fields in itertools.chain(start, lines):
        try:
            token, vector = _parse(fields, width, first.number, has_header)
        except ValueError:
            text.encode()  # Bytes that are not text are the likelier cause.
            raise
        if from_pandas and token.startswith('"'):
            token = next(csv.reader([token]))[0]
        yield token, vector


def _lines(stream: io.BufferedReader, encoding: str) -> Iterator[_Line]:
    # Undecodable bytes are let through, to be judged where their line is known.
    for number, text in enumerate(io.TextIOWrapper(stream, encoding, "surrogateescape"), 1):
        # Bytes split at ASCII white space alone: published tokens hold other kinds.
        if fields := text.encode(errors="surrogateescape").split():
            yield _Line(number, text, fields)


def _numbered_columns(first: _Line, second: _Line | None = None) -> int:
    """The width if the first line is a header that pandas wrote, as in `word 0 1 2`, or else 0."""
    fields, numbers = first.fields, [b"%d" % i for i in range(len(first.fields))]
    if fields not in (numbers, [fields[0], *numbers[:-1]]):
        return 0
    # pandas leaves the cell above an unnamed index empty.
    unnamed_index = first.text[0] in " \t"
    if unnamed_index and fields == numbers:
        return len(fields)
    width = len(fields) - 1
    if not width or second is None:
        return 0
    if unnamed_index and len(second.fields) > len(fields):
        raise ValueError("the rows begin with pandas's index. Write the file with `index=False`.")
    if width <= 2 and any(field.lstrip(b"-").isdigit() for field in second.fields[-width:]):
        raise ValueError(
            f"{first.text.strip()!r} may be a vector, or the names of the columns. Delete it if it "
            "holds names. Otherwise, put a line with the count and the width above it."
        )
    return width


def _parse(fields: list[bytes], width: int, width_line: int, has_header: bool) -> Record:
    if width == 0:
        raise ValueError("expected a token and its numbers, separated by spaces or tabs.")
    words, numbers = fields[:-width], fields[-width:]
    # A token may hold spaces. Unless a header vouches for the width, a number after its first
    # word is more likely a stray value.
    strays = [word for word in words[1:] if is_number(word)]
    if not words or (any(map(_LIKE_A_VALUE.search, strays)) if has_header else strays):
        raise ValueError(
            f"expected a token and {width} numbers, as line {width_line} says, but found "
            f"{len(fields) - 1} fields after {_shown(fields[0])}."
        )
    try:
        vector = array.array("f", map(float, numbers))
    except ValueError:
        bad = next(field for field in numbers if not is_number(field))
        hint = "" if any(map(is_number, numbers)) else " If this line is a heading, delete it."
        raise ValueError(f"{_shown(bad)} is not a number, such as -0.25.{hint}") from None
    if not math.isfinite(sum(vector)):
        bad = next(field for field, x in zip(numbers, vector, strict=True) if not math.isfinite(x))
        raise ValueError(f"{_shown(bad)} is not a finite float32.")
    return b" ".join(words).decode(errors="surrogateescape"), vector


def is_number(field: bytes | str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def _shown(field: bytes) -> str:
    return repr(field.decode(errors="replace")[:50])
