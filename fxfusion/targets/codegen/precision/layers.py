"""What the passes that make quantised convs and linears have in common."""

from __future__ import annotations

import torch

from fxfusion import Reject, Value
from fxfusion.ir.windows import for_each_axis, total_padding
from fxfusion.targets.codegen.precision import ops as ops

our = torch.ops.fxfusion


def window_of(conv: Value) -> list[list[int]]:
    """The stride, padding and dilation."""
    padding = [total // 2 for total in total_padding(conv.node)]
    return [[*for_each_axis(conv["stride"], 2)], padding, [*for_each_axis(conv["dilation"], 2)]]


def why_no_kernel(layer: Value) -> Reject | None:
    if layer.op == "conv2d" and (layer["groups"] != 1 or layer.ndim != 4):
        return Reject("only convs without groups, on a batch of images, have a kernel in a lower precision")
    if layer.op == "conv2d" and any(total % 2 for total in total_padding(layer.node)):
        return Reject("its padding is uneven")
    bias = layer["bias"]
    if bias is not None and (bias.constant is None or bias.shape != layer["weight"].shape[:1]):
        return Reject("its bias is not a constant with a number for each channel")
    return None
