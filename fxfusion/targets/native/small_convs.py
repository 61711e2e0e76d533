"""A 1x1 conv on a 1x1 image is a linear layer."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F

from fxfusion import REG_DECOMPOSE_PASS, SKIP, CustomPassStage, DecomposePass, Reject, Value, same_shape
from fxfusion.ir.windows import total_padding


@REG_DECOMPOSE_PASS(["conv2d"], stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.OnePixelConv")
class OnePixelConv(DecomposePass):
    """A 1x1 conv on a single pixel, as in a squeeze-and-excitation block, becomes a linear, which costs a tenth
    as much to call.

    The conv is on the CPU, batched, unpadded and not grouped, and its weight is frozen.
    """

    optional = True

    def meet_requirements(self, conv: Value) -> Any:
        values = conv, conv["input"], conv["weight"]
        if not all(value.is_tensor and same_shape(value.shape[2:], (1, 1)) for value in values):
            return SKIP
        if any(total_padding(conv.node)):
            return Reject("it is padded, so its one window may miss the pixel")
        return (
            conv["groups"] == 1 and conv.device.type == "cpu" and conv["weight"].constant is not None
        ) or SKIP

    def replacement(self, conv: Value) -> Any:
        return F.linear(conv["input"].flatten(1), conv["weight"].flatten(1), conv["bias"]).reshape(conv.shape)
