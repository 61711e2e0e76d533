"""Undoes what calling a module does to the module and to the random generators."""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from fxfusion.ir.constants import has_data
from fxfusion.support.torch_internals import pytree, storage_id

# What their objects and closures hold is no state of a model's.
_LIBRARIES = sys.stdlib_module_names | {"torch", "fxfusion", "numpy", "onnxruntime"}
_CONTAINERS = (dict, list, set, deque, CellType)


class Checkpoint:
    """Holds a copy of all that a module can reach: through attributes, containers, hooks and closures."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        reached = _reachable(module)
        self._contents = [(item, _contents(item)) for item in reached if isinstance(item, _CONTAINERS)]
        self._generators = [(item, item.get_state()) for item in reached if isinstance(item, torch.Generator)]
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
        for container, contents in self._contents:
            if list(map(id, _contents(container))) != list(map(id, contents)):
                _refill(container, contents)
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
    numpy_random = sys.modules.get("numpy.random")
    python_state, numpy_state = random.getstate(), numpy_random and numpy_random.get_state()
    try:
        with torch.random.fork_rng(list(devices), device_type=next((each.type for each in devices), "cpu")):
            yield
    finally:
        random.setstate(python_state)
        if numpy_random:
            numpy_random.set_state(numpy_state)


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """The whole buffer as integers, so that a NaN equals itself."""
    storage = tensor.untyped_storage()
    dtype = torch.uint8 if storage.nbytes() % 8 else torch.int64
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(storage)  # type: ignore[call-overload]


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _reachable(root: Any) -> list[Any]:
    seen, pending = {}, [root]
    while pending:
        item = pending.pop()
        if id(item) not in seen:
            seen[id(item)] = item
            pending += _parts(item)
    return list(seen.values())


def _parts(item: Any) -> list[Any]:
    if isinstance(item, (nn.Module, SimpleNamespace)):
        return [vars(item)]
    if isinstance(item, (*_CONTAINERS, tuple)):
        return _contents(item)
    if isinstance(item, partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, (MethodType, BuiltinMethodType)):
        return [item.__self__]
    if isinstance(item, FunctionType):
        is_own = not _in_library(item.__globals__.get("__name__"))
        return [item.__closure__, item.__defaults__, item.__kwdefaults__] if is_own else []
    is_own = not isinstance(item, type) and not _in_library(type(item).__module__)
    return [getattr(item, "__dict__", None)] if is_own else []


def _in_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def _contents(container: Any) -> list[Any]:
    if isinstance(container, CellType):
        return [] if container == CellType() else [container.cell_contents]
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    if isinstance(container, CellType):
        for item in contents:
            container.cell_contents = item
        return
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        container.update(dict(zip(contents[:half], contents[half:])))
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
