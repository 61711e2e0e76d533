"""Regions that Inductor compiles, with their weights frozen."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile

from fxfusion.runtime.addresses import readable
from fxfusion.runtime.module import OptimizedModule
from fxfusion.support.forks import at_fork
from fxfusion.support.torch_internals import is_traced

# A child that compiles would wait for ever for its parent's threads.
at_fork(after_in_child=AsyncCompile.pool.cache_clear)


class InductorRegion(nn.Module):
    """Saved modules refer to this class by its name. After loading, it compiles again on its first call."""

    def __init__(self, region: fx.GraphModule, dynamic: list[list[int]]) -> None:
        super().__init__()
        # Not a submodule: its weights are Inductor's now, and must not be cast or moved.
        self._parts = region, dynamic
        # Dynamo compiles anew for each pattern of sizes that are 1. Past its limit, the region runs in torch,
        # where with fullgraph=True it would raise.
        self._compiled = torch.compile(region.forward, options={"freezing": True})
        self._axes = [(index, axis) for index, axes in enumerate(dynamic) for axis in axes]
        self._patterns: set[tuple[bool, ...]] = set()

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        if is_traced():  # which would not see inside the compiled code
            return [x.clone(memory_format=torch.contiguous_format) for x in self._parts[0].forward(*inputs)]
        inputs = tuple(map(readable, inputs))
        pattern = tuple([inputs[index].shape[axis] == 1 for index, axis in self._axes])
        with torch.no_grad():
            results = self._compiled(*inputs) if pattern in self._patterns else self._first_call(inputs)
        self._patterns.add(pattern)
        return [result.contiguous() for result in results]

    def _first_call(self, inputs: Sequence[torch.Tensor]) -> Any:
        inputs = [tensor.detach() for tensor in inputs]
        for tensor, axes in zip(inputs, self._parts[1]):
            torch._dynamo.maybe_mark_dynamic(tensor, axes)
        # Dynamo reads this setting too, before Inductor's options apply.
        with config.patch(freezing=True):
            return self._compiled(*inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        region, dynamic = self._parts
        return _load_region, (
            OptimizedModule(dict(region.named_buffers()), copy.deepcopy(region.graph)),
            dynamic,
        )


def _load_region(region: fx.GraphModule, dynamic: list[list[int]]) -> InductorRegion:
    return InductorRegion(fx.GraphModule(region, region.graph), dynamic)
