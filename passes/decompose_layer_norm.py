"""layer_norm(x) = (x - mean) * rsqrt(mean((x - mean) ** 2) + eps) * weight + bias.

It always holds, and is for hardware without the op. It runs after the built-in fusions, so it also catches
the norms that they put together.
"""

from typing import Any

import torch

from fxfusion import REG_DECOMPOSE_PASS, CustomPassStage, DecomposePass, Value


@REG_DECOMPOSE_PASS(["layer_norm"], stage=CustomPassStage.AFTER_BUILTIN_FUSION, default=False)
class DecomposeLayerNorm(DecomposePass):
    def replacement(self, node: Value) -> Any:
        axes = list(range(-len(node["normalized_shape"]), 0))
        # As the op does, take 16-bit statistics in float32: the squares would overflow.
        x = node["input"].to(torch.promote_types(node.dtype, torch.float32))
        centered = x - x.mean(axes, keepdim=True)
        result = centered * torch.rsqrt(centered.pow(2).mean(axes, keepdim=True) + node["eps"])
        if node["weight"] is not None:
            result = result * node["weight"]
        if node["bias"] is not None:
            result = result + node["bias"]
        return result.to(node.dtype)
