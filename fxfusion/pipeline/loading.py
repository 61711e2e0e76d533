"""Imports users' pass files."""

from __future__ import annotations

import hashlib
import os
import sys
import threading
import traceback
import types
from pathlib import Path

from fxfusion.errors import ConfigError, first_line
from fxfusion.pipeline.registry import registered_passes

PATH_VARIABLE = "FXFUSION_PASS_PATH"
_loaded: dict[Path, bytes] = {}
_lock = threading.RLock()


def load_passes(path: str | os.PathLike[str]) -> list[str]:
    """Imports a Python file, or those in a folder, and gives the names of the passes that they register.

    A file runs again only if it has changed. Files whose names start with ``_`` or ``.`` are left out.
    """
    location = Path(path).expanduser().resolve()
    if location.is_dir():
        files = sorted(
            f
            for f in location.iterdir()
            if f.suffix.lower() == ".py" and f.name[0] not in "_." and f.is_file()
        )
    elif location.is_file():
        files = [location]
    else:
        raise ConfigError(f"There is no pass file or folder at {path}")
    with _lock:
        modules = {_load(file) for file in files}
    return [name for name, info in registered_passes().items() if info.cls.__module__ in modules]


def load_configured_passes() -> None:
    for entry in os.environ.get(PATH_VARIABLE, "").split(os.pathsep):
        if entry.strip():
            load_passes(entry.strip())


def _load(file: Path) -> str:
    """Gives the name of the file's module."""
    for info in registered_passes().values():
        module = sys.modules.get(info.cls.__module__)
        if (
            file not in _loaded
            and getattr(module, "__file__", None)
            and Path(str(module and module.__file__)).resolve() == file
        ):
            return info.cls.__module__  # an ordinary import has run it already
    name = f"fxfusion_passes_{file.stem}_{hashlib.sha256(os.fsencode(file)).hexdigest()[:8]}"
    source = file.read_bytes()
    if _loaded.get(file) == source:
        return name
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(file)
    try:
        exec(compile(source, str(file), "exec", dont_inherit=True), vars(module))
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
        ]
        where = f"{file}:{lines[-1]}" if lines else file
        raise ConfigError(
            f"The pass file {where} failed to load: {type(error).__name__}: {first_line(error)}"
        ) from error
    _loaded[file] = source
    return name
