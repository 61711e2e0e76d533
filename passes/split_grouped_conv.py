"""conv(x, w, b, groups=g) = cat([conv(x_i, w_i, b_i) for each group i]), for hardware without grouped convs.

It holds for any conv 1d, 2d or 3d, batched or not. This is the smallest kind of pass: it replaces one call.
"""

from typing import Any

import torch

from fxfusion import REG_DECOMPOSE_PASS, CustomPassStage, DecomposePass, Reject, Value, ops


@REG_DECOMPOSE_PASS(ops.CONV, stage=CustomPassStage.AFTER_INFER_SHAPE, default=False)
class SplitGroupedConv(DecomposePass):
    def meet_requirements(self, node: Value) -> Any:
        return node["groups"] > 1 or Reject("the conv has one group")

    def replacement(self, node: Value) -> Any:
        groups = node["groups"]
        channels = 1 - node["weight"].ndim  # counted from the end, since there may be no batch axis
        inputs = node["input"].chunk(groups, channels)
        weights = node["weight"].chunk(groups, 0)
        biases = [None] * groups if node["bias"] is None else node["bias"].chunk(groups, 0)
        parts = [
            node.with_args(input=x, weight=w, bias=b, groups=1) for x, w, b in zip(inputs, weights, biases)
        ]
        return torch.cat(parts, channels)
