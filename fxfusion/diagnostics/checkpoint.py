"""Undoes what calling a module does to the module and to the random generators."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from fxfusion.ir.constants import has_data
from fxfusion.support.module_copies import put_parts
from fxfusion.support.reach import Reach
from fxfusion.support.torch_internals import pytree, storage_id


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

    def devices(self, inputs: Any) -> set[torch.device]:
        tensors = [
            *filter(has_data, pytree.tree_leaves(inputs)),
            *(held for held, _ in self._tensors.values()),
        ]
        return {tensor.device for tensor in tensors if not tensor.is_cpu}

    @contextmanager
    def restored(self, inputs: Any = ()) -> Iterator[None]:
        try:
            with _draws_undone(self.devices(inputs)):
                yield
        finally:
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


def generator_states(devices: Iterable[torch.device]) -> list[bytes]:
    states = [torch.get_rng_state(), *(torch.get_device_module(each).get_rng_state(each) for each in devices)]
    return [bytes(state.tolist()) for state in states]


@contextmanager
def _draws_undone(devices: set[torch.device]) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(list(devices), device_type=next((each.type for each in devices), "cpu")):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """The whole buffer as integers, so that a NaN equals itself."""
    storage = tensor.untyped_storage()
    dtype = torch.uint8 if storage.nbytes() % 8 else torch.int64
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(storage)  # type: ignore[call-overload]


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
