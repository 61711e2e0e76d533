"""Pooling, over one to three axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fxfusion.targets.codegen.forms.pointwise import apply
from fxfusion.targets.codegen.forms.table import Call, fixed, form, require
from fxfusion.targets.codegen.forms.windows import as_image, window_axes
from fxfusion.targets.codegen.ir.expressions import A, B, Op
from fxfusion.targets.codegen.ir.jobs import Axis, fits_by_lines
from fxfusion.targets.codegen.ir.layers import Pool
from fxfusion.targets.codegen.ir.reductions import SUM, extreme, mean, reduced
from fxfusion.targets.codegen.ir.sizes import Index, Size, ceil_div, least, most, never_negative
from fxfusion.targets.codegen.ir.tensors import (
    Counting,
    Order,
    Tensor,
    moved,
    reread,
    reshaped,
    resized,
)

for _rank in (1, 2, 3):

    @form(f"max_pool{_rank}d")
    def _max_pool(
        call: Call, input: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool,
        rank: int = _rank,
    ) -> Tensor:  # fmt: skip
        axes = window_axes(call, rank, kernel_size, stride, dilation, padding)
        return reshaped(_pooled(as_image(input, rank), axes, True), call.shape)

    @form(f"avg_pool{_rank}d")
    def _avg_pool(
        call: Call, input: Tensor, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool,
        count_include_pad: bool, divisor_override: int | None = None, rank: int = _rank,
    ) -> Tensor:  # fmt: skip
        axes = window_axes(call, rank, kernel_size, stride, [1], padding)
        return _averaged(call, input, rank, axes, count_include_pad, divisor_override)

    @form(f"adaptive_avg_pool{_rank}d")
    def _adaptive_avg_pool(call: Call, input: Tensor, output_size: Any, rank: int = _rank) -> Tensor:
        sizes = _changed_sizes(input, call.shape, rank)
        if all(new == 1 for _, new in sizes.values()):
            return mean(input, sizes)
        fixed(*input.shape[-rank:], *call.shape[-rank:])
        if all(old % new == 0 for old, new in sizes.values()):
            kernel = [old // new for old, new in zip(input.shape[-rank:], call.shape[-rank:])]
            return _averaged(call, input, rank, window_axes(call, rank, kernel, kernel, [1], [0]), True, None)
        for axis, (_, new) in sizes.items():
            input = _uneven_mean(call, input, axis, new)
        return input

    @form(f"adaptive_max_pool{_rank}d", (torch.float32, torch.int64))
    def _adaptive_max_pool(call: Call, input: Tensor, output_size: Any, rank: int = _rank) -> list[Any]:
        require(1 not in call.read, "its indices are read")
        for axis, (old, new) in _changed_sizes(input, call.shape[0], rank).items():
            fixed(*(old, new) if new != 1 else ())
            windows, axes = (input, [axis]) if new == 1 else (_uneven_windows(input, axis, new), [axis + 1])
            input = reshaped(extreme(windows, axes, highest=True), resized(input.shape, axis, new))
        return [input, None]


def _pooled(x: Tensor, axes: Sequence[Axis], takes_maximum: bool) -> Tensor:
    if not fits_by_lines(axes):
        require(len(axes) == 2, "its window is too large")
        fixed(x.shape[1])
    return Pool([*x.shape[:2], *(axis.size for axis in axes)], x.dtype, x, axes, takes_maximum)


def _averaged(
    call: Call, input: Tensor, rank: int, axes: Sequence[Axis], counts_padding: bool, divisor: Any
) -> Tensor:
    def taps(index: Index) -> Size:
        count = 1
        for i, axis, size in zip(index, axes[-rank:], input.shape[-rank:]):
            start, margin = i * axis.stride - axis.padding, axis.padding * counts_padding
            count *= least(start + axis.kernel, size + margin) - most(start, -margin)
        return count

    fixed(divisor)
    sums = reshaped(_pooled(as_image(input, rank), axes, False), call.shape)
    sizes = zip(axes[-rank:], input.shape[-rank:])
    if all(
        never_negative(size + 2 * a.padding - a.reach) and (counts_padding or not a.padding)
        for a, size in sizes
    ):
        divisor = divisor or math.prod(axis.kernel for axis in axes)
    return apply(call, A / B, sums, divisor or Counting(call.shape[-rank:], torch.float32, taps))


def _changed_sizes(x: Tensor, shape: Index, rank: int) -> dict[int, tuple[Size, Size]]:
    return {
        axis: (x.shape[axis], shape[axis])
        for axis in range(x.ndim - rank, x.ndim)
        if x.shape[axis] != shape[axis]
    }


def _ends(i: Size, old: int, new: int) -> tuple[Size, Size]:
    return i * old // new, ceil_div((i + 1) * old, new)


def _uneven_windows(x: Tensor, axis: int, new: int) -> Tensor:
    """With the window's elements on one more axis. A short window repeats its last."""
    old = x.shape[axis]
    longest = max(stop - start for start, stop in (_ends(i, old, new) for i in range(new)))

    def source(index: Index) -> Index:
        start, stop = _ends(index[axis], old, new)
        return [*index[:axis], least(start + index[axis + 1], stop - 1), *index[axis + 2 :]]

    def order(own: Order) -> Order:
        return [
            new for each in own for new in ((each, each + 1) if each == axis else (each + (each > axis),))
        ]

    return moved(reread(x), [*x.shape[:axis], new, longest, *x.shape[axis + 1 :]], source, order)


def _uneven_mean(call: Call, x: Tensor, axis: int, new: int) -> Tensor:
    def length(index: Index) -> Size:
        start, stop = _ends(index[0], x.shape[axis], new)
        return stop - start

    windows, later = _uneven_windows(x, axis, new), [1] * (x.ndim - axis - 1)
    room = Counting(
        [new, windows.shape[axis + 1], *later], torch.int64, lambda index: length(index) - index[1]
    )
    inside = apply(call, Op.SELECT(A > 0, B, 0), room, windows, within=[torch.int64, x.dtype])
    sums = reshaped(reduced(inside, [axis + 1], SUM, x.dtype), resized(x.shape, axis, new))
    return apply(call, A / B, sums, Counting([new, *later], x.dtype, length))
