"""Schedules convs and pooling. Those on channels-last images are here, and the others in planar.py."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from fxfusion.targets.codegen.formats import FORMATS, missing
from fxfusion.targets.codegen.ir.expressions import A, B
from fxfusion.targets.codegen.ir.jobs import (
    Axis,
    Cpu,
    Format,
    Images,
    Panels,
    Product,
    Result,
    Sliding,
    Winograd,
    fits_by_lines,
)
from fxfusion.targets.codegen.ir.layers import Convolution, Pool, Scaling
from fxfusion.targets.codegen.ir.memory import Address, Buffer, held_at
from fxfusion.targets.codegen.ir.sizes import Size, ceil_div, dense_strides, example
from fxfusion.targets.codegen.ir.steps import Kernel
from fxfusion.targets.codegen.ir.tensors import Pointwise, Tensor, constant, padded, reread, shifted
from fxfusion.targets.codegen.schedule import winograd
from fxfusion.targets.codegen.schedule.lazy import Lazy, loaded
from fxfusion.targets.codegen.schedule.narrowing import in_bfloat16, multiplies_pairs
from fxfusion.targets.codegen.schedule.planar import planar_conv, pooled_by_lines
from fxfusion.targets.codegen.schedule.scheduler import Scheduler, new_result, schedules
from fxfusion.targets.codegen.schedule.transposed import as_plain_conv
from fxfusion.targets.codegen.schedule.weights import panel_width

CHANNELS_LAST = (0, 2, 3, 1)
LONGEST_SUM = 1024  # as in vectors.h. A producer cannot add a longer one in parts.
FEW_CHANNELS = 7  # up to here, a row of the window is read as one run


@schedules(Pool)
def _pool(s: Scheduler, y: Pool) -> Tensor:
    x = y.x
    if x.ndim == 5 or (fits_by_lines(y.axes) and (_is_planar(s[x]) or type(x.shape[1]) is not int)):
        return pooled_by_lines(s, y)
    if y.takes_maximum:
        return _sliding(s, y, x, None, None)
    ones = torch.ones(x.shape[1], 1, *(axis.kernel for axis in y.axes), dtype=y.dtype, device="cpu")
    return _sliding(s, y, x, constant(ones), None)


def _is_planar(x: Lazy) -> bool:
    return next((axis for axis in reversed(x.order) if x.shape[axis] != 1), 1) != 1


def _sliding(
    s: Scheduler, y: Convolution | Pool, x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    (down, across), (count, channels, *size) = y.axes, x.shape
    panels, flops, calls = Panels(None, panel_width(s.cpu, channels)), 0, {}
    if weight:
        panels = s.constant(weight).packed(s.cpu, _channels_last(weight))
        flops = 2 * y.numel * down.kernel * across.kernel
    if (step := _producer(s, x)) and isinstance(producer := step.job, Product):
        s.steps.remove(step)
        producer.result.data = s.fresh = None
        images, flops, calls = Images(None, count, *size), flops + step.flops, step.calls
    else:
        images, producer = _images(s, x), None
    result = new_result(_pixels(y), channels, s.address(bias))
    return _launch(
        s, y, Kernel(Sliding(images, producer, down, across, channels, panels, result), flops, calls)
    )


@schedules(Convolution)
def _convolution(s: Scheduler, y: Convolution) -> Tensor:
    if s.call in s.planar:
        return planar_conv(s, y)
    if y.is_transposed:
        return as_plain_conv(y)
    is_cut = any(axis.padding < 0 for axis in y.axes)  # as a transposed conv may be
    if y.x.shape[1] == y.groups > 1 and y.ndim == 4 and not (y.has_added_zeros or is_cut):
        x, columns = y.x, y.shape[1]
        if columns > y.groups:
            x = shifted(reread(x), 1, columns, lambda i: i // (columns // y.groups))
        return _sliding(s, y, x, y.weight, y.bias)
    if (
        multiplies_pairs(s.cpu, y.weight)
        and y.groups == 1
        and y.ndim == 4
        and not (y.tile or y.has_added_zeros)
    ):
        y = replace(y, x=in_bfloat16(y.x), scaling=y.scaling or Scaling())
    job = _narrow_conv(s, y, y.scaling) if y.scaling and y.x.dtype != torch.float32 else _conv(s, y)
    flops = 2 * y.numel * math.prod(y.weight.shape[1:])
    if not y.tile:
        return _launch(s, y, Kernel(job, flops))
    tiles = y.shape[0] * ceil_div(job.y.size, y.tile) * ceil_div(job.x.size, y.tile)
    room = (y.tile + 2) ** 2 * (tiles * (job.depth + job.columns + 2 * s.cpu.lanes) + 96) + tiles
    shares = winograd.shares_tiles(example(tiles), job.depth, job.columns)
    return _launch(
        s, y, Kernel(Winograd(job, y.tile, Address(Buffer(torch.float32, room)) if shares else None), flops)
    )


def _conv(s: Scheduler, y: Convolution) -> Product:
    x, axes, (columns, depth, *kernel), groups = y.x, y.axes, y.weight.shape, y.groups
    held, merged, gate = s.constant(y.weight), _groups_to_merge(s.cpu, groups, columns // groups), None
    if y.tile:
        panels = held.transformed(s.cpu, y.tile, partial(winograd.transformed, tile=y.tile))
    elif merged > 1:
        merge = partial(_merged_groups, groups=groups, merged=merged, has_added_zeros=y.has_added_zeros)
        panels = held.transformed(s.cpu, (groups, merged), merge)
        groups, depth = groups // merged, depth * merged
    elif y.scaling:
        panels = held.packed(s.cpu, _channels_last(y.weight), may_narrow=True)
        panels = replace(panels, scales=s.address(y.scaling.scales))
    else:
        panels = held.packed(s.cpu, _channels_last(y.weight), groups)
    if groups == 1 and math.prod(kernel) == 1 and x.ndim == 4 and not any(axis.padding for axis in axes):
        x, gate = _gate(s, x)
    if _reads_runs(depth, axes[-1]) and groups == 1 and not y.tile:
        depth *= axes[-1].kernel
        x, axes = _in_runs(s, x, axes)
    return Product(
        input=_images(s, x),
        z=axes[0] if axes[2:] else Axis(1),
        y=axes[-2],
        x=axes[-1],
        depth=depth,
        columns=columns // groups,
        groups=groups,
        group_input=depth,
        group_bias=columns // groups,
        group_columns=columns // groups,
        weights=panels,
        gate=gate,
        doubts_nan=merged > 1 or y.has_added_zeros,
        result=_result(s, y),
    )


def _narrow_conv(s: Scheduler, y: Convolution, scaling: Scaling) -> Product:
    (down, across), (columns, depth, *_), dtype, zero = y.axes, y.weight.shape, y.x.dtype, scaling.zero
    if _reads_runs(depth, across):
        channels, depth = depth, depth * across.kernel
        x, (down, across) = _in_runs(s, y.x, y.axes, zero, ceil_div(missing(depth, dtype), channels))
    else:
        x = padded(y.x, 1, 0, missing(depth, dtype))
    panels = s.constant(y.weight).in_words(s.cpu, _channels_last(y.weight), depth, dtype)
    words = (depth + missing(depth, dtype)) * dtype.itemsize // 4
    return Product(
        weights=replace(panels, scales=s.address(scaling.scales)),
        input=_images(s, x),
        y=down,
        x=across,
        depth=words,
        columns=columns,
        zero=zero,
        padding=held_at(torch.full((4 * words,), zero, dtype=torch.uint8, device="cpu")) if zero else None,
        result=_result(s, y),
    )


def _channels_last(x: Tensor) -> tuple[int, ...]:
    return 0, *range(2, x.ndim), 1


def _images(s: Scheduler, x: Tensor) -> Images:
    start, (image, _, *plane, row, pixel) = s.locate(x, _channels_last(x))
    return Images(start, x.shape[0], x.shape[-2], x.shape[-1], image, row, pixel, *x.shape[2:-2], *plane)


def _pixels(y: Tensor) -> Size:
    return y.shape[0] * math.prod(y.shape[2:])


def _result(s: Scheduler, y: Convolution) -> Result:
    return new_result(_pixels(y), y.shape[1], s.address(y.bias))


def _launch(s: Scheduler, y: Tensor, step: Kernel) -> Tensor:
    s.launch(step, _pixels(y))
    assert s.fresh
    return s.written(s.fresh.address, y.shape, dense_strides(y.shape, _channels_last(y)), _channels_last(y))


def _producer(s: Scheduler, x: Tensor) -> Kernel | None:
    """The conv before this call in its group, if the sliding window can run it and nothing else needs it."""
    s.absorb(x)
    fresh, lazy = s.fresh, s[x]
    if not (fresh and fresh.is_only_heir(lazy) and len(lazy.call.users) == 1):
        return None
    if (
        not isinstance(job := fresh.step.job, Product)
        or job.groups != 1
        or job.gate
        or job.doubts_nan
        or job.z != Axis(1)
        or job.input.planes != 1
    ):
        return None
    shape = [job.input.count, job.columns, job.y.size, job.x.size]
    if (
        x.shape != shape
        or lazy.located() != loaded(fresh.address, shape, dense_strides(shape, CHANNELS_LAST)).located()
    ):
        return None
    is_widened = job.weights.format is not Format.FLOAT32 and not FORMATS[job.weights.format].is_in_words
    if is_widened or job.result.residual or job.y.kernel * job.x.kernel * job.depth > LONGEST_SUM:
        return None
    epilogue = job.result.epilogue
    return None if epilogue and (epilogue.operands or epilogue.reads_counters) else fresh.step


def _groups_to_merge(cpu: Cpu, groups: int, columns: int) -> int:
    """So many narrow groups fill a vector."""
    counts = range(1, max(1, cpu.widest // columns) + 1)
    return max(n for n in counts if groups % n == 0 and (n - 1) * columns < cpu.lanes)


def _merged_groups(weight: torch.Tensor, groups: int, merged: int, has_added_zeros: bool) -> torch.Tensor:
    """Narrow groups as the blocks on the diagonal of wider ones. Only the zeros that are added are negative."""
    weight = weight if has_added_zeros else weight + 0
    blocks = weight.flatten(2).unflatten(0, (groups // merged, merged, -1))
    diagonal = torch.eye(merged, dtype=torch.bool, device="cpu").view(merged, 1, 1, merged, 1)
    return blocks.mT.unsqueeze(-2).where(diagonal, -0.0).flatten(3).flatten(1, 2)


def _gate(s: Scheduler, x: Tensor) -> tuple[Tensor, Address | None]:
    """Takes ``image * gate`` apart, if the product is part of this call's group and has no other reader."""
    product, call = s[x].unstored, s[x].call
    if (
        isinstance(product, Pointwise)
        and product.formula == A * B
        and s.is_grouped_with(call)
        and len(call.users) == 1
    ):
        for image, gate in (product.operands, product.operands[::-1]):
            kinds = [(each.shape, each.dtype) for each in (image, gate) if isinstance(each, Tensor)]
            if kinds == [(x.shape, x.dtype), ([*x.shape[:2], 1, 1], x.dtype)]:
                return image, s.locate(s.copied(gate, range(4)), CHANNELS_LAST)[0]
    return x, None


def _reads_runs(channels: int, across: Axis) -> bool:
    return channels <= FEW_CHANNELS and across.dilation == 1 and across.kernel > 1


def _in_runs(
    s: Scheduler, x: Tensor, axes: Sequence[Axis], zero: int = 0, spare: int = 0
) -> tuple[Tensor, list[Axis]]:
    """The image and axes with which a row of the window is one tap. That may read ``spare`` pixels too far."""
    # Whole rows of zeros would be too short, so these are stored as well.
    for axis, each in enumerate(axes, 2):
        more = spare * (axis == x.ndim - 1)
        x = padded(x, axis, each.padding, each.reach + more - each.padding - x.shape[axis], zero)
    unpadded = [replace(each, padding=0) for each in axes]
    return s.copied(x, _channels_last(x)), [*unpadded[:-1], replace(unpadded[-1], kernel=1)]
