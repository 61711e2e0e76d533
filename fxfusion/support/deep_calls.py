"""Makes room for the frames of deeply nested calls.

CPython keeps frames in chunks of 16 KB, and unmaps a chunk when its first frame returns. A trace is a hundred calls
deep, so it maps and unmaps the same few chunks ten thousand times. A large frame gets a larger chunk, whose rest holds
all that it calls.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
# With its head the frame is just over 256 KB, which is rounded up to 512. Its own pages are never touched.
_SLOTS = 1 << 15


def calls_deeply(function: Function) -> Function:
    function.__code__ = function.__code__.replace(co_stacksize=_SLOTS)
    return function
