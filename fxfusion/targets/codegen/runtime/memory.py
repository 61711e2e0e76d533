"""The memory of a call: its workspace, and its results."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from fxfusion.support.openmp import loaded_function
from fxfusion.support.torch_internals import empty_strided_cpu
from fxfusion.targets.codegen.ir.sizes import dense_strides

HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux has it


def _on_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """A fault for every 4 KB of a large tensor can take longer than the arithmetic. The system may decline."""
    start = -(-fresh.data_ptr() // HUGE_PAGE) * HUGE_PAGE
    size = (fresh.data_ptr() + fresh.nbytes - start) // HUGE_PAGE * HUGE_PAGE
    if _ADVICE and size > 0:
        loaded_function("madvise")(ctypes.c_void_p(start), ctypes.c_size_t(size), _ADVICE)
    return fresh


def allocator(shape: list[int], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """Takes a quarter of the time of torch.empty, which a small model notices."""
    allocate = partial(empty_strided_cpu, tuple(shape), tuple(dense_strides(shape)), dtype)
    if math.prod(shape) * dtype.itemsize < 2 * HUGE_PAGE:
        return allocate
    return lambda: _on_huge_pages(allocate())


class Block(NamedTuple):
    address: int
    size: int
    owner: torch.Tensor


class Memory:
    """Workspaces, each used by one call at a time. All regions share them, so that they stay in the cache."""

    def __init__(self) -> None:
        self.idle: list[Block] = []
        self.scratch_bytes = 1 << 19  # for each thread

    def take(self, size: int) -> Block:
        try:
            if (block := self.idle.pop()).size >= size:
                return block
        except IndexError:
            pass
        owner = allocator([size + size // 8], torch.uint8)()
        return Block(owner.data_ptr(), len(owner), owner)
