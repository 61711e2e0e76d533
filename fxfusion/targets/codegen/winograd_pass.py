"""Chooses the convs that Winograd's algorithm makes faster, and their tiles."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfusion import REG_DECOMPOSE_PASS, SKIP, CustomPassStage, DecomposePass, Graph, Reject, Value, ops
from fxfusion.builtin.calls import example_shape
from fxfusion.ir.observers import rounding_is_observed
from fxfusion.ir.windows import for_each_axis, total_padding
from fxfusion.targets.codegen.schedule.winograd import POINTS
from fxfusion.targets.codegen.support import CodegenPass, is_taken

MAX_WEIGHT_GROWTH = 1.35  # of all weights, beyond their own bytes
# The costs of the parts, in multiply-adds.
WEIGHT_COST = 11  # of reading one from memory
TRANSFORM_COST = 36  # of moving one number into or out of a plane


@torch.library.custom_op("fxfusion::winograd_conv2d", mutates_args=())
def winograd_conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int], tile: int
) -> Tensor:
    """Saved modules refer to this op by its name. This body runs only if the call stays in torch."""
    return F.conv2d(input, weight, bias, 1, padding).contiguous()


@winograd_conv2d.register_fake
def _(input: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int], tile: int) -> Tensor:
    sizes = [size + 2 * width - 2 for size, width in zip(input.shape[2:], padding)]
    return input.new_empty((input.shape[0], weight.shape[0], *sizes))


ops.declare(winograd_conv2d, ops.ANY_LAYOUT, ops.NO_GRADIENT, ops.KEEPS_NAN, ops.CONTINUOUS_AT_ZERO)


def cost(conv: Value, tile: int) -> float:
    (batch, columns, height, width), depth = example_shape(conv), conv["weight"].shape[1]
    if not tile:
        return 9 * depth * columns * math.hypot(batch * height * width, WEIGHT_COST)
    tiles = batch * math.ceil(height / tile) * math.ceil(width / tile)
    plane = depth * columns * math.hypot(tiles, WEIGHT_COST) + TRANSFORM_COST * tiles * (depth + columns)
    return (tile + 2) ** 2 * plane


@REG_DECOMPOSE_PASS(["conv2d"], stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.Winograd")
class Winograd(CodegenPass, DecomposePass):
    """A 3x3 conv becomes Winograd's, on tiles of 4x4 or 2x2 pixels, where that is less work at the example's size.

    The conv has stride 1 and no groups or dilation, and not all its weights are whole numbers. Every later op is known
    to be continuous, so none compares, sorts or rounds. Its weight becomes 4 or 16/9 times as large, so it is done from
    the first layer on until all weights together take 2.35 times their bytes.
    """

    def applies_to(self, graph: Graph) -> Any:
        if not hasattr(self, "room"):
            weights = {each for call in graph.calls(None) for each in graph.value(call).inputs}
            self.room = MAX_WEIGHT_GROWTH * sum(x.constant.numel() for x in weights if x.constant is not None)
        return super().applies_to(graph)

    def meet_requirements(self, conv: Value) -> Any:
        if (
            not is_taken(conv)
            or conv.ndim != 4
            or conv["groups"] != 1
            or tuple(conv["weight"].shape[2:]) != (3, 3)
        ):
            return SKIP
        return {*for_each_axis(conv["stride"], 2), *for_each_axis(conv["dilation"], 2)} == {1} or SKIP

    def replacement(self, conv: Value) -> Any:
        weight = conv["weight"].constant
        if not (weight[0].frac().any() or weight.frac().any()):
            return Reject("its weights are whole numbers, so the model may count on an exact result")
        growth = {tile: ((tile + 2) ** 2 / 9 - 1) * weight.numel() for tile in POINTS}
        tile = min(
            [0, *(tile for tile in POINTS if growth[tile] <= self.room)], key=lambda tile: cost(conv, tile)
        )
        if not tile:
            return Reject("at this size it would be no faster, or the weights would grow too much")
        if rounding_is_observed(conv):
            return Reject(
                "a later op, such as a comparison, could tell its rounding from that of a plain conv"
            )
        self.room -= growth[tile]
        padding = [total // 2 for total in total_padding(conv.node)]
        return torch.ops.fxfusion.winograd_conv2d(conv["input"], conv["weight"], conv["bias"], padding, tile)
