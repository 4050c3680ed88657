"""Many files as one table, which is read in pieces."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from tf_embag.data import delimited
from tf_embag.data.contents import Contents
from tf_embag.data.delimited import DelimitedFile, TextFormat
from tf_embag.data.discovery import find
from tf_embag.data.outputs import Output, Stored
from tf_embag.data.parquet import ParquetFile
from tf_embag.data.pieces import OpenedFile, Piece, naming_file, version_of

# A parsed footer takes about ten times its stored size. One that is not kept is parsed again for
# each piece of its file, so a file among many has few pieces.
_KEPT_FOOTER_BYTES = 4 * 2**20
_PARQUET_PIECES, _FEWEST_PIECES_OF_A_FILE = 512, 16


class FileSet:
    def __init__(self, paths: Sequence[str], text_format: TextFormat) -> None:
        found = [file for path in paths for file in find(path)]
        most_pieces = max(_FEWEST_PIECES_OF_A_FILE, _PARQUET_PIECES // len(found))
        self._files: list[OpenedFile] = []
        self._stored: dict[str, Stored] = {}
        earlier, footer_bytes = None, 0
        for path, partition in found:
            reader: ParquetFile | DelimitedFile
            with naming_file(path, is_text := _is_text(path, text_format)):
                version = version_of(path)
                if is_text:
                    reader = DelimitedFile(path, text_format)
                else:
                    reader = earlier = ParquetFile(path, most_pieces, earlier)
                    if footer_bytes > _KEPT_FOOTER_BYTES:
                        reader.footer = None
                    footer_bytes += reader.footer.serialized_size if reader.footer else 0
            columns = reader.columns()
            # Polars also keeps a partition's column in the files, where it has its type.
            partition = {key: value for key, value in partition.items() if key not in columns}
            self._files.append(OpenedFile(reader, partition, version))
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
        self.file_names = [os.path.basename(path) for path, _ in found]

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
            with naming_file(reader.path, is_text=True):
                for column, (contents, kind) in reader.inferred().items():
                    if contents.kind != "null":
                        self._inferred.setdefault(column, {contents: f"{kind} in '{reader.path}'"})
        return self._inferred.get(name, {})


def _is_text(path: str, text_format: TextFormat) -> bool:
    suffix, compression = delimited.suffixes(path)
    if suffix in (".parquet", ".parq", ".pq"):
        return False
    described = text_format.sep or text_format.names
    return bool(described or compression) or suffix in (*delimited.SEPARATORS, ".txt")
