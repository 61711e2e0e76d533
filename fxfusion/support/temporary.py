"""Temporary folders that only their own process removes."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def temporary_folder(inside: Path | None = None) -> Iterator[Path]:
    """A child that is forked meanwhile would remove a TemporaryDirectory as it exits."""
    folder, process = tempfile.mkdtemp(dir=inside), os.getpid()
    try:
        yield Path(folder)
    finally:
        if os.getpid() == process:
            shutil.rmtree(folder, ignore_errors=True)
