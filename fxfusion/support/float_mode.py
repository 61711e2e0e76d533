"""Keeps this thread's rounding, and its flushing of subnormal numbers, from libraries that set them as they start."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from fxfusion.support.openmp import loaded_function

_FENV_BYTES = 256  # more than any platform's fenv_t


@contextmanager
def same_float_mode() -> Iterator[None]:
    mode, get, put = ctypes.create_string_buffer(_FENV_BYTES), *map(loaded_function, ("fegetenv", "fesetenv"))
    is_saved = get is not None and get(mode) == 0
    try:
        yield
    finally:
        if is_saved:
            put(mode)
