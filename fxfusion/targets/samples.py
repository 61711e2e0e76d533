"""Inputs to trace a region with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxfusion.shapes.layouts import axis_order


def fake_inputs(region: fx.GraphModule) -> list[torch.Tensor]:
    return [node.meta["val"] for node in region.graph.find_nodes(op="placeholder")]


def tracing_inputs(fakes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Zeros with the example's sizes, except that no dynamic size is 1, which tracing would take for static."""

    def size_of(size: Any) -> int:
        if isinstance(size, int):
            return size
        examples = size.node.shape_env.backed_var_to_val
        return int(size.node.expr.xreplace({symbol: max(value, 2) for symbol, value in examples.items()}))

    return [
        torch.empty_permuted(
            [*map(size_of, fake.shape)], axis_order(fake), dtype=fake.dtype, device=fake.device
        ).zero_()
        for fake in fakes
    ]


def dynamic_axes(fake: torch.Tensor) -> list[int]:
    return [axis for axis, size in enumerate(fake.shape) if not isinstance(size, int)]
