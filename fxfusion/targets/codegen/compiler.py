"""Runs the system's C compiler, and keeps what it makes in the user's cache folder."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import itertools
import os
import platform
import re
import shlex
import subprocess
import tempfile
import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fxfusion.support.errors import Refused

KERNELS = Path(__file__).parent / "kernels"
_ON_PANELS = ("panel", "product", "sliding", "winograd", "recurrence")
# The sources of each kernel's library, which is compiled when it is first needed. The order is that of jobs.h.
LIBRARIES = dict.fromkeys(_ON_PANELS[1:], _ON_PANELS) | {
    "attention": ("attention",),
    "multiply_dots": ("dots",),
}
MAX_CACHE_BYTES = 256 << 20
_FLAGS = ["-O2", "-std=gnu11", "-fPIC", "-fopenmp", "-w"]
_ARITHMETIC = ["-fno-fast-math", "-fno-trapping-math", "-fno-math-errno"]  # whatever CFLAGS says
_X86 = platform.machine() in ("x86_64", "AMD64")
_THIS_CPU = ["-march=native", "-mprefer-vector-width=512"] if _X86 else ["-mcpu=native"]
_ADVICE = "Install GCC (the package gcc or build-essential), or set CC to a C compiler that has OpenMP."
Warn = Callable[[str], None]


class OneWarning:
    """Gives only the first of its messages. The regions of a saved module share a new one, by this name."""

    has_warned = False

    def __call__(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(message, stacklevel=1)

    def __reduce__(self) -> tuple[Any, ...]:
        return OneWarning, ()


class Cpu(NamedTuple):
    lanes: int
    widest: int  # the most columns in a panel
    int8_dot: int  # how many products one instruction adds up in a lane
    bfloat16_dot: int


class Compiler:
    """Raises Refused, with what to install, if it cannot build and load a region."""

    def __init__(self, words: Sequence[str]) -> None:
        program = [*itertools.takewhile(lambda word: not word.startswith("-"), words)]
        self.command = [*program, *_FLAGS, *_THIS_CPU, f"-I{KERNELS}", *words[len(program) :], *_ARITHMETIC]
        # These name the compiler's version and every feature of the CPU.
        macros = self._run("-E", "-dM", KERNELS / "region.h")
        names = "LANES", "VECTORS", "INT8_DOT", "BFLOAT16_DOT"
        numbers = [int(found[1]) for name in names if (found := re.search(rf"#define {name} (\d+)", macros))]
        if len(numbers) < len(names):
            raise Refused(f"{self.command[0]} does not behave as a C compiler. {_ADVICE}")
        self.cpu = Cpu(numbers[0], numbers[0] * numbers[1], *numbers[2:])
        if "__clang__" not in macros:  # these turn a clamp into branches, and so into slower vector code
            self.command += ["-fno-thread-jumps", "-fno-tree-pre"]
        sources = [path.read_text() for path in sorted(KERNELS.glob("*.[ch]"))]
        self._identity = "\n".join(
            [*words, *_FLAGS, *_THIS_CPU, *_ARITHMETIC, *sorted(macros.splitlines()), *sources]
        )
        self._libraries: dict[Sequence[str], Future[ctypes.CDLL]] = {}
        self._lock = threading.Lock()

    def _run(self, *arguments: Any) -> str:
        try:
            done = subprocess.run(
                [*self.command, *arguments], capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise Refused(
                f"the C compiler {self.command[0]} cannot be run ({error.strerror}). {_ADVICE}"
            ) from None
        if done.returncode:
            lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[0])
            raise Refused(f"the C compiler {self.command[0]} failed ({cause[-300:]}). {_ADVICE}")
        return done.stdout

    def region(self, source: str, warn: Warn) -> ctypes.CDLL:
        def build(folder: Path, result: Path) -> None:
            (folder / "region.c").write_text(source)
            # A product and a sum must round as torch's two ops do, and integers wrap as torch's do.
            self._run("-ffp-contract=off", "-fwrapv", "-shared", folder / "region.c", "-o", result, "-lm")

        return _cached(self._identity + source, build, warn)

    def kernels(self, names: Collection[str], warn: Warn) -> Callable[[], Any]:
        """Starts to build these in the background. The result waits for that, and gives the table of kernels."""
        started = {name: self._started(LIBRARIES[name], warn) for name in names}

        def table() -> Any:
            functions = [started[name].result()[name] if name in started else 0 for name in LIBRARIES]
            return (ctypes.c_void_p * len(functions))(
                *(ctypes.cast(each, ctypes.c_void_p) for each in functions)
            )

        return table

    def _started(self, sources: Sequence[str], warn: Warn) -> Future[ctypes.CDLL]:
        with self._lock:
            library = self._libraries.get(sources)
            if library is None or (library.done() and library.exception()):
                library = self._libraries[sources] = ThreadPoolExecutor(1).submit(
                    self._library, sources, warn
                )
            return library

    def _library(self, sources: Sequence[str], warn: Warn) -> ctypes.CDLL:
        def build(folder: Path, result: Path) -> None:
            def compiled(name: str) -> Path:
                self._run(
                    "-ffp-contract=fast", "-c", KERNELS / f"{name}.c", "-o", path := folder / f"{name}.o"
                )
                return path

            with ThreadPoolExecutor(os.cpu_count()) as pool:
                self._run("-shared", *pool.map(compiled, sources), "-Wl,-Bsymbolic", "-o", result)

        return _cached(f"{self._identity}\n{sources[0]}", build, warn)


def system_compiler() -> Compiler:
    try:
        words = [
            *(shlex.split(os.environ.get("CC", "")) or ["cc"]),
            *shlex.split(os.environ.get("CFLAGS", "")),
        ]
    except ValueError as error:
        raise Refused(f"CC or CFLAGS cannot be read ({error}). {_ADVICE}") from None
    return _compiler_on(tuple(words), os.environ.get("PATH"))


@cache
def _compiler_on(words: tuple[str, ...], path: str | None) -> Compiler:
    return Compiler(words)


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FXFUSION_CACHE_DIR") or Path(home, "fxfusion")).absolute()


def _cached(identity: str, build: Callable[[Path, Path], None], warn: Warn) -> ctypes.CDLL:
    """A file ends with its own checksum, since loading a damaged one could crash the process."""
    name = hashlib.sha256(identity.encode()).hexdigest()[:40]
    path = cache_folder() / f"{name}.so"
    with contextlib.suppress(OSError):
        if (content := path.read_bytes())[-32:] == _checksum(name, content[:-32]):
            with contextlib.suppress(OSError):
                path.touch()
            return ctypes.CDLL(str(path))
        warn(f"A damaged file in the cache {path.parent} is compiled again, which makes this start slower.")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, path.name)
        build(Path(folder), built)
        try:
            _keep(built.read_bytes(), path)
            return ctypes.CDLL(str(path))
        except OSError as error:
            cause = error.strerror or error
        try:
            library = ctypes.CDLL(str(built))
        except OSError as error:  # so the fault is the compiler's, and not the cache's
            raise Refused(f"the compiled code cannot be loaded ({error}). {_ADVICE}") from None
        warn(
            f"The cache {path.parent} cannot be used ({cause}), so every start compiles "
            "again, which is slower. Set FXFUSION_CACHE_DIR to a folder that you can write to."
        )
        return library


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _keep(content: bytes, path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        Path(folder, "new").write_bytes(content + _checksum(path.stem, content))
        Path(folder, "new").replace(path)
    with contextlib.suppress(FileNotFoundError):  # another process is trimming too
        files = {each: each.stat() for each in path.parent.glob("[0-9a-f]" * 40 + ".so")}
        newest = sorted(files, key=lambda each: -files[each].st_mtime_ns)
        for each, total in zip(newest, itertools.accumulate(files[each].st_size for each in newest)):
            if total > MAX_CACHE_BYTES and each != path:
                each.unlink()


def working_compiler(warn: Warn) -> Compiler:
    """The system's, once it has built and loaded an empty region."""
    compiler = system_compiler()
    compiler.region('#include "region.h"\nREGION()\n', warn)
    return compiler
