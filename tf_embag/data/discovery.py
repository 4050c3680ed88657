"""Finds the files that a path, a folder or a pattern names."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable
from pathlib import Path, PurePath

import pyarrow as pa
import pyarrow.dataset

Partition = dict[str, str | None]  # the columns that folders such as day=3 stand for

# What marks the folder of a table whose log says which of its files still count.
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}


def find(path: str) -> list[tuple[str, Partition]]:
    """Each file's absolute path and partition, in the order of their names."""
    path = os.path.expanduser(path)
    if os.path.isfile(path):
        return [(os.path.abspath(path), {})]
    if os.path.lexists(path):
        matches = [path]
    else:
        matches = sorted(glob.glob(path, recursive=True))
        matches = [match for match in matches if not _is_a_writers_own(match, path)]
        if "**" in path:  # which already matches the files in every folder that it matches
            matches = [match for match in matches if not os.path.isdir(match)]
    _check_links(matches)
    found: list[tuple[str, Partition]] = []
    for match in map(os.path.abspath, matches):
        found += _in_folder(match) if os.path.isdir(match) else [(match, {})]
    if not found:
        raise FileNotFoundError(
            f"There is no file at '{path}'. Give a local Parquet, CSV or TSV file, a folder of "
            "them, or a pattern such as 'clicks/*.parquet'."
        )
    _check_no_log({os.path.dirname(file) for file, _ in found})
    return found


def _in_folder(folder: str) -> list[tuple[str, Partition]]:
    for parent, inner, names in os.walk(folder, followlinks=True):  # Arrow skips dead links
        inner[:] = [name for name in inner if not name.startswith((".", "_"))]
        _check_links(os.path.join(parent, n) for n in names if not n.startswith((".", "_")))
    paths = pyarrow.dataset.dataset(folder, schema=pa.schema([])).files
    return [(path, _partition(PurePath(path).relative_to(folder))) for path in paths]


def _partition(path: PurePath) -> Partition:
    """The values as text, since Arrow would choose their type by what the other folders hold."""
    keys = dict.fromkeys(part.partition("=")[0] for part in path.parts[:-1] if "=" in part)
    if not keys:
        return {}
    hive = pyarrow.dataset.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
    return keys | pyarrow.dataset.get_partition_keys(hive.parse(path.as_posix()))


def _is_a_writers_own(match: str, pattern: str) -> bool:
    """Whether a wildcard took in _SUCCESS, _temporary or the like. In a folder Arrow skips them."""
    by_wildcard = set(PurePath(match).parts) - set(PurePath(pattern).parts)
    return any(part.startswith("_") for part in by_wildcard)


def _check_links(paths: Iterable[str]) -> None:
    for path in paths:
        if not os.path.exists(path):
            raise FileNotFoundError(
                f"'{path}' is a link that leads to no file, or in a circle. Repair or remove it."
            )


def _check_no_log(folders: set[str]) -> None:
    real = {Path(folder).resolve() for folder in folders}
    for folder in real.union(*(one.parents for one in real)):
        for mark, kind in _LOGS.items():
            if glob.glob(mark, root_dir=folder):
                raise ValueError(
                    f"'{folder}' is a {kind} table, whose folder also keeps rows that were deleted "
                    "or replaced. Pass the list of its current files, or load it as an Arrow table."
                )
