"""Tells whether a log's target has been changed by anything but the log's files."""

from __future__ import annotations

import zlib

import numpy as np

from tf_embag.distribute.rows import Rows, in_blocks
from tf_embag.retraining.contents import Contents


class Baseline:
    """The target as it is now. It holds no layer, and so keeps no model alive."""

    def __init__(self, contents: Contents) -> None:
        self._summary = _summary(contents)
        self._readers = {
            name: x.changes.reader(claimed=False) for name, x in contents.stores.items()
        }
        # While a traced step of another optimizer exists, only the rows tell whether it has run.
        self._checksums = {}
        for name, reader in self._readers.items():
            reader.take()
            if reader.take() is None:
                self._checksums[name] = _checksum(contents.tables[name].rows)

    def holds(self, contents: Contents) -> bool:
        """Once it is False, the baseline is of no further use."""
        if _summary(contents) != self._summary:
            return False
        for name, reader in self._readers.items():
            rows = reader.take()
            if name in self._checksums:
                if _checksum(contents.tables[name].rows) != self._checksums[name]:
                    return False
            elif rows is None or len(rows):
                return False
        return True

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()


def _summary(contents: Contents) -> tuple[object, ...]:
    maps = (table.key_map for table in contents.tables.values() if table.key_map is not None)
    versions = [key_map.version().tolist() for key_map in maps]
    return list(contents.tables), versions, contents.checksum(), contents.vocabulary_checksums()


def _checksum(table: Rows) -> int:
    checksum = 0
    for rows in in_blocks(None, [table]):
        checksum = zlib.crc32(np.ascontiguousarray(table.read(rows)).view(np.uint8).data, checksum)
    return checksum
