"""Writes an export out of sight on the same file system, and then renames it into place.

A staging folder holds `new`, which is being written, and `old`, which takes what that replaces.
Its writer holds its `lock`, so one that is not locked was left by a process that was killed.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

# What makes up a SavedModel. A reader looks for the first, so it is the first out and the last in.
ENTRIES = ("saved_model.pb", "fingerprint.pb", "variables", "assets")
_PREFIX = ".export-"


def write_file(path: Path, content: bytes) -> None:
    with _staging(path.parent) as staging:
        (staging / "new").write_bytes(content)
        (staging / "new").replace(path)


def write_saved_model(folder: Path, save: Callable[[str], None]) -> None:
    exists = folder.exists()
    with _staging(folder if exists else folder.parent) as staging:
        save(os.fspath(staging / "new"))
        if not exists:
            (staging / "new").rename(folder)
            return
        done: list[tuple[Path, Path]] = []
        try:
            for source, target in _renames(staging):
                done.append((source.rename(target), source))
        except BaseException:
            for target, source in reversed(done):
                target.rename(source)
            raise


@contextlib.contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """A path for files that are needed only on the way."""
    with _staging(parent) as staging:
        yield staging / "new"


def clear_leftovers(parent: Path) -> None:
    """Removes what killed exports left in `parent`, after finishing a swap that one had begun."""
    for staging in parent.glob(f"{_PREFIX}*"):
        # A live export holds its lock, or has just ended; another user's is not ours to remove.
        with contextlib.suppress(OSError):
            held = {entry.name for entry in staging.iterdir()} - {"lock"}
            if not held or held - {"new", "old"}:
                continue
            with open(staging / "lock", "ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if _is_half_swapped(staging):
                    for source, target in _renames(staging):
                        source.rename(target)
            shutil.rmtree(staging)


def _renames(staging: Path) -> list[tuple[Path, Path]]:
    """What is left to do of the swap: by entry, as the folder may hold more or be a mount point."""
    folder, new, old = staging.parent, staging / "new", staging / "old"
    waiting = [entry for entry in ENTRIES if (new / entry).exists()]
    out = [(folder / entry, old / entry) for entry in waiting if (folder / entry).exists()]
    return out + [(new / entry, folder / entry) for entry in reversed(waiting)]


def _is_half_swapped(staging: Path) -> bool:
    """Whether the folder's only whole export is partly in `staging`."""
    first, folder = ENTRIES[0], staging.parent
    if (folder / first).exists() or not (staging / "new" / first).exists():
        return False
    moved_in = (folder / ENTRIES[-1]).exists() and not (staging / "new" / ENTRIES[-1]).exists()
    return moved_in or (staging / "old" / first).exists()


@contextlib.contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with open(staging / "lock", "ab") as lock:
            with contextlib.suppress(OSError):  # where files cannot be locked, nothing is cleared
                fcntl.flock(lock, fcntl.LOCK_EX)
            (staging / "old").mkdir()  # only now does `clear_leftovers` try the lock
            yield staging
    finally:
        # If undoing a rename has failed, `old` holds the only whole export.
        if (parent / ENTRIES[0]).exists() or not (staging / "old" / ENTRIES[0]).exists():
            shutil.rmtree(staging, ignore_errors=True)  # another export may be clearing it too
