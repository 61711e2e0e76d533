"""Runs a model for real, to see what its trace left out, and leaves it as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fxfusion.ir.effects import written_values
from fxfusion.ir.read_only import WritesSharedMemory, refuse_write
from fxfusion.support.module_copies import isolated_copy
from fxfusion.support.randomness import may_draw, own_draws
from fxfusion.support.torch_internals import FakeTensor, OpOverload, TorchDispatchMode, pytree, storage_id

Observer = Callable[[Any, Any, Any, Any], None]  # takes an op, its args and kwargs, and its result


class _ReadOnly(TorchDispatchMode):
    """Leaves some storages and the default generators as they are.

    Not a QuietMode, so that the accelerated and compiled parts of a model run their plain ops under it.
    """

    supports_higher_order_operators = True

    def __init__(self, observer: Observer | None) -> None:
        super().__init__()
        self.storages: set[int] = set()
        self._draws, self._observer = own_draws(), observer
        self._plain: dict[int, OpOverload] = {}  # those that can neither write nor draw

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if id(func) in self._plain:
            result = func(*args, **kwargs or {})
        else:
            # Without operands, it gives a None for each that the op might write to.
            if isinstance(func, OpOverload) and not (written_values(func, (), None) or may_draw(func)):
                self._plain[id(func)] = func
            refuse_write(self.storages, func, args, kwargs)
            result = self._draws.call(func, args, kwargs)
        if self._observer:
            self._observer(func, args, kwargs, result)
        return result


def can_run(model: nn.Module, program: ExportedProgram) -> bool:
    held = (*pytree.tree_leaves(program.example_inputs), *model.parameters(), *model.buffers())
    return not any(x.is_meta or isinstance(x, FakeTensor) for x in held if isinstance(x, torch.Tensor))


def with_noise(example: Any, seed: int = 0) -> Any:
    """An example of zeros would make both arms of most branches agree."""
    if not isinstance(example, torch.Tensor) or not example.is_floating_point():
        return example
    noise = torch.rand(example.shape, generator=torch.Generator().manual_seed(seed))
    return example + noise.to(example)


def answers(
    module: nn.Module, calls: Sequence[tuple[Any, Any]], observer: Observer | None = None
) -> list[list[Any]]:
    """The flat outputs of one copy of the module, for each pair of args and kwargs in turn."""
    try:
        return _answers(module, calls, observer, shares_weights=True)
    except WritesSharedMemory:
        return _answers(module, calls, observer, shares_weights=False)


def _answers(
    module: nn.Module, calls: Sequence[tuple[Any, Any]], observer: Observer | None, shares_weights: bool
) -> list[list[Any]]:
    read_only = _ReadOnly(observer)

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, nn.Parameter):
            return tensor.detach().clone()
        if shares_weights:
            read_only.storages.add(storage_id(tensor))
        return nn.Parameter(tensor.detach() if shares_weights else tensor.detach().clone(), False)

    def cloned(tree: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, torch.clone, tree)

    with isolated_copy(module, convert) as copy, torch.no_grad(), read_only:
        return [cloned(pytree.tree_leaves(copy.module(*args, **kwargs))) for args, kwargs in cloned(calls)]
