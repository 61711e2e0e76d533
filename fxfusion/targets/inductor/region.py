"""Regions that Inductor compiles, with their weights frozen."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._inductor import config

from fxfusion.runtime.module import OptimizedModule


class InductorRegion(nn.Module):
    """Saved modules refer to this class by its name. After loading, it compiles again on its first call."""

    def __init__(self, region: fx.GraphModule, dynamic: list[list[int]]) -> None:
        super().__init__()
        # Not a submodule: its weights are Inductor's now, and must not be cast or moved.
        self._parts = region, dynamic
        self._compiled = torch.compile(region.forward, fullgraph=True, options={"freezing": True})
        self._warm = False

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        with torch.no_grad():
            results = self._compiled(*inputs) if self._warm else self._first_call(inputs)
        return [result.contiguous() for result in results]

    def _first_call(self, inputs: Sequence[torch.Tensor]) -> Any:
        inputs = [tensor.detach() for tensor in inputs]
        for tensor, axes in zip(inputs, self._parts[1]):
            torch._dynamo.maybe_mark_dynamic(tensor, axes)
        # Dynamo reads this setting too, before Inductor's options apply.
        with config.patch(freezing=True):
            results = self._compiled(*inputs)
        self._warm = True
        return results

    def __reduce__(self) -> tuple[Any, ...]:
        region, dynamic = self._parts
        return _load_region, (
            OptimizedModule(dict(region.named_buffers()), copy.deepcopy(region.graph)),
            dynamic,
        )


def _load_region(region: fx.GraphModule, dynamic: list[list[int]]) -> InductorRegion:
    return InductorRegion(fx.GraphModule(region, region.graph), dynamic)
