"""Lets the program exit while TensorFlow's threads are still reading ahead.

Once Python starts to shut down, it kills any other thread that runs Python code. An iterator that
is freed after that waits forever for its prefetching thread, so those threads must finish first.
"""

from __future__ import annotations

import atexit
import sys
import threading
import time

# TensorFlow runs its own Python around each read, and may start one more read straight after it.
_QUIET_SECONDS = 0.2
# The threads are shared, and may since have moved on to somebody else's code that never returns.
_MOST_SECONDS = 60.0

_exiting = threading.Event()
_reading_threads: set[int] = set()


class ExitingError(Exception):
    """The program is exiting, so nobody will take what is being read."""


def check_running() -> None:
    """Notes that this thread reads, and stops it if the program is exiting."""
    _reading_threads.add(threading.get_ident())
    if _exiting.is_set():
        raise ExitingError


@atexit.register
def _wait_for_reading_threads() -> None:
    _exiting.set()
    start = last_busy = time.monotonic()
    while others := _reading_threads - {threading.get_ident()}:
        now = time.monotonic()
        if others & sys._current_frames().keys():
            last_busy = now
        if now > min(last_busy + _QUIET_SECONDS, start + _MOST_SECONDS):
            break
        time.sleep(0.005)
    _exiting.clear()  # a later exit handler may read a dataset of its own
