"""Schedules convs and pools whose vectors run along pixels. Both work by rows, so the loops after them join in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from fxfusion.targets.codegen.ir.jobs import POOLED_AXES, Axis, Planar, Pooling, Steps
from fxfusion.targets.codegen.ir.layers import Convolution, Pool
from fxfusion.targets.codegen.ir.memory import Address, Buffer
from fxfusion.targets.codegen.ir.sizes import Index, Size, ceil_div, dense_strides, example, most
from fxfusion.targets.codegen.ir.steps import RowKernel
from fxfusion.targets.codegen.ir.tensors import Order, Tensor, padded, permuted, reshaped
from fxfusion.targets.codegen.schedule.scheduler import Scheduler
from fxfusion.targets.codegen.schedule.tasks import CACHED_BYTES, are_enough

RUN_PIXELS = (
    384  # a task has at least so many at each place within the stride, since its last tile is not full
)
BY_PLANES, BY_LINES = (0, 2, 1, 3, 4), (0, 2, 3, 1, 4)


def planar_conv(s: Scheduler, y: Convolution) -> Tensor:
    axes, shape = [Axis(1), *y.axes][-3:], _as_volume(y.shape)
    x, (z, down, across) = _dealt(s, reshaped(y.x, _as_volume(y.x.shape)), axes, y.is_transposed)
    start, (image, channel, plane, *_) = s.locate(x)
    depth, columns, order = x.shape[1] // y.groups, shape[1] // y.groups, _order_of_result(s, shape)
    width = min(s.cpu.planar_width, 1 << (columns - 1).bit_length())
    matrices = partial(_matrices, groups=y.groups, is_transposed=y.is_transposed)
    result, strides = Address(Buffer(y.dtype, y.numel)), dense_strides(shape, order)
    job = Planar(
        input=start,
        source=Steps(image, channel, plane, x.shape[-1]),
        planes=x.shape[2],
        part_stride=x.shape[-2] * x.shape[-1],
        z=z,
        y=down,
        x=across,
        transposed=y.is_transposed,
        depth=depth,
        columns=columns,
        groups=y.groups,
        weights=s.constant(y.weight).transformed(s.cpu, (y.groups, y.is_transposed, width), matrices, width),
        bias=s.address(y.bias),
        result=result,
        target=Steps(*strides[:4]),
    )
    places = math.prod(axis.stride for axis in axes[1:]) if y.is_transposed else 1
    grains = {
        result.buffer: math.prod(shape[axis] for axis in order[: list(order).index(1)]),
        start.buffer: _grain(start, x.shape[:1], [image]),
    }
    flops = 2 * (y.x.numel * columns if y.is_transposed else y.numel * depth) * math.prod(y.weight.shape[2:])
    lines, least_lines = math.prod(shape[:1] + shape[2:4]), RUN_PIXELS * places // example(shape[4])
    s.run(RowKernel(job, lines, shape[1] * shape[4], result.buffer, grains, flops, least_lines), own=True)
    return reshaped(s.written(result, shape, strides, order), y.shape)


def _as_volume(shape: Index) -> list[Size]:
    return [*shape[:2], *[1, *shape[2:]][-3:]]


def _order_of_result(s: Scheduler, shape: Index) -> Order:
    """All channels of a plane, or else of a line, lie together, so that what reads them finds them in the cache."""
    if all(user.op == "output" for user in s.call.users):
        return range(5)
    fits = 4 * example(shape[1] * shape[3] * shape[4]) <= CACHED_BYTES // 2
    return BY_PLANES if fits and are_enough(shape[0] * shape[2], s.threads) else BY_LINES


def _matrices(weight: torch.Tensor, groups: int, is_transposed: bool) -> torch.Tensor:
    """[groups, columns, taps * depth]."""
    grouped = weight.flatten(2).unflatten(0, (groups, -1))
    return (grouped.permute(0, 2, 3, 1) if is_transposed else grouped.mT).flatten(2)


def _dealt(s: Scheduler, x: Tensor, axes: Sequence[Axis], is_transposed: bool) -> tuple[Tensor, list[Axis]]:
    """The input as planar.c reads it, [images, channels, planes, *parts, lines, pixels], and the axes for that."""
    (deep, down, across), (*outer, height, width) = axes, x.shape
    (top, bottom), (left, right) = (
        _margins(*each, is_transposed) for each in ((down, height), (across, width))
    )
    steps = (1, 1) if is_transposed else (down.stride, across.stride)
    if steps == (1, 1) and left + right != 0:  # the zeros before a line also stand after the line above
        length = ceil_div(across.size, across.stride)
        right, bottom = most(most(right, left), length - width) - left, bottom + 1
    lines, pixels = ceil_div(top + height + bottom, steps[0]), ceil_div(left + width + right, steps[1])
    x = padded(x, 3, top, lines * steps[0] - top - height)
    x = padded(x, 4, left, pixels * steps[1] - left - width)
    x = permuted(reshaped(x, [*outer, lines, steps[0], pixels, steps[1]]), (0, 1, 2, 4, 6, 3, 5))
    found = s.found(x)
    inner = zip(x.shape[3:], found[1][3:] if found else (), dense_strides(x.shape[3:]))
    if not found or any(size != 1 and stride != dense for size, stride, dense in inner):
        x = s.copied(x, (0, 2, 1, 3, 4, 5, 6))
    moved = (
        replace(axis, padding=axis.padding + margin * axis.stride if is_transposed else 0)
        for axis, margin in ((down, top), (across, left))
    )
    return x, [deep, *moved]


def _margins(axis: Axis, size: Size, is_transposed: bool) -> tuple[int, Size]:
    """How far the taps reach beyond each end of the input."""
    if not is_transposed:
        return axis.padding, most(0, axis.reach - axis.padding - size)
    before = max(0, ((axis.kernel - 1) * axis.dilation - axis.padding) // axis.stride)
    last = ceil_div(axis.size, axis.stride) + ceil_div(axis.padding, axis.stride)
    return before, most(0, last - size)


def _grain(start: Address, sizes: Index, strides: Index) -> Size:
    """Of a buffer that is read along these outer axes, each index of which reads only its own share."""
    grain = 1
    for size, stride in zip(sizes, strides):
        if size != 1 and (start.offset != 0 or grain * size * stride != start.buffer.size):
            break
        grain *= size
    return grain


def pooled_by_lines(s: Scheduler, y: Pool) -> Tensor:
    """In the layout of its input."""
    own = s[y.x].order
    order = [*(axis for axis in own if y.x.shape[axis] == 1), *(axis for axis in own if y.x.shape[axis] != 1)]
    start, strides = s.locate(y.x, order)
    windows, unused = [*map(Axis, y.shape[:2]), *y.axes], POOLED_AXES - y.ndim
    axes = [Axis(1)] * unused + [windows[axis] for axis in order]
    sizes = [1] * unused + [y.x.shape[axis] for axis in order]
    strides, result = [0] * unused + [strides[axis] for axis in order], Address(Buffer(y.dtype, y.numel))
    apart = _windows_apart(axes[:-1], sizes, strides)
    rows, taps = math.prod(axis.size for axis in axes[:-1]), math.prod(axis.kernel for axis in axes)
    grains = {result.buffer: rows, start.buffer: _grain(start, *zip(*apart)) if apart else 1}
    job = Pooling(start, sizes, strides, axes, y.takes_maximum, result)
    s.run(RowKernel(job, rows, axes[-1].size * taps, result.buffer, grains), own=True)
    return s.written(result, y.shape, dense_strides(y.shape, order), order)


def _windows_apart(axes: Sequence[Axis], sizes: Index, strides: Index) -> list[tuple[Size, Size]]:
    """The outer axes whose windows share nothing, each with its size and the stride from one window to the next."""
    found = []
    for axis, size, stride in zip(axes, sizes, strides):
        if (
            axis.padding
            or (axis.kernel - 1) * axis.dilation >= axis.stride
            or axis.size * axis.stride != size
        ):
            break
        found.append((axis.size, axis.stride * stride))
        if axis.stride != 1:
            break
    return found
