"""Runs the system's C compiler on the kernels, and on the source of each region."""

from __future__ import annotations

import os
import re
import subprocess
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from fxfusion.errors import Refused
from fxfusion.support.openmp import team_functions
from fxfusion.targets.codegen.formats import FORMATS
from fxfusion.targets.codegen.ir.jobs import Cpu
from fxfusion.targets.codegen.render.units import EMPTY_REGION, Source
from fxfusion.targets.codegen.runtime import flags, libraries
from fxfusion.targets.codegen.runtime.libraries import Build, Library, Warn
from fxfusion.targets.codegen.schedule.weights import likely_format

KERNELS = Path(__file__).parent.parent / "kernels"
# The sources of each kernel's library, which is compiled when it is first needed. The order is that of jobs.h.
LIBRARIES = {
    **{name: (name, "strips") for name in ("product", "sliding", "winograd", "recurrence")},
    "attention": ("attention", "decoding"),
    "multiply_dots": ("dots",),
    "planar": ("planar",),
    "pooling": ("pooling",),
    "transposition": ("transposition",),
    "multiply_groups": ("groups",),
    "multiply_bfloat16": ("bfloat16",),
    "multiply_float16": ("float16",),
    "multiply_strip": ("panel",),
}
_ADVICE = "Install GCC (the package gcc or build-essential) or Clang, or set CC to one of them."


def kernel_sources() -> str:
    return "\n".join(path.read_text() for path in sorted(KERNELS.glob("*.[ch]")))


def torch_lanes() -> int:
    """Of the vectors that torch uses on this CPU, if it is an x86."""
    return {"AVX2": 8, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability(), 0)


class OneWarning:
    """Gives one of the messages that open alike. The regions of a saved module share a new one, by this name."""

    def __init__(self) -> None:
        self._openings: set[tuple[str, ...]] = set()

    def __call__(self, message: str) -> None:
        if (opening := tuple(message.split()[:2])) not in self._openings:
            self._openings.add(opening)
            warnings.warn(message, stacklevel=1)

    def __reduce__(self) -> tuple[Any, ...]:
        return OneWarning, ()


