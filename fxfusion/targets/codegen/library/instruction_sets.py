"""The CPU that a library is compiled for, and what it asks of the one that loads it."""

from __future__ import annotations

import platform

from fxfusion.errors import ConfigError, brief, did_you_mean
from fxfusion.targets.codegen.render.description import InstructionSet
from fxfusion.targets.codegen.runtime.compiler import Compiler, system_compiler

LEVELS = ("x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4")
_EAX, _EBX, _ECX = range(3)
_YMM, _ZMM = 0x6, 0xE6  # bits of XCR0
# By their names in the compiler's flags. Even "native" uses no other, since it could not be checked.
_KNOWN = [
    InstructionSet(name, leaf, subleaf, word, bit, state)
    for (leaf, subleaf, word, state), bits in {
        (1, 0, _ECX, 0): {"sse3": 0, "ssse3": 9, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23},
        (1, 0, _ECX, _YMM): {"fma": 12, "avx": 28, "f16c": 29},
        (0x80000001, 0, _ECX, 0): {"lzcnt": 5, "prfchw": 8},
        (7, 0, _EBX, 0): {"bmi": 3, "bmi2": 8},
        (7, 0, _EBX, _YMM): {"avx2": 5},
        (7, 1, _EAX, _YMM): {"avxvnni": 4},
        (7, 0, _EBX, _ZMM): {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
        (7, 0, _ECX, _ZMM): {"avx512vbmi": 1, "avx512vnni": 11},
        (7, 1, _EAX, _ZMM): {"avx512bf16": 5},
    }.items()
    for name, bit in bits.items()
]


def check_cpu(cpu: object) -> None:
    if not isinstance(cpu, str) or cpu not in ("native", *LEVELS):
        raise ConfigError(
            f"cpu must be native or one of {', '.join(LEVELS)}, not {brief(cpu)}.{did_you_mean(str(cpu), LEVELS)}"
        )
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise ConfigError("A library can be written only on Linux with an x86-64 CPU.")


def compiler_for(cpu: str) -> Compiler:
    """Raises Refused."""
    if cpu != "native":
        return system_compiler([f"-march={cpu}"])
    sets = (f"-m{each.name}" for each in used_by(system_compiler()))
    return system_compiler(["-march=x86-64", "-mtune=native", *sets])


def used_by(compiler: Compiler) -> list[InstructionSet]:
    return [each for each in _KNOWN if each.name.upper().replace(".", "_") in compiler.macros]


def flags_for_any_cpu(compiler: Compiler) -> list[str]:
    return ["-march=x86-64", *(f"-mno-{each.name}" for each in used_by(compiler))]
