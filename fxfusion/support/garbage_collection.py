"""When Python's cycle collector runs: not again and again while a large graph is rewritten, but once after.

A full collection looks at all that torch has imported, which takes tenths of a second.
"""

from __future__ import annotations

import ctypes
import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

_NEVER = 1 << 30
_YOUNG = 20_000  # new objects between two collections. Most are gone by then, and cost nothing.
_IMMORTAL = 1000  # Python 3.12 counts some hundreds of its own objects as frozen
_first_run = threading.Lock()
_last_owner: list[object] = []


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Young objects are still collected. Of several runs at once, the first sets the limits and restores them."""
    if not _first_run.acquire(blocking=False):
        yield
        return
    young, middle, old = gc.get_threshold()
    try:
        gc.set_threshold(young and max(young, _YOUNG), _NEVER, _NEVER)
        yield
    finally:
        gc.set_threshold(young, middle, old)
        _first_run.release()


@contextmanager
def _older_objects_spared() -> Iterator[None]:
    """No collection in the block looks at them. Afterwards they are in the oldest generation."""
    if gc.get_freeze_count() > _IMMORTAL:  # to thaw ours would thaw the caller's too
        yield
        return
    try:
        gc.freeze()
        yield
    finally:
        gc.unfreeze()


@contextmanager
def long_lived() -> Iterator[None]:
    """For a block, such as an import, whose many objects stay. They bring no full collection nearer."""
    with without_full_collections():
        yield
        with _older_objects_spared():
            pass


@contextmanager
def releasing_memory(owner: object) -> Iterator[None]:
    """Ends with ``release_memory``, which looks only at the objects that were made in the block.

    It looks at all after a block of another owner, whose graphs may have been dropped since, after one whose
    exception still held its graph, and after ``expect_garbage``.
    """
    is_same = all(last is owner for last in _last_owner)
    expect_garbage()
    with _older_objects_spared() if is_same else nullcontext():
        try:
            yield
        finally:
            release_memory()
    _last_owner[:] = [owner]


def expect_garbage() -> None:
    """For whoever makes a graph. In a block of ``releasing_memory`` that succeeds, it has no effect."""
    _last_owner[:] = [object()]


def release_memory() -> None:
    """A graph holds its folded weights in cycles, and glibc keeps what is freed unless it is asked for it."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
