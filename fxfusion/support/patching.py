"""Stands in for attributes of torch while any thread needs that, and then puts them back."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

_ABSENT = object()


class Patches:
    """Other threads see the stand-ins too, so each must act as the original does on ordinary arguments."""

    def __init__(self, stand_ins: Mapping[tuple[Any, str], Any]) -> None:
        self._stand_ins = stand_ins
        self._originals: dict[tuple[Any, str], Any] = {}
        self._users = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            for (owner, name), stand_in in self._stand_ins.items() if self._users == 1 else ():
                self._originals[owner, name] = vars(owner).get(name, _ABSENT)
                setattr(owner, name, stand_in)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            for (owner, name), original in self._originals.items() if self._users == 0 else ():
                if original is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
