"""layer_norm(x) = layer_norm(x, ones, zeros)."""

from __future__ import annotations

from typing import Any

import torch

from fxfusion import REG_DECOMPOSE_PASS, SKIP, CustomPassStage, DecomposePass, Reject, Value


@REG_DECOMPOSE_PASS(["layer_norm"], stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.UnitNormGain")
class UnitNormGain(DecomposePass):
    """A LayerNorm that lacks a gain or a shift gets ones and zeros for them, because PyTorch's CPU kernel is
    vectorised only when it has both.

    The norm runs on the CPU, in float32 or float64, over axes of a fixed size.
    """

    def meet_requirements(self, node: Value) -> Any:
        if node["weight"] is not None and node["bias"] is not None:
            return SKIP
        if not all(type(size) is int for size in node["normalized_shape"]):
            return Reject("the normalised axes have a dynamic size")
        affected = node.device.type == "cpu" and node.dtype in (torch.float32, torch.float64)
        return affected or Reject("only the CPU kernel for float32 and float64 gains from it")

    def replacement(self, node: Value) -> Any:
        shape = node["normalized_shape"]
        gain = torch.ones(shape, dtype=node.dtype) if node["weight"] is None else node["weight"]
        shift = torch.zeros(shape, dtype=node.dtype) if node["bias"] is None else node["bias"]
        return node.with_args(weight=gain, bias=shift)
