"""Convs. The kernels see every image as [batch, channels, height, width], or with planes before the height."""

from __future__ import annotations

from typing import Any

from fxfusion.ir.windows import for_each_axis
from fxfusion.targets.codegen.formats import is_finite
from fxfusion.targets.codegen.forms.table import Call, fixed, form, frozen, require
from fxfusion.targets.codegen.ir.jobs import MAX_CHANNELS, Axis
from fxfusion.targets.codegen.ir.layers import Convolution
from fxfusion.targets.codegen.ir.tensors import (
    Tensor,
    reshaped,
)


def as_image(x: Tensor, rank: int) -> Tensor:
    return reshaped(x, [*([1, *x.shape])[-rank - 2 : -rank], *[1] * (rank == 1), *x.shape[-rank:]])


def window_axes(call: Call, rank: int, kernel: Any, stride: Any, dilation: Any, padding: Any) -> list[Axis]:
    """One for each axis of the image."""
    kernel, stride, dilation = (for_each_axis(each, rank) for each in (kernel, stride, dilation))
    if isinstance(padding, str):
        padding = [gap * (size - 1) // 2 * (padding == "same") for gap, size in zip(dilation, kernel)]
    fixed(*kernel, *stride, *dilation, *padding)
    axes = map(Axis, call.shape[-rank:], kernel, stride, dilation, for_each_axis(padding, rank))
    return [*[Axis(1)] * (rank == 1), *axes]


@form("conv1d conv2d conv3d fxfusion::winograd_conv2d")
def _conv(
    call: Call, input: Tensor, weight: Tensor, bias: Tensor | None, padding: Any, stride: Any = (1,),
    dilation: Any = (1,), groups: int = 1, tile: int = 0,
) -> Tensor:  # fmt: skip
    y = _convolution(call, input, weight, bias, groups, stride, dilation, padding, tile=tile)
    return reshaped(y, call.shape)


@form("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed_conv(
    call: Call, input: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, output_padding: Any,
    groups: int, dilation: Any,
) -> Tensor:  # fmt: skip
    y = _convolution(call, input, weight, bias, groups, stride, dilation, padding, is_transposed=True)
    return reshaped(y, call.shape)


def _convolution(
    call: Call, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, *window: Any, **more: Any
) -> Tensor:
    require(is_finite(frozen(weight)), "a weight is not finite, which zeros of padding would spread")
    rank = weight.ndim - 2
    x, axes = as_image(input, rank), window_axes(call, rank, weight.shape[2:], *window)
    fixed(groups, x.shape[1], columns := call.shape[-rank - 1])
    require(x.shape[1] < MAX_CHANNELS // 16 * 15, "it has too many channels")
    shape = [x.shape[0], columns, *(axis.size for axis in axes)]
    return Convolution(shape, x.dtype, x, weight, bias, axes, groups, **more)
