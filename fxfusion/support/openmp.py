"""The OpenMP runtime that torch has loaded. Compiled code runs on its threads, so no compiler needs to have one."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from functools import cache
from typing import Any

import torch

from fxfusion.support.forks import at_fork

_SOFT_PAUSE = 1


@cache
def loaded_function(name: str) -> Any:
    """The C function that torch's own code finds under this name, or None. A preloaded library comes first."""
    for library in (None, torch._C.__file__) if os.name == "posix" else ():
        with contextlib.suppress(AttributeError):
            return ctypes.CDLL(library)[name]
    return None


def team_functions() -> list[Any] | None:
    """What use_openmp in from_torch.h takes. The runtimes of GNU, LLVM and Intel all have these."""
    functions = [*map(loaded_function, ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"))]
    return functions if all(functions) else None


def _end_idle_threads() -> None:
    """In a forked child, GNU's runtime would wait for ever for its parent's threads. It starts new ones on demand.

    Building and running a module can start them where the model alone would not. A process that has only Python's
    threads is left alone: it may be such a child, in which ending them would wait too.
    """
    with contextlib.suppress(OSError):
        others = {*map(int, os.listdir("/proc/self/task"))} - {
            each.native_id for each in threading.enumerate()
        }
        if others and (pause := loaded_function("omp_pause_resource_all")):
            pause(_SOFT_PAUSE)


at_fork(before=_end_idle_threads)
