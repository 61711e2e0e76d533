"""A transposed conv as a plain one, with a set of channels for each place within a stride."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fxfusion.targets.codegen.ir.jobs import Axis
from fxfusion.targets.codegen.ir.layers import Convolution
from fxfusion.targets.codegen.ir.sizes import Index, dense_strides, dot
from fxfusion.targets.codegen.ir.tensors import Tensor, constant, expanded, moved, reshaped, resized


def as_plain_conv(y: Convolution) -> Tensor:
    given, groups, bias, held = y.axes, y.groups, y.bias, y.weight.constant
    assert held is not None
    axes, strides = [*map(_plain_axis, given)], [axis.stride for axis in given]
    phases, width = math.prod(strides), held.shape[1]
    if bias:
        spread = expanded(reshaped(bias, [groups, 1, width]), [groups, phases, width])
        bias = reshaped(spread, [groups * phases * width])
    taps = held.reshape(*held.shape[:2], *(axis.kernel for axis in given))
    weight = constant(_plain_weight(taps + 0, given, axes, groups))
    shape = [y.shape[0], weight.shape[0], *(axis.size for axis in axes)]
    has_zeros = weight.numel > y.weight.numel
    plain = Convolution(shape, y.dtype, y.x, weight, bias, axes, groups, has_added_zeros=has_zeros)

    def source(index: Index) -> Index:
        image, channel, *pixel = index
        places = [i + axis.padding % axis.stride for i, axis in zip(pixel, given)]
        coarse = [place // step for place, step in zip(places, strides)]
        phase = dot(
            [place - q * step for place, q, step in zip(places, coarse, strides)], dense_strides(strides)
        )
        return [image, channel + (channel // width * (phases - 1) + phase) * width, *coarse]

    return plain if phases == 1 else moved(plain, y.shape, source)


def _plain_axis(axis: Axis) -> Axis:
    """Tap t of a transposed conv reads the pixel that lies ``t * dilation // stride`` before its result's."""
    backs = [tap * axis.dilation // axis.stride for tap in range(axis.kernel)]
    gap, first = math.gcd(*backs) or 1, axis.padding // axis.stride
    size = (axis.size - 1 + axis.padding) // axis.stride - first + 1
    return Axis(size, backs[-1] // gap + 1, 1, gap, backs[-1] - first)


def _plain_weight(
    weight: torch.Tensor, given: Sequence[Axis], axes: Sequence[Axis], groups: int
) -> torch.Tensor:
    """From [groups * depth, width, *taps] to [groups * phases * width, depth, *other taps]. It adds negative zeros."""
    moved_taps = weight.unflatten(0, (groups, -1)).transpose(1, 2)[:, None]
    for place, (old, new) in enumerate(zip(given, axes), 4):
        spread = moved_taps.new_full(
            (*moved_taps.shape[:2], old.stride, *resized(moved_taps.shape, place, new.kernel)[2:]), -0.0
        )
        for tap in range(old.kernel):
            back, phase = divmod(tap * old.dilation, old.stride)
            spread[:, :, phase].select(place, new.kernel - 1 - back // new.dilation).copy_(
                moved_taps.select(place, tap)
            )
        moved_taps = spread.flatten(1, 2)
    return moved_taps.flatten(0, 2)
