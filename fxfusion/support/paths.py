"""Paths that users give, and one short error for whatever is wrong with one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fxfusion.errors import ConfigError, shortened

_LONGEST_PATH_SHOWN = 240


def located(path: str | os.PathLike[str]) -> Path:
    """The absolute path, with ``~`` and links followed. A loop of links fails when the path is used."""
    return Path(os.path.realpath(os.path.expanduser(os.fsdecode(path))))


def shown(path: str | os.PathLike[str]) -> str:
    """The path as a message can hold it: short, and printable although its bytes may not be text."""
    return shortened(os.fsdecode(path), _LONGEST_PATH_SHOWN).encode(errors="replace").decode()


@contextmanager
def path_errors(problem: str) -> Iterator[None]:
    """Raises ``problem`` with the system's reason. Python refuses some names itself, with a ValueError."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise ConfigError(f"{problem}: {getattr(error, 'strerror', None) or error}") from error
