"""A copy into another layout, for which a generated loop would fetch a cache line for each element."""

from __future__ import annotations

import math

import torch

from fxfusion.targets.codegen.ir.jobs import SQUARE, Transposition
from fxfusion.targets.codegen.ir.memory import Address, Buffer
from fxfusion.targets.codegen.ir.sizes import Size, ceil_div, dense_strides, example
from fxfusion.targets.codegen.ir.steps import RowKernel
from fxfusion.targets.codegen.ir.tensors import Order
from fxfusion.targets.codegen.schedule.lazy import Lazy

SMALLEST_SIDE, FEWEST_ELEMENTS = 12, 1 << 13


def transposing(x: Lazy, buffer: Buffer, order: Order) -> RowKernel | None:
    if x.cost or example(x.numel) < FEWEST_ELEMENTS or not (found := x.located()):
        return None
    if not found[0].buffer.dtype == buffer.dtype == torch.float32:
        return None
    axes: list[tuple[Size, Size, Size]] = []  # the size, and the strides in the input and in the result
    targets = dense_strides(x.shape, order)
    for size, source, target in ((x.shape[a], found[1][a], targets[a]) for a in order if x.shape[a] != 1):
        size *= axes.pop()[0] if axes and axes[-1][1] == size * source else 1
        axes.append((size, source, target))
    down = next((axis for axis in axes[:-1] if axis[1] == 1), None)
    if not down or len(axes) > 5 or min(example(down[0]), example(axes[-1][0])) < SMALLEST_SIDE:
        return None
    *outer, across = axes
    outer.remove(down)
    sizes, source, target = map(list, zip(*[(1, 0, 0)] * (5 - len(axes)), *outer, down, across))
    squares = math.prod([*sizes[:3], *(ceil_div(side, SQUARE) for side in sizes[3:])])
    work = math.prod(min(SQUARE, example(side)) for side in sizes[3:])
    return RowKernel(
        Transposition(found[0], sizes, source, target, Address(buffer)), squares, work, buffer, {}
    )
