"""Convs. The kernels see every image as [batch, channels, height, width], or with planes before the height."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fxfusion.ir.windows import for_each_axis
from fxfusion.targets.codegen.formats import is_finite
from fxfusion.targets.codegen.forms.table import Call, fixed, form, frozen, require
from fxfusion.targets.codegen.ir.jobs import MAX_CHANNELS, Axis
from fxfusion.targets.codegen.ir.layers import Convolution, Window
from fxfusion.targets.codegen.ir.sizes import Index, dense_strides, dot
from fxfusion.targets.codegen.ir.tensors import (
    Tensor,
    constant,
    expanded,
    moved,
    reread,
    reshaped,
    resized,
    shifted,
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


def sliding(x: Tensor, axes: Sequence[Axis], weight: Tensor | None = None, bias: Any = None) -> Tensor:
    return Window([*x.shape[:2], *(axis.size for axis in axes)], x.dtype, x, axes, weight, bias)


def _convolution(
    x: Tensor, weight: Tensor, bias: Any, axes: Sequence[Axis], groups: int, **more: Any
) -> Tensor:
    shape = [x.shape[0], weight.shape[0], *(axis.size for axis in axes)]
    return Convolution(shape, x.dtype, x, weight, bias, axes, groups, **more)


def _check(weight: Tensor, channels: int) -> torch.Tensor:
    require(is_finite(held := frozen(weight)), "a weight is not finite, which zeros of padding would spread")
    require(channels < MAX_CHANNELS // 16 * 15, "it has too many channels")
    return held


@form("conv1d conv2d conv3d fxfusion::winograd_conv2d")
def _conv(
    call: Call, input: Tensor, weight: Tensor, bias: Tensor | None, padding: Any, stride: Any = (1,),
    dilation: Any = (1,), groups: int = 1, tile: int = 0,
) -> Tensor:  # fmt: skip
    frozen(weight)
    rank, (columns, depth, *kernel) = weight.ndim - 2, weight.shape
    axes = window_axes(call, rank, kernel, stride, dilation, padding)
    fixed(groups)
    _check(weight, depth * groups)
    if depth == 1 < groups and rank < 3:
        if columns > groups:
            input = shifted(reread(input), input.ndim - rank - 1, columns, lambda i: i // (columns // groups))
        return reshaped(sliding(as_image(input, rank), axes, weight, bias), call.shape)
    return reshaped(_convolution(as_image(input, rank), weight, bias, axes, groups, tile=tile), call.shape)


@form("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed_conv(
    call: Call, input: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, output_padding: Any,
    groups: int, dilation: Any,
) -> Tensor:  # fmt: skip
    """One plain conv, with a set of channels for each place within a stride, which are then interleaved."""
    frozen(weight)
    fixed(groups)
    rank, held = weight.ndim - 2, _check(weight, weight.shape[0])
    x, given = as_image(input, rank), window_axes(call, rank, weight.shape[2:], stride, dilation, padding)
    axes, strides = [*map(_plain_axis, given)], [axis.stride for axis in given]
    phases, width = math.prod(strides), weight.shape[1]
    require(
        math.prod(axis.kernel for axis in axes) * phases <= 8 * math.prod(weight.shape[2:]),
        "its taps lie far apart",
    )
    if bias:
        bias = reshaped(
            expanded(reshaped(bias, [groups, 1, width]), [groups, phases, width]), [groups * phases * width]
        )
    plain = constant(
        _plain_weight(held.view(*held.shape[:2], *(axis.kernel for axis in given)), given, axes, groups)
    )
    y = _convolution(x, plain, bias, axes, groups, has_added_zeros=plain.numel > weight.numel)

    def source(index: Index) -> Index:
        image, channel, *pixel = index
        places = [i + axis.padding % axis.stride for i, axis in zip(pixel, given)]
        coarse = [place // step for place, step in zip(places, strides)]
        phase = dot(
            [place - q * step for place, q, step in zip(places, coarse, strides)], dense_strides(strides)
        )
        return [image, channel + (channel // width * (phases - 1) + phase) * width, *coarse]

    shape = [x.shape[0], groups * width, *(axis.size for axis in given)]
    return reshaped(y if phases == 1 else moved(y, shape, source), call.shape)


def _plain_axis(axis: Axis) -> Axis:
    """Tap t of a transposed conv reads the pixel that lies ``t * dilation // stride`` before its result's."""
    backs = [tap * axis.dilation // axis.stride for tap in range(axis.kernel)]
    gap, first = math.gcd(*backs) or 1, axis.padding // axis.stride
    size = (axis.size - 1 + axis.padding) // axis.stride - first + 1
    return Axis(size, backs[-1] // gap + 1, 1, gap, backs[-1] - first)


def _plain_weight(
    weight: torch.Tensor, given: Sequence[Axis], axes: Sequence[Axis], groups: int
) -> torch.Tensor:
    """From [groups * depth, width, *taps] to [groups * phases * width, depth, *other taps]."""
    moved_taps = weight.unflatten(0, (groups, -1)).transpose(1, 2)[:, None]
    for place, (old, new) in enumerate(zip(given, axes), 4):
        spread = moved_taps.new_zeros(
            *moved_taps.shape[:2], old.stride, *resized(moved_taps.shape, place, new.kernel)[2:]
        )
        for tap in range(old.kernel):
            back, phase = divmod(tap * old.dilation, old.stride)
            spread[:, :, phase].select(place, new.kernel - 1 - back // new.dilation).copy_(
                moved_taps.select(place, tap)
            )
        moved_taps = spread.flatten(1, 2)
    return moved_taps.flatten(0, 2)
