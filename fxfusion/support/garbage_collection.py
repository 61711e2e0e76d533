"""When Python's cycle collector runs: not again and again while a large graph is rewritten, but once after."""

from __future__ import annotations

import ctypes
import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 1 << 30
_first_run = threading.Lock()


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Young objects are still collected. Of several runs at once, the first sets the limit and restores it."""
    if not _first_run.acquire(blocking=False):
        yield
        return
    young, middle, old = gc.get_threshold()
    try:
        gc.set_threshold(young, middle, _NEVER)
        yield
    finally:
        gc.set_threshold(young, middle, old)
        _first_run.release()


def release_memory() -> None:
    """A graph holds its folded weights in cycles, and glibc keeps what is freed unless it is asked for it."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
