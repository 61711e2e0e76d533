"""Shows on stderr that long work is going on."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

TERMINAL_TICK_SECONDS = 0.5
LOG_TICK_SECONDS = 15.0


@contextmanager
def clock(doing: str, announce: bool = False) -> Iterator[None]:
    """A terminal gets a running clock. A log gets a line now and then, and with ``announce`` one at once."""
    if sys.stderr is None:
        yield
    elif sys.stderr.isatty():
        bar = tqdm(desc=doing, bar_format="{desc} [{elapsed}]", leave=False)
        with bar, _every(TERMINAL_TICK_SECONDS, bar.refresh):
            yield
    else:
        started, log = time.monotonic(), sys.stderr

        def note() -> None:
            print(f"{doing} [{time.monotonic() - started:.0f} s]", file=log, flush=True)

        if announce:
            note()
        with _every(LOG_TICK_SECONDS, note):
            yield


@contextmanager
def _every(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    finished = threading.Event()

    def repeat() -> None:
        while not finished.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
