"""Schedules matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fxfusion.targets.codegen.formats import FORMATS, GROUP, missing
from fxfusion.targets.codegen.ir.jobs import Axis, Images, Panels, Product
from fxfusion.targets.codegen.ir.layers import MatrixProduct, Scaling
from fxfusion.targets.codegen.ir.memory import Address
from fxfusion.targets.codegen.ir.sizes import Index, Size, ceil_div, dense_strides
from fxfusion.targets.codegen.ir.steps import Kernel
from fxfusion.targets.codegen.ir.tensors import Tensor, padded, permuted, reread, reshaped
from fxfusion.targets.codegen.schedule.narrowing import in_bfloat16, multiplies_pairs
from fxfusion.targets.codegen.schedule.scheduler import Scheduler, new_result, schedules
from fxfusion.targets.codegen.schedule.weights import panel_width


@schedules(MatrixProduct)
def _matrix_product(s: Scheduler, y: MatrixProduct) -> Tensor:
    x, scaling, depth = y.x, y.scaling or Scaling(), y.x.shape[-1]
    steps, lows = (s.address(each and reshaped(each, [each.numel])) for each in (scaling.steps, scaling.lows))
    if y.weight_axes is None:
        panels = _packed_on_each_call(s, y.weight)
    elif y.weight.dtype == torch.uint8:
        panels = panels_of_matrix(s, y.weight)
    elif len(y.weight_axes) == 2 and multiplies_pairs(s.cpu, y.weight):
        panels = panels_of_matrix(s, y.weight, y.weight_axes)
        x = padded(in_bfloat16(x), x.ndim - 1, 0, missing(depth, torch.bfloat16))
    elif x.dtype == torch.float32:
        panels = s.constant(y.weight).packed(s.cpu, y.weight_axes, y.groups, True, len(y.weight_axes) == 3)
    else:
        panels = s.constant(y.weight).in_words(s.cpu, y.weight_axes, depth, x.dtype)
        x = padded(x, x.ndim - 1, 0, missing(depth, x.dtype))
    job, flops = product_job(
        s, x, replace(panels, scales=s.address(scaling.scales)), y.groups, y.columns, y.bias
    )
    job.zero, job.steps, job.lows, job.gate = scaling.zero, steps, lows, s.address(scaling.factors)
    s.launch(Kernel(job, flops), job.groups * job.group_rows)
    assert job.result.data
    return s.written(job.result.data, y.shape, dense_strides(y.shape))


def panels_of_matrix(s: Scheduler, weight: Tensor, axes: Sequence[int] = (0, 1)) -> Panels:
    """Of a constant in floating point or in blocks, as a product reads it."""
    if weight.dtype == torch.uint8:
        return s.constant(weight).in_groups(s.cpu)
    if multiplies_pairs(s.cpu, weight):
        return s.constant(weight).in_words(s.cpu, axes, weight.shape[axes[1]], torch.bfloat16)
    return s.constant(weight).packed(s.cpu, axes, may_narrow=True)


def product_job(
    s: Scheduler, x: Tensor, panels: Panels, groups: Size, columns: Size, bias: Tensor | None
) -> tuple[Product, Size]:
    """Also gives its number of operations."""
    rows, depth = math.prod(x.shape[:-1] if groups == 1 else x.shape[-2:-1]), x.shape[-1]
    start, strides = _rows_of(s, x, [groups, rows, depth])
    added, bias_strides = _rows_of(s, bias, [math.prod(bias.shape[:-1]), columns]) if bias else (None, [0])
    job = Product(
        input=Images(start, 1, 1, rows, pixel_stride=strides[1]),
        y=Axis(1),
        x=Axis(rows),
        depth=depth // (GROUP if FORMATS[panels.format].bits else 4 // x.dtype.itemsize),
        columns=columns,
        groups=groups,
        group_input=strides[0],
        group_bias=bias_strides[0],
        group_rows=rows,
        weights=panels,
        result=new_result(groups * rows, columns, added),
    )
    return job, 2 * groups * rows * depth * columns


def _packed_on_each_call(s: Scheduler, matrices: Tensor) -> Panels:
    groups, depth, columns = matrices.shape
    width = panel_width(s.cpu, columns)
    count = ceil_div(columns, width)
    whole = padded(reread(matrices), 2, 0, count * width - columns)
    cut = permuted(reshaped(whole, [groups, depth, count, width]), [0, 2, 1, 3])
    return Panels(s.address(s.copied(cut, range(4))), width)


def _rows_of(s: Scheduler, x: Tensor, shape: Index) -> tuple[Address, list[Size]]:
    s.absorb(x)
    if (found := s.found(rows := reshaped(x, shape))) is None and x.constant is None:
        s[x].become(s[s.copied(x, range(x.ndim))])  # so that its other readers compute it no more
        rows = reshaped(x, shape)
    return found if found and found[1][-1] == 1 else s.locate(rows)
