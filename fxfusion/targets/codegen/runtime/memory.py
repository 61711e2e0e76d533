"""The memory of a call: its workspace, and its results."""

from __future__ import annotations

import ctypes
import math
import mmap
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch

from fxfusion.support.openmp import loaded_function
from fxfusion.support.torch_internals import empty_strided_cpu, storage_users
from fxfusion.targets.codegen.ir.sizes import dense_strides

HUGE_PAGE = 2 << 20
LARGE_RESULT, KEPT_RESULTS = 32 << 20, 4  # the C library keeps smaller blocks itself
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux has it


def _on_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """A fault for every 4 KB of a large tensor can take longer than the arithmetic. The system may decline."""
    start = -(-fresh.data_ptr() // HUGE_PAGE) * HUGE_PAGE
    size = (fresh.data_ptr() + fresh.nbytes - start) // HUGE_PAGE * HUGE_PAGE
    if _ADVICE and size > 0:
        loaded_function("madvise")(ctypes.c_void_p(start), ctypes.c_size_t(size), _ADVICE)
    return fresh


class Block(NamedTuple):
    address: int
    size: int
    owner: torch.Tensor


class Memory:
    """Workspaces, each used by one call at a time. All regions share them, so that they stay in the cache."""

    def __init__(self) -> None:
        self.idle: list[Block] = []
        self.scratch_bytes = 1 << 19  # for each thread
        self._lent: deque[tuple[torch.UntypedStorage, int]] = deque(maxlen=KEPT_RESULTS)

    def take(self, size: int) -> Block:
        try:
            if (block := self.idle.pop()).size >= size:
                return block
        except IndexError:
            pass
        owner = _on_huge_pages(empty_strided_cpu((size + size // 8,), (1,), torch.uint8))
        return Block(owner.data_ptr(), len(owner), owner)

    def allocator(self, shape: list[int], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        """Takes a quarter of the time of torch.empty, which a small model notices."""
        allocate = partial(empty_strided_cpu, tuple(shape), tuple(dense_strides(shape)), dtype)
        if (size := math.prod(shape) * dtype.itemsize) >= LARGE_RESULT:
            return partial(self._large, shape, dtype, size)
        return allocate if size < 2 * HUGE_PAGE else lambda: _on_huge_pages(allocate())

    def _large(self, shape: list[int], dtype: torch.dtype, size: int) -> torch.Tensor:
        """The system clears fresh pages, so a result that the caller has dropped serves again."""
        if (storage := self._dropped(size)) is None:
            storage = _on_huge_pages(empty_strided_cpu((size,), (1,), torch.uint8)).untyped_storage()
        self._lent.append((storage, storage.data_ptr()))
        return empty_strided_cpu((0,), (1,), dtype).set_(storage, 0, shape, dense_strides(shape))

    def _dropped(self, size: int) -> torch.UntypedStorage | None:
        """If none fits, all are freed before more is asked for. Each is taken out first, for other threads' sake.

        One that was moved to shared memory has another address, and one that NumPy has seen cannot be resized.
        """
        unfit: list[tuple[torch.UntypedStorage, int]] = []
        with suppress(IndexError):
            for _ in range(len(self._lent)):
                storage, address = self._lent.popleft()
                if storage_users(storage) > 1 or sys.getrefcount(storage) > 2:
                    self._lent.append((storage, address))
                elif (storage.data_ptr(), storage.nbytes(), storage.resizable()) == (address, size, True):
                    self._lent.extend(unfit)
                    return storage
                else:
                    unfit.append((storage, address))
        return None


_shared: WeakValueDictionary[None, Memory] = WeakValueDictionary()


def shared_memory() -> Memory:
    """It is gone with the last region."""
    return _shared.setdefault(None, Memory())
