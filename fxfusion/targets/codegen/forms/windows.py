"""Convs and pooling, over one or two axes. The kernels see every image as [batch, channels, height, width]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fxfusion.ir.windows import for_each_axis
from fxfusion.targets.codegen.formats import is_finite
from fxfusion.targets.codegen.forms.pointwise import apply
from fxfusion.targets.codegen.forms.table import Call, fixed, form, frozen, require
from fxfusion.targets.codegen.ir.expressions import A, B
from fxfusion.targets.codegen.ir.jobs import MAX_CHANNELS, Axis
from fxfusion.targets.codegen.ir.layers import Convolution, Window
from fxfusion.targets.codegen.ir.reductions import mean
from fxfusion.targets.codegen.ir.sizes import Size, least, most
from fxfusion.targets.codegen.ir.tensors import Counting, Tensor, constant, reread, reshaped, shifted


def _as_image(x: Tensor, rank: int) -> Tensor:
    return reshaped(x, [*([1, *x.shape])[-rank - 2 : -rank], *([1, *x.shape[-rank:]])[-2:]])


def window_axes(call: Call, rank: int, kernel: Any, stride: Any, dilation: Any, padding: Any) -> list[Axis]:
    kernel, stride, dilation = (for_each_axis(each, rank) for each in (kernel, stride, dilation))
    if isinstance(padding, str):
        padding = [gap * (size - 1) // 2 * (padding == "same") for gap, size in zip(dilation, kernel)]
    fixed(*kernel, *stride, *dilation, *padding)
    axes = map(Axis, call.shape[-rank:], kernel, stride, dilation, for_each_axis(padding, rank))
    return [Axis(1), *axes][-2:]


def _sliding(
    call: Call, input: Tensor, rank: int, axes: Sequence[Axis], weight: Tensor | None = None, bias: Any = None
) -> Tensor:
    x = _as_image(input, rank)
    return reshaped(
        Window([*x.shape[:2], *(axis.size for axis in axes)], call.dtype, x, axes, weight, bias), call.shape
    )


@form("conv1d conv2d fxfusion::winograd_conv2d")
def _conv(
    call: Call, input: Tensor, weight: Tensor, bias: Tensor | None, padding: Any, stride: Any = (1,),
    dilation: Any = (1,), groups: int = 1, tile: int = 0,
) -> Tensor:  # fmt: skip
    rank, (columns, depth, *kernel) = weight.ndim - 2, weight.shape
    held, axes = frozen(weight), window_axes(call, rank, kernel, stride, dilation, padding)
    fixed(groups)
    require(depth * groups < MAX_CHANNELS // 16 * 15, "it has too many channels")
    require(is_finite(held), "a weight is not finite, which zeros of padding would spread")
    if depth == 1 < groups:
        if columns > groups:
            input = shifted(reread(input), input.ndim - rank - 1, columns, lambda i: i // (columns // groups))
        return _sliding(call, input, rank, axes, weight, bias)
    x = _as_image(input, rank)
    shape = [x.shape[0], columns, *(axis.size for axis in axes)]
    return reshaped(Convolution(shape, call.dtype, x, weight, bias, axes, groups, tile), call.shape)


for _rank in (1, 2):

    @form(f"max_pool{_rank}d")
    def _max_pool(
        call: Call, input: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool,
        rank: int = _rank,
    ) -> Tensor:  # fmt: skip
        return _sliding(call, input, rank, window_axes(call, rank, kernel_size, stride, dilation, padding))

    @form(f"avg_pool{_rank}d")
    def _avg_pool(
        call: Call, input: Tensor, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool,
        count_include_pad: bool, divisor_override: int | None = None, rank: int = _rank,
    ) -> Tensor:  # fmt: skip
        axes = window_axes(call, rank, kernel_size, stride, [1], padding)
        return _averaged(call, input, rank, axes, count_include_pad, divisor_override)

    @form(f"adaptive_avg_pool{_rank}d")
    def _adaptive_avg_pool(call: Call, input: Tensor, output_size: Any, rank: int = _rank) -> Tensor:
        pairs = dict(zip(range(input.ndim - rank, input.ndim), zip(input.shape[-rank:], call.shape[-rank:])))
        if all(new in (old, 1) for old, new in pairs.values()):
            return mean(input, [axis for axis, (old, new) in pairs.items() if old != new])
        fixed(*input.shape[-rank:], *call.shape[-rank:])
        require(all(old % new == 0 for old, new in pairs.values()), "its windows differ in size")
        kernel = [old // new for old, new in pairs.values()]
        return _averaged(call, input, rank, window_axes(call, rank, kernel, kernel, [1], [0]), True, None)


def _averaged(
    call: Call, input: Tensor, rank: int, axes: Sequence[Axis], counts_padding: bool, divisor: Any
) -> Tensor:
    """The sum is a depthwise conv with ones."""
    fixed(channels := input.shape[-rank - 1], divisor)
    ones = torch.ones(channels, 1, axes[0].kernel, axes[1].kernel, dtype=torch.float32, device="cpu")
    sums = _sliding(call, input, rank, axes, constant(ones))

    def taps(index: Sequence[Size]) -> Size:
        count = 1
        for i, axis, size in zip(index, axes[-rank:], input.shape[-rank:]):
            start, margin = i * axis.stride - axis.padding, axis.padding * counts_padding
            count *= least(start + axis.kernel, size + margin) - most(start, -margin)
        return count

    return apply(call, A / B, sums, divisor or Counting(call.shape[-rank:], torch.float32, taps))
