"""Keeps compiled libraries in the user's cache folder, and loads them for as long as they are needed."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import itertools
import os
import weakref
import zlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from fxfusion.support.float_mode import same_float_mode
from fxfusion.support.openmp import loaded_function
from fxfusion.support.temporary import temporary_folder

MAX_CACHE_BYTES = 256 << 20
Warn = Callable[[str], None]
Build = Callable[[Path, Path], None]  # from a folder to work in, and the file to make
Loaded = TypeVar("Loaded")


class Library(ctypes.CDLL):
    content: bytes  # of its file

    @cached_property
    def compressed(self) -> bytes:
        """For a saved module to carry. It is one object, so a pickle holds it once."""
        return zlib.compress(self.content)


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FXFUSION_CACHE_DIR") or Path(home, "fxfusion")).absolute()


def cached(identity: str, build: Build, warn: Warn) -> Library:
    """Raises ImportError if what ``build`` makes cannot be loaded, and OSError if there is no room to build it."""
    return _cached(identity, ".so", build, _load, warn)


def cached_object(identity: str, build: Build, warn: Warn) -> bytes:
    return _cached(identity, ".o", build, Path.read_bytes, warn)


def _cached(identity: str, suffix: str, build: Build, load: Callable[[Path], Loaded], warn: Warn) -> Loaded:
    """A file ends with its own checksum, since loading a damaged one could crash the process."""
    name = hashlib.sha256(identity.encode()).hexdigest()[:40]
    path = cache_folder() / f"{name}{suffix}"
    with contextlib.suppress(OSError):
        if (content := path.read_bytes())[-32:] == _checksum(name, content[:-32]):
            with contextlib.suppress(OSError):
                path.touch()
            return load(path)
        warn(f"A damaged file in the cache {path.parent} is compiled again, which makes this start slower.")
    with temporary_folder() as folder:
        built = folder / path.name
        build(folder, built)
        try:
            _keep(built.read_bytes(), path)
            return load(path)
        except OSError as error:
            cause = error.strerror or error
        try:
            library = load(built)
        except OSError as error:  # so the fault is the compiler's, and not the cache's
            raise ImportError(error) from None
        warn(
            f"The cache {path.parent} cannot be used ({cause}), so every start compiles "
            "again, which is slower. Set FXFUSION_CACHE_DIR to a folder that you can write to."
        )
        return library


def from_compressed(content: bytes) -> Library:
    """Raises OSError."""
    with temporary_folder() as folder:
        (path := folder / "carried.so").write_bytes(zlib.decompress(content))
        return _load(path)


def _load(path: Path) -> Library:
    with same_float_mode():  # a library that was linked for fast math would have subnormal numbers flushed
        library = Library(str(path))
    library.content = path.read_bytes()
    unload = weakref.finalize(library, loaded_function("dlclose"), ctypes.c_void_p(library._handle))
    unload.atexit = False  # a daemon thread may be inside it
    return library


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _keep(content: bytes, path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with temporary_folder(path.parent) as folder:
        (folder / "new").write_bytes(content + _checksum(path.stem, content))
        (folder / "new").replace(path)
    with contextlib.suppress(FileNotFoundError):  # another process is trimming too
        files = {each: each.stat() for each in path.parent.glob("[0-9a-f]" * 40 + ".*o")}
        newest = sorted(files, key=lambda each: -files[each].st_mtime_ns)
        for each, total in zip(newest, itertools.accumulate(files[each].st_size for each in newest)):
            if total > MAX_CACHE_BYTES and each != path:
                each.unlink()
