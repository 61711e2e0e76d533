"""Keeps Python's cycle collector from walking a large graph again and again while it is being rewritten."""

from __future__ import annotations

import gc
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
