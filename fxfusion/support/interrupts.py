"""Makes Ctrl-C wait for a point at which everything can be put back.

Tracing patches torch's classes and pushes modes, in torch's code as in ours. An exception between two lines of that
code would leave the patch in place for the rest of the process.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fxfusion.support.reach import is_library


class _Pending(threading.local):
    deliver: Any = None


_pending = _Pending()


def interruption_point() -> None:
    """Raises the KeyboardInterrupt that has been waiting, if there is one."""
    if (deliver := _pending.deliver) is not None:
        _pending.deliver = None
        deliver()


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Inside, Ctrl-C arrives at the next interruption point or at the end. A second one stops a user's code too."""
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(handler) or getattr(handler, "defers", False):
        yield
        return

    def defer(number: int, frame: Any) -> None:
        is_second, _pending.deliver = _pending.deliver is not None, lambda: handler(number, frame)
        if is_second and not is_library(frame.f_globals):
            interruption_point()

    defer.defers = True  # type: ignore[attr-defined]
    try:
        signal.signal(signal.SIGINT, defer)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        interruption_point()
