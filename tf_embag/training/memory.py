"""Keeps a step's temporary memory for the next step.

glibc gives large freed blocks back to the system, so each step would fault their pages in again.
That can take as long as the step's own work.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import threading
from collections.abc import Iterator

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from malloc.h
_WHILE_RUNNING = {
    _MMAP_THRESHOLD: 32 << 20,  # the most that glibc allows
    _TRIM_THRESHOLD: 1 << 30,
    _TOP_PAD: 64 << 20,  # the size of a thread's heap, which is otherwise unmapped once it is empty
}
# glibc cannot be told to adjust the thresholds by itself again. These are where it would stop.
_AFTERWARDS = {_TRIM_THRESHOLD: 64 << 20, _TOP_PAD: 128 << 10}

_lock = threading.Lock()
_loops = 0


@contextlib.contextmanager
def kept_between_steps() -> Iterator[None]:
    """Keeps freed memory until the last of the loops that are running has ended."""
    global _loops
    if platform.libc_ver()[0] != "glibc" or _user_has_chosen():
        yield
        return
    libc = _libc()
    with _lock:
        _loops += 1
        for setting in _WHILE_RUNNING.items():
            libc.mallopt(*setting)
    try:
        yield
    finally:
        with _lock:
            _loops -= 1
            if not _loops:
                for setting in _AFTERWARDS.items():
                    libc.mallopt(*setting)
                libc.malloc_trim(0)


def renew() -> None:
    """Call it before each step: TensorFlow lowers the mmap threshold at its first generator."""
    with _lock:
        if _loops:
            for setting in _WHILE_RUNNING.items():
                _libc().mallopt(*setting)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _user_has_chosen() -> bool:
    names = ("mmap_threshold", "mmap_max", "trim_threshold", "top_pad")
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    return any(
        f"MALLOC_{name.upper()}_" in os.environ or f"glibc.malloc.{name}" in tunables
        for name in names
    )
