"""A layer is linear, so a sum or a mean of its result can be taken of its weight or of its input, for less work."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F

from fxfusion import (
    REG_FUSION_PASS,
    SKIP,
    CustomPassStage,
    Match,
    PatternFusionPass,
    Reject,
    Value,
    call,
    ops,
    pattern,
)
from fxfusion.builtin.calls import example_shape
from fxfusion.builtin.folding.layers import LAYERS, Layer, any_layer
from fxfusion.builtin.folding.numerics import exact, frozen, stored
from fxfusion.ir.observers import nan_is_observed
from fxfusion.ir.windows import for_each_axis, total_padding

STAGE = CustomPassStage.BUILTIN_FUSION
SUMS = ["sum", "mean"]
GLOBAL_POOLS = [f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3)]
LEAST_SAVING = 8  # multiply-adds, for each element that a new sum reads


def _axes(total: Value) -> set[int]:
    """Those that it adds up, counted from the end."""
    rank = total["input"].ndim
    if total.op in GLOBAL_POOLS:
        sizes = for_each_axis(total["output_size"], int(total.op[-2]))
        return {*range(-len(sizes), 0)} if all(type(size) is int and size == 1 for size in sizes) else set()
    return {dim % rank - rank for dim in total.arguments.get("dim") or range(rank)}


class _EarlySum(PatternFusionPass):
    def meet_requirements(self, match: Match) -> Any:
        first, total = match.nodes
        layer = Layer(first)
        if not self.fits(layer, total) or (layer.bias is not None and layer.bias.ndim > 1):
            return SKIP
        if first.dtype not in (torch.float32, torch.float64) or total.dtype != first.dtype:
            return Reject("the new order would round otherwise in this dtype")
        return not nan_is_observed(total) or Reject(
            "a later op could tell an infinity from the NaN that it gave"
        )

    def fits(self, layer: Layer, total: Value) -> bool:
        raise NotImplementedError


@REG_FUSION_PASS(stage=STAGE, name="builtin.SumOfChannels")
class SumOfChannels(_EarlySum):
    """A sum or a mean over the channels that a conv or a linear gives is one channel, of the summed weights.

    The layer has no groups, its weights are frozen and at least float32, and nothing else reads its result.
    """

    @pattern
    def summed(self) -> Any:
        return call(SUMS, any_layer())

    def fits(self, layer: Layer, total: Value) -> bool:
        channels = layer.node.shape[layer.axis]
        return layer.axis in _axes(total) and layer.groups == 1 and type(channels) is int and channels > 1

    def replacement(self, match: Match) -> Any:
        first, total = match.nodes
        layer, reduce = Layer(first), getattr(torch, total.op)
        weight = stored(reduce(exact(frozen(layer.weight)), 0 if layer.outputs_first else 1, True), first)
        bias = layer.bias
        if bias is not None:
            bias = stored(reduce(exact(frozen(bias)).expand(first.shape[layer.axis]), 0, True), first)
        return total.with_args(input=layer.call(layer.input, weight, bias, channels=1))


@REG_FUSION_PASS(stage=STAGE, name="builtin.MeanOfRows")
class MeanOfRows(_EarlySum):
    """mean(linear(x)) = linear(mean(x)) over any axes but the last, and likewise for a sum.

    Those axes have fixed sizes, the weights are frozen and at least float32, and nothing else reads the result.
    """

    @pattern
    def averaged(self) -> Any:
        return call(SUMS, any_layer(LAYERS - ops.CONV - ops.CONV_TRANSPOSE - "addmm"))

    def fits(self, layer: Layer, total: Value) -> bool:
        sizes = [layer.node.shape[axis] for axis in _axes(total)]
        is_fixed = all(type(size) is int for size in sizes) and math.prod(sizes) > 1
        return -1 not in _axes(total) and is_fixed and example_shape(layer.node)[-1] >= LEAST_SAVING

    def replacement(self, match: Match) -> Any:
        first, total = match.nodes
        layer, axes = Layer(first), sorted(_axes(total))
        frozen(layer.weight)
        y = layer.call(layer.input.mean(axes, total["keepdim"]), layer.weight, layer.bias)
        return y if total.op == "mean" else y * math.prod(first.shape[axis] for axis in axes)


@REG_FUSION_PASS(stage=STAGE, name="builtin.MeanOfPixels")
class MeanOfPixels(_EarlySum):
    """A mean or a sum over all pixels of a conv's result is a conv of one window, which holds for each tap the mean of
    the pixels that it reads.

    The image has a fixed size, the weights are frozen and at least float32, nothing else reads the conv's result, and
    every tap reads some pixel.
    """

    @pattern
    def averaged(self) -> Any:
        return call([*SUMS, *GLOBAL_POOLS], any_layer(ops.CONV | ops.CONV_TRANSPOSE))

    def fits(self, layer: Layer, total: Value) -> bool:
        x, y, (_, _, *kernel) = layer.input, layer.node, layer.weight.shape
        sizes = [*x.shape[layer.axis :], *y.shape[layer.axis :]]
        if not _axes(total) >= {*range(layer.axis + 1, 0)} or any(type(size) is not int for size in sizes):
            return False
        windows = math.prod((y if layer.outputs_first else x).shape[layer.axis + 1 :])
        read = math.prod(x.shape[layer.axis :]) * kernel[0]
        return (windows - 1) * math.prod(layer.weight.shape) >= LEAST_SAVING * read

    def replacement(self, match: Match) -> Any:
        conv, total = match.nodes
        layer = Layer(conv)
        x, weight, pixels = layer.input, exact(frozen(layer.weight)), math.prod(conv.shape[layer.axis + 1 :])
        if not layer.outputs_first:
            weight = weight.unflatten(0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1)
        for axis in range(layer.axis + 1, 0):
            if not all(reads := _pixels_read(layer, axis)):
                return Reject("a tap reads only padding")
            later = [slice(None)] * (-1 - axis)
            means = {
                each: x[(..., slice(each.start, each.stop, each.step), *later)].mean(axis, True)
                for each in dict.fromkeys(reads)
            }
            x = torch.cat([means[each] for each in reads], axis)
            weight = weight * weight.new_tensor([*map(len, reads)]).view(-1, *[1] * len(later))
        y = getattr(F, f"conv{-1 - layer.axis}d")(
            x, stored(weight / pixels, conv), layer.bias, groups=layer.groups
        )
        return total.with_args(input=y * pixels if total.op == "sum" else y)


def _pixels_read(layer: Layer, axis: int) -> list[range]:
    """For each tap along this axis."""
    conv, rank, size = layer.node, -1 - layer.axis, layer.input.shape[axis]
    stride, gap = (for_each_axis(conv[name], rank)[axis] for name in ("stride", "dilation"))
    if layer.outputs_first:
        starts = (tap * gap - total_padding(conv.node)[axis] // 2 for tap in range(layer.weight.shape[axis]))
        return [
            range(max(at, at % stride), min(size, at + conv.shape[axis] * stride), stride) for at in starts
        ]
    padding = for_each_axis(conv["padding"], rank)[axis]
    starts = (tap * gap - padding for tap in range(layer.weight.shape[axis]))
    return [range(max(0, -(at // stride)), min(size, -((at - conv.shape[axis]) // stride))) for at in starts]


@REG_FUSION_PASS(stage=STAGE, name="builtin.PoolBeforeConv")
class PoolBeforeConv(_EarlySum):
    """avg_pool(conv(x)) = conv(avg_pool(x)) for a conv of one pixel.

    Neither has padding, the conv has no stride, the pool at least halves the image and has no divisor of its own, the
    weights are frozen and at least float32, and nothing else reads the conv's result.
    """

    @pattern
    def pooled(self) -> Any:
        return call([f"avg_pool{rank}d" for rank in (1, 2, 3)], any_layer(ops.CONV))

    def fits(self, layer: Layer, pool: Value) -> bool:
        conv, (columns, _, *kernel) = layer.node, layer.weight.shape
        is_pointwise = {*kernel, *conv["stride"]} == {1} and not any(total_padding(conv.node))
        is_plain = not any(pool["padding"]) and pool.arguments.get("divisor_override") is None
        shrinks = 2 * math.prod(example_shape(pool)) <= math.prod(example_shape(conv))
        is_worth = int(pool.op[-2]) == len(kernel) and columns // layer.groups >= LEAST_SAVING
        return is_pointwise and is_plain and shrinks and is_worth

    def replacement(self, match: Match) -> Any:
        conv, pool = match.nodes
        frozen(conv["weight"])
        return conv.with_args(input=pool.with_args(input=conv["input"]))
