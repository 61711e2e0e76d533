"""A forked child has only the thread that forked, so whatever another thread held would stay held in it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

Lock = TypeVar("Lock", bound=Any)


def at_fork(**hooks: Callable[[], object]) -> None:
    """Takes the keywords of ``os.register_at_fork``, and does nothing where there are no forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def awaited_by_forks(lock: Lock) -> Lock:
    """A fork waits until no other thread holds it. Its holder must not be waiting for another such lock."""
    at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
