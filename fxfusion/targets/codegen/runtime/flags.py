"""The compiler's command line. CC and CFLAGS are set for other programs too, so they only say where things are."""

from __future__ import annotations

import itertools
import os
import platform
import shlex
from collections.abc import Iterator, Sequence

_GENERAL = ["-O2", "-std=gnu11", "-fPIC", "-fvisibility=default"]
_X86 = platform.machine() in ("x86_64", "AMD64")
_WIDE_VECTORS = "-mprefer-vector-width=512"
_THIS_CPU = ["-march=native", _WIDE_VECTORS] if _X86 else ["-mcpu=native"]
_EXACT = ["-fno-fast-math", "-fno-unsafe-math-optimizations"]
# These turn traps back on. Clang 14 warns when they are then turned off, unless that was also asked before.
_ARITHMETIC = ["-fno-trapping-math", *_EXACT, "-fno-trapping-math", "-fno-math-errno"]
# In a loop, a product and a sum must round as torch's two ops do, and integers wrap as torch's do.
FOR_LOOPS, FOR_KERNELS = ("-ffp-contract=off", "-fwrapv"), ("-ffp-contract=fast",)
# Only the hints for vector loops are needed. A driver that refuses OpenMP, as Apple's does, still hands them on.
SIMD_SPELLINGS = (["-fopenmp-simd"], ["-Xpreprocessor", "-fopenmp-simd"])
# The value of each is joined to it, or is the next word.
_PLACES = (
    "-I", "-L", "-B", "-D", "-U", "-isystem", "-idirafter", "-isysroot", "--sysroot", "-target", "--target",
    "--gcc-toolchain", "--gcc-install-dir", "-resource-dir", "-fuse-ld", "--ld-path", "-mmacosx-version-min",
)  # fmt: skip


def command_from_environment(cpu: Sequence[str] = ()) -> list[str]:
    """Raises ValueError if a variable cannot be split into words."""
    cc, cflags, own = (shlex.split(os.environ.get(name, "")) for name in ("CC", "CFLAGS", "FXFUSION_CFLAGS"))
    program = [*itertools.takewhile(lambda word: not word.startswith("-"), cc)]
    places = _places([*cc[len(program) :], *cflags])
    chosen = [_WIDE_VECTORS, *own, *cpu] if cpu else [*_THIS_CPU, *own]
    return [*(program or ["cc"]), *places, *_GENERAL, *chosen, *_ARITHMETIC]


def _places(flags: Sequence[str]) -> Iterator[str]:
    words = iter(flags)
    for word in words:
        if word in _PLACES:
            yield from (word, next(words, ""))
        elif word.startswith(_PLACES):
            yield word
        elif word.startswith("-X") or word == "-mllvm":  # the next word is another tool's
            next(words, "")


def why_unfit(macros: str) -> str | None:
    """A script that stands for the compiler can put flags after ours. The macros that it defines show them."""
    for macro in ("__FAST_MATH__", "__FINITE_MATH_ONLY__", "__ASSOCIATIVE_MATH__", "__RECIPROCAL_MATH__"):
        if f"#define {macro} 1" in macros:
            return "is given -Ofast, -ffast-math or the like, which would change results"
    return None
