"""Undoes what calling a module does to it."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from fxfusion.diagnostics.dry_run import DryRun
from fxfusion.diagnostics.observation import Stage, copied
from fxfusion.ir.constants import has_data
from fxfusion.support.module_copies import put_parts
from fxfusion.support.reach import Reach
from fxfusion.support.torch_internals import storage_id

T = TypeVar("T")


class Checkpoint:
    """Holds a copy of all that a module can reach: through attributes, containers, hooks and closures."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._reach = Reach(module, through_code=False)
        reached = self._reach.objects.values()
        self._generators = [(item, item.get_state()) for item in reached if type(item) is torch.Generator]
        self._tensors = {id(item): (item, item.data) for item in reached if has_data(item)}
        memory = {storage_id(data): _memory(data) for _, data in self._tensors.values()}
        self._memory = {key: (words, words.clone()) for key, words in memory.items()}

    def has_changed(self, tensor: torch.Tensor) -> bool:
        """True also for a tensor that the module did not hold."""
        return (
            id(tensor) not in self._tensors
            or _place(tensor) != _place(self._tensors[id(tensor)][1])
            or not torch.equal(*self._memory[storage_id(tensor)])
        )

    def run(self, work: Callable[[Stage], T], seed: int = 0) -> T:
        with self._restored():
            return work(Stage(self.module, DryRun(seed), copied, self.has_changed))

    @contextmanager
    def _restored(self) -> Iterator[None]:
        # An opaque function may draw from these, and both sides of a comparison must get the same numbers.
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            self._restore()

    def _restore(self) -> None:
        for key, parts in self._reach.parts.items():
            put_parts(self._reach.objects[key], parts)
        for generator, state in self._generators:
            generator.set_state(state)
        for tensor, data in self._tensors.values():
            if _place(tensor) != _place(data):
                tensor.data = data
        for words, saved in self._memory.values():
            if not torch.equal(words, saved):
                words.copy_(saved)


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """The whole buffer as integers, so that a NaN equals itself."""
    storage = tensor.untyped_storage()
    dtype = torch.uint8 if storage.nbytes() % 8 else torch.int64
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(storage)  # type: ignore[call-overload]


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
