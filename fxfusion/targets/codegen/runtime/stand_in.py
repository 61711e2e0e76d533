"""A region on ``target="native"``, for a machine that can neither run its code nor compile it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

import fxfusion
from fxfusion.ir.ops import op_name
from fxfusion.pipeline.loading import load_configured_passes
from fxfusion.pipeline.registry import registered_passes
from fxfusion.targets.codegen.blueprint import Blueprint
from fxfusion.targets.codegen.forms.calls import Symbols
from fxfusion.targets.codegen.ir.sizes import example


class _PlainConvs(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        if op_name(node) != "fxfusion::winograd_conv2d":
            return super().run_node(node)
        (x, weight, bias, padding, _), _ = self.fetch_args_kwargs_from_env(node)
        return F.conv2d(x, weight, bias, 1, padding)


class _WithWeights(nn.Module):
    def __init__(self, blueprint: Blueprint, constants: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.parts = (blueprint.module,)
        for place, constant in enumerate(constants):
            self.register_buffer(f"weight{place}", constant)

    def forward(self, inputs: Sequence[torch.Tensor]) -> Any:
        return _PlainConvs(self.parts[0]).run(*inputs, *self._buffers.values())


def on_native(blueprint: Blueprint, constants: Sequence[torch.Tensor]) -> nn.Module:
    """It takes the list of the region's inputs. Users' passes have had their turn already."""
    placeholders, symbols = blueprint.module.graph.find_nodes(op="placeholder"), Symbols(blueprint.examples)
    types = [blueprint.types[node.name] for node in placeholders[: len(placeholders) - len(constants)]]
    inputs = [
        torch.zeros([*map(example, symbols.sizes(x.shape))], dtype=x.dtype, device="cpu") for x in types
    ]
    dims = [
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(x.shape) if not isinstance(size, int)}
        for x in types
    ]
    load_configured_passes()
    switches = {name: "off" for name, info in registered_passes().items() if not info.builtin}
    model, shapes = _WithWeights(blueprint, constants).eval(), (dims,) if any(dims) else None
    return fxfusion.optimize(model, (inputs,), None, shapes, target="native", switches=switches, verify=False)
