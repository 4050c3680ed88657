"""The files of a change log: ZIP archives of NumPy arrays and a JSON header.

docs/retraining.md describes the format. Every member has a checksum, and a file gets its name
only once it is complete.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import uuid
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

FORMAT, VERSION = "tf_embag.changes", 1
_HEADER = "header.json"
_FIELDS = {"log", "id", "previous", "number", "full", "tables", "layers"}
_NAME = re.compile(r"(\d{10,})\.(full|changes)\.npz")
_UNFINISHED = ".unfinished-"
_BFLOAT16 = np.dtype(tf.bfloat16.as_numpy_dtype)
# zipfile reports the damaged fields of an archive, which have no checksum, in all these ways.
_DAMAGE = (zipfile.BadZipFile, KeyError, ValueError, EOFError, RuntimeError, OverflowError)


class LogFile(NamedTuple):
    number: int
    full: bool
    path: str


def checked_folder(folder: Any) -> str:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"folder must be the path of a folder; got {folder!r}.")
    return os.fspath(folder)


def file_in(folder: str, number: int, full: bool) -> LogFile:
    name = f"{number:010d}.{'full' if full else 'changes'}.npz"
    return LogFile(number, full, tf.io.gfile.join(folder, name))


def make_folder(folder: str) -> None:
    with _as_os_error(f"The folder {folder} cannot be made"):
        tf.io.gfile.makedirs(folder)
    if not tf.io.gfile.isdir(folder):
        raise NotADirectoryError(f"{folder} is a file, and a change log is a folder.")


def list_files(folder: str) -> list[LogFile]:
    """The finished files, in the order of their numbers."""
    with _as_os_error(f"The change log {folder} cannot be listed"):
        found = filter(None, map(_NAME.fullmatch, tf.io.gfile.listdir(folder)))
    return sorted(file_in(folder, int(one[1]), one[2] == "full") for one in found)


def remove_unfinished(folder: str) -> None:
    """Removes what a writer that was killed has left."""
    with contextlib.suppress(tf.errors.OpError):
        for name in tf.io.gfile.listdir(folder):
            if name.startswith(_UNFINISHED):
                tf.io.gfile.remove(tf.io.gfile.join(folder, name))


class Writer:
    """Adds arrays to a file that `writing` has begun."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.header: dict[str, Any] = {"format": FORMAT, "version": VERSION}

    def add(self, values: Any) -> dict[str, Any]:
        """Returns what stands for the array in the header."""
        array, member = np.asarray(values, order="C"), f"{len(self._archive.filelist)}.npy"
        described = {"member": member, "dtype": array.dtype.name, "shape": list(array.shape)}
        array = array.view(np.uint16) if array.dtype == _BFLOAT16 else array
        array = array.astype(array.dtype.newbyteorder("<"), copy=False)
        with self._archive.open(member, "w", force_zip64=True) as stream:
            np.lib.format.write_array(stream, array, allow_pickle=False)
        return described


class _Appending:
    """A `GFile` that zipfile will not try to seek in, which object stores cannot do."""

    def __init__(self, file: tf.io.gfile.GFile) -> None:
        self._file = file

    def flush(self) -> None:
        pass  # closing the file does, and an object store would upload it twice

    def write(self, data: bytes) -> int:
        self._file.write(data)
        return len(data)


@contextlib.contextmanager
def writing(folder: str, file: LogFile) -> Iterator[Writer]:
    """The file appears when the block ends without an error, or not at all."""
    unfinished = tf.io.gfile.join(folder, f"{_UNFINISHED}{uuid.uuid4().hex}")
    try:
        with _as_os_error(f"{file.path} could not be written (the next file will make up for it)"):
            with (
                tf.io.gfile.GFile(unfinished, "wb") as stream,
                zipfile.ZipFile(cast(IO[bytes], _Appending(stream)), "w") as archive,
            ):
                writer = Writer(archive)
                yield writer
                archive.writestr(_HEADER, json.dumps(writer.header))
            tf.io.gfile.rename(unfinished, file.path)
    except BaseException:
        with contextlib.suppress(tf.errors.OpError):
            tf.io.gfile.remove(unfinished)
        raise


class Reader:
    """An open file, whose header has been checked."""

    def __init__(self, file: LogFile, archive: zipfile.ZipFile) -> None:
        self.file, self._archive = file, archive
        with _as_damage(file):
            self.header = header = json.loads(archive.read(_HEADER))
            if not isinstance(header, dict) or header["format"] != FORMAT:
                raise ValueError("it is not a change file")
            known = int(header["version"]) <= VERSION
            if known and (missing := _FIELDS - header.keys()):
                raise ValueError(f"its header lacks {sorted(missing)}")
        if not known:
            raise ValueError(
                f"{file.path} has format version {header['version']}, and this tf_embag reads up "
                f"to {VERSION}. Upgrade tf_embag."
            )
        if (header["number"], header["full"]) != (file.number, file.full):
            written = os.path.basename(file_in(".", header["number"], header["full"]).path)
            raise ValueError(f"{file.path} was written as {written}. Do not rename a log's files.")

    def array(self, described: dict[str, Any]) -> np.ndarray:
        with _as_damage(self.file):
            # Read whole first, so that the checksum has passed before NumPy parses anything.
            array = np.load(io.BytesIO(self._archive.read(described["member"])))
            return array.view(_BFLOAT16) if described["dtype"] == "bfloat16" else array


@contextlib.contextmanager
def reading(file: LogFile) -> Iterator[Reader]:
    with tf.io.gfile.GFile(file.path, "rb") as stream:
        with _as_damage(file):
            archive = zipfile.ZipFile(stream)
        with archive:
            yield Reader(file, archive)


@contextlib.contextmanager
def _as_damage(file: LogFile) -> Iterator[None]:
    with _as_os_error(f"{file.path} cannot be read"):
        try:
            yield
        except (*_DAMAGE, tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError) as error:
            raise ValueError(
                f"{file.path} is damaged or cut short ({getattr(error, 'message', error)}), and "
                "none of it was applied. Copy it again, or have the trainer write a new starting "
                "point with log.save(full=True)."
            ) from error


@contextlib.contextmanager
def _as_os_error(what: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        kind = FileNotFoundError if isinstance(error, tf.errors.NotFoundError) else OSError
        raise kind(f"{what}: {error.message}") from error