class Compiler:
    """Raises Refused, with what to do, if it cannot build and load a region."""

    def __init__(self, command: Sequence[str]) -> None:
        if os.name != "posix":
            raise Refused("compiled code can be loaded only on Linux, macOS and their like.")
        self._name = f"the C compiler {command[0]}"
        try:
            macros = self._try_spelling(command, flags.SIMD_SPELLINGS[0])
        except Refused:
            macros = self._try_spelling(command, flags.SIMD_SPELLINGS[1])
        names = "LANES", "VECTORS", "INT8_DOT", "BFLOAT16_DOT"
        numbers = [int(found[1]) for name in names if (found := re.search(rf"#define {name} (\d+)", macros))]
        if len(numbers) < len(names):
            raise Refused(f"{command[0]} does not behave as a C compiler. {_ADVICE}")
        if problem := flags.why_unfit(macros):
            raise Refused(f"{self._name} {problem}. Take that flag away, or set CC to a plain compiler.")
        self.cpu = Cpu(numbers[0], numbers[0] * numbers[1], *numbers[2:])
        self.why_slow = None if os.environ.get("FXFUSION_CFLAGS") else self._why_slow(macros)
        if "__clang__" not in macros:  # these turn a clamp into branches, and so into slower vector code
            self.command += ["-fno-thread-jumps", "-fno-tree-pre"]
        self.macros = frozenset(re.findall(r"#define __(\w+)__ 1$", macros, re.MULTILINE))
        self._identity = "\n".join([*command, *sorted(macros.splitlines()), kernel_sources()])
        self._libraries: dict[Sequence[str], Future[Library]] = {}
        self._lock = threading.Lock()

    def _try_spelling(self, command: Sequence[str], simd: Sequence[str]) -> str:
        """Gives the macros, which name the compiler's version and every feature of the CPU."""
        self.command = [*command, *simd, "-iquote", str(KERNELS)]
        return self.run("-E", "-dM", KERNELS / "region.h")

    def _why_slow(self, macros: str) -> str | None:
        if "__OPTIMIZE__" not in macros or "__OPTIMIZE_SIZE__" in macros:
            return f"{self._name} adds an -O flag of its own. Set CC to a plain compiler."
        if self.cpu.lanes < torch_lanes():
            return f"{self._name} does not follow -march=native. Set CC to a plain and recent compiler."
        return None if team_functions() else "this build of torch has no OpenMP threads to run them on."

    def run(self, *arguments: Any) -> str:
        try:
            done = subprocess.run(
                [*self.command, *arguments], capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise Refused(f"{self._name} cannot be run ({error.strerror}). {_ADVICE}") from None
        if done.returncode:
            lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[0])
            raise Refused(f"{self._name} failed ({cause[-300:]}). {_ADVICE}")
        return done.stdout

    def _link(
        self, sources: Sequence[Path], own_flags: Sequence[str], result: Path, workers: int | None, *last: str
    ) -> None:
        def compiled(source: Path) -> Path:
            self.run(*own_flags, "-c", source, "-o", path := result.with_name(f"{source.stem}.o"))
            return path

        with ThreadPoolExecutor(workers) as pool:
            parts = pool.map(compiled, sources) if sources[1:] else sources
            self.run(*own_flags, "-shared", *parts, "-o", result, *last)

    def _built(self, source: str, build: Build, names: Collection[str], warn: Warn) -> Library:
        try:
            library = libraries.cached(f"{self._identity}\n{source}", build, warn)
            for name in names:
                library[name]
        except (ImportError, AttributeError) as error:
            raise Refused(f"the compiled code cannot be loaded ({error}). {_ADVICE}") from None
        except OSError as error:
            raise Refused(
                f"its temporary files cannot be written ({error.strerror}). Set TMPDIR to a folder with room."
            ) from None
        return library

    def region(self, source: Source, warn: Warn) -> Library:
        def build(folder: Path, result: Path) -> None:
            units = source.units(os.cpu_count() or 1)
            paths = [folder / f"{place}_region.c" for place in range(len(units))]
            for path, unit in zip(paths, units):
                path.write_text(unit)
            self._link(paths, flags.FOR_LOOPS, result, len(paths), "-lm")

        library = self._built(source.text, build, ("plan", "run", "use_openmp"), warn)
        if self.why_slow:
            warn(f"fxfusion's kernels are slower than they could be, because {self.why_slow}")
        return library

    def object_file(self, name: str, source: str, more_flags: Sequence[str], warn: Warn) -> bytes:
        def build(folder: Path, result: Path) -> None:
            (folder / f"{name}.c").write_text(source)
            self.run(*more_flags, "-c", folder / f"{name}.c", "-o", result)

        return libraries.cached_object("\n".join([self._identity, *more_flags, source]), build, warn)

    def kernels(self, names: Collection[str], warn: Warn) -> Callable[[], dict[str, Library]]:
        """Starts to build these in the background. The result waits for that, and gives the library of each."""
        started = {name: self._started(LIBRARIES[name], warn) for name in names}
        return lambda: {name: library.result() for name, library in started.items()}

    def start_early(self, names: Collection[str]) -> None:
        """One source at a time, beside the caller's own work. Whoever compiles a region reports what went wrong."""
        queue = ThreadPoolExecutor(1)
        queue.submit(self.region, EMPTY_REGION, lambda message: None)
        for name in names:
            self._started(LIBRARIES[name], lambda message: None, queue)

    def _started(self, sources: Sequence[str], warn: Warn, queue: Executor | None = None) -> Future[Library]:
        with self._lock:
            library = self._libraries.get(sources)
            if library is None or (library.done() and library.exception()):
                library = self._libraries[sources] = (queue or ThreadPoolExecutor(1)).submit(
                    self._library, sources, warn, 1 if queue else os.cpu_count()
                )
            return library

    def _library(self, sources: Sequence[str], warn: Warn, workers: int | None) -> Library:
        def build(folder: Path, result: Path) -> None:
            self._link([KERNELS / f"{name}.c" for name in sources], flags.FOR_KERNELS, result, workers)

        return self._built(
            sources[0], build, [name for name in LIBRARIES if LIBRARIES[name] == sources], warn
        )


def system_compiler(cpu: Sequence[str] = ()) -> Compiler:
    """``cpu`` holds the flags for another CPU than this one."""
    try:
        command = flags.command_from_environment(cpu)
    except ValueError as error:
        raise Refused(f"CC or its flags cannot be read ({error}). {_ADVICE}") from None
    # A forked child has its own, since the threads that were building for its parent's are gone.
    return _compiler_on(tuple(command), os.environ.get("PATH"), os.getpid())


@cache
def _compiler_on(command: tuple[str, ...], path: str | None, process: int) -> Compiler:
    return Compiler(command)


def why_no_compiler() -> str | None:
    try:
        working_compiler(lambda message: None)  # whoever compiles a real region warns
    except Refused as refusal:
        return str(refusal)
    return None


def start_kernels(weights: Iterable[torch.Tensor], has_attention: bool) -> None:
    """Those that a model is likely to need, judged by its largest matrix."""
    with suppress(Refused):
        compiler = system_compiler()
        multipliers = FORMATS[likely_format(compiler.cpu, weights)].kernels
        compiler.start_early(["product", *multipliers, *["attention"] * has_attention])


def working_compiler(warn: Warn) -> Compiler:
    """The system's, once it has built and loaded an empty region."""
    compiler = system_compiler()
    compiler.region(EMPTY_REGION, warn)
    return compiler
