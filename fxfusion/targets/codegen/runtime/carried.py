"""The compiled code that a saved module carries, which stands in for a compiler on a CPU that can run it."""

from __future__ import annotations

import hashlib
import platform
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from fxfusion.errors import Refused
from fxfusion.targets.codegen.ir.jobs import Cpu
from fxfusion.targets.codegen.render.units import Source
from fxfusion.targets.codegen.runtime import libraries
from fxfusion.targets.codegen.runtime.compiler import Compiler, kernel_sources
from fxfusion.targets.codegen.runtime.libraries import Library, Warn

# What Linux calls the instruction sets that compilers call something else.
_OTHER_NAMES = {
    "pni": "sse3",
    "abm": "lzcnt",
    "shani": "sha",
    "3dnowprefetch": "prfchw",
    "pclmulqdq": "pclmul",
}
_loaded: WeakValueDictionary[str, Library] = WeakValueDictionary()  # so that regions share their kernels


@cache
def cpu_features() -> frozenset[str]:
    """Empty where the system does not say."""
    with suppress(OSError):
        if found := re.search(
            r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE
        ):
            return frozenset(_OTHER_NAMES.get(name, name) for name in found[1].replace("_", "").split())
    return frozenset()


def _needed_features(compiler: Compiler) -> list[str]:
    # Elsewhere macros are named otherwise, but every feature is an instruction set.
    if platform.machine() != "x86_64":
        return sorted(cpu_features())
    return sorted(cpu_features() & {name.lower().replace("_", "") for name in compiler.macros})


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _identity(source: str) -> str:
    """The code fits only the very source that it was compiled from."""
    return _digest("\n".join([platform.system(), platform.machine(), kernel_sources(), source]).encode())


class Carried:
    """``saved`` is plain data. Each method raises Refused if the code is not for this machine or this source."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self.saved, self.cpu = saved, Cpu(*saved["cpu"])

    @staticmethod
    def of(compiler: Compiler | Carried, source: str, built: Mapping[str, Library]) -> Carried:
        if isinstance(compiler, Carried):
            return compiler
        return Carried(
            {
                "identity": _identity(source),
                "cpu": tuple(compiler.cpu),
                "features": _needed_features(compiler),
                "libraries": {
                    name: (_digest(each.compressed), each.compressed) for name, each in built.items()
                },
            }
        )

    def region(self, source: Source, warn: Warn) -> Library:
        if self.saved["identity"] != _identity(source.text):
            raise Refused("the code that it carries is for another system or another version of fxfusion.")
        if not self.saved["features"]:
            raise Refused("the system that saved it did not say which instructions its code needs.")
        if missing := set(self.saved["features"]) - cpu_features():
            raise Refused(f"the code that it carries needs a CPU with {', '.join(sorted(missing))}.")
        return self._library("region")

    def kernels(self, names: Collection[str], warn: Warn) -> Callable[[], dict[str, Library]]:
        return lambda: {name: self._library(name) for name in names}

    def _library(self, name: str) -> Library:
        digest, content = self.saved["libraries"][name]
        if _digest(content) != digest:
            raise Refused("the code that it carries is damaged.")
        try:
            return _loaded.get(digest) or _loaded.setdefault(digest, libraries.from_compressed(content))
        except OSError as error:
            raise Refused(f"the code that it carries cannot be loaded ({error}).") from None
