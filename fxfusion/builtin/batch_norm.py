"""batch_norm(layer(x, w, b)) = layer(x, w * s, (b - mean) * s + beta), where s = gamma / sqrt(var + eps).

It holds in eval mode, for constant weights, where the norm's channels are the layer's output channels.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    FusionBasePass,
    Graph,
    Reject,
    SubgraphBoundary,
    SubgraphRewriter,
    Value,
)

CONVS = ("conv1d", "conv2d", "conv3d")
TRANSPOSED_CONVS = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.FoldBatchNorm")
class FoldBatchNorm(FusionBasePass):
    """Folds BatchNorm into the conv, transposed conv or linear in front of it."""

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for norm in graph.find("batch_norm"):
            layer = norm["input"]
            if layer.op in (*CONVS, *TRANSPOSED_CONVS, "linear"):
                rewriter.replace(
                    SubgraphBoundary([layer, norm], outputs=[norm]), partial(_folded, layer, norm)
                )


def _folded(layer: Value, norm: Value, *inputs: Value) -> Any:
    if norm["training"] is not False or norm["running_var"] is None:
        return Reject("in training mode the norm uses the batch's own statistics")
    given = [
        layer["weight"],
        layer["bias"],
        *(norm[name] for name in ("weight", "bias", "running_mean", "running_var")),
    ]
    if any(value is not None and value.constant is None for value in given):
        return Reject("the weights are not frozen constants")
    if layer.ndim != (2 if layer.op == "linear" else layer["weight"].ndim) or layer["weight"].ndim < 2:
        return Reject("the norm's channel axis is not the layer's output axis")
    weight, bias, gamma, beta, mean, var = (
        None if value is None else value.constant.double() for value in given
    )
    scale = torch.rsqrt(var + norm["eps"]) * (1 if gamma is None else gamma)
    bias = ((0 if bias is None else bias) - mean) * scale + (0 if beta is None else beta)
    if layer.op in TRANSPOSED_CONVS:
        # The weight is [groups * inputs, outputs, ...], and each group has its own outputs.
        grouped = weight.unflatten(0, (layer["groups"], -1))
        weight = (grouped * scale.view(layer["groups"], 1, -1, *[1] * (weight.ndim - 2))).flatten(0, 1)
    else:
        weight = weight * scale.view(-1, *[1] * (weight.ndim - 1))
    weight, bias = weight.to(layer.dtype), bias.to(layer.dtype)
    if not (weight.isfinite().all() and bias.isfinite().all()):
        return Reject(f"the folded weights are not finite in {layer.dtype}")
    return layer.node.target(layer["input"], weight, bias, *layer.args[3:])
