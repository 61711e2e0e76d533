"""Keeps other threads out of a model's Python code while a graph is built.

Export sets flags for the whole process, and model code that sees them takes other paths and shares state.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fxfusion.support.forks import at_fork

# A forward may itself wait for the thread that wants to build.
MAX_WAIT_SECONDS = 10.0
_building = threading.RLock()
_builders: list[int] = []
_running: set[int] = set()


def _forget_other_threads() -> None:
    global _building
    _building, own = threading.RLock(), threading.get_ident()
    _builders[:] = [thread for thread in _builders if thread == own]
    _running.intersection_update({own})


at_fork(after_in_child=_forget_other_threads)


def run_eagerly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    thread = threading.get_ident()
    if thread in _running:
        return function(*args, **kwargs)
    _running.add(thread)
    try:
        if _builders:
            _running.discard(thread)
            with _building:
                _running.add(thread)
        return function(*args, **kwargs)
    finally:
        _running.discard(thread)


@contextmanager
def between_builds() -> Iterator[None]:
    """While a thread waits here, a build does not wait for it."""
    thread = threading.get_ident()
    was_running = thread in _running
    _running.discard(thread)
    with _building:
        try:
            yield
        finally:
            if was_running:
                _running.add(thread)


@contextmanager
def alone() -> Iterator[None]:
    """Other threads are outside eager code meanwhile, or wait for their own turn."""
    with between_builds():
        _builders.append(threading.get_ident())
        try:
            deadline = time.monotonic() + MAX_WAIT_SECONDS
            while _running and time.monotonic() < deadline:
                time.sleep(0.002)
            yield
        finally:
            _builders.pop()
