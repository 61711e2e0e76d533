"""Products, convs and tables in int8, int4 or bfloat16, and the ops that make their inputs narrow."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from fxfusion.targets.codegen.formats import (
    FORMATS,
    GROUP,
    SCALE_BYTES,
    SMALLEST_STEP,
    format_of,
    format_of_blocks,
)
from fxfusion.targets.codegen.forms.pointwise import apply, check_fits
from fxfusion.targets.codegen.forms.table import FLOAT, INTEGERS, Call, fixed, form, frozen, require
from fxfusion.targets.codegen.forms.windows import window_axes
from fxfusion.targets.codegen.ir.expressions import A, B, C, D, Op
from fxfusion.targets.codegen.ir.jobs import MAX_CHANNELS
from fxfusion.targets.codegen.ir.layers import (
    Convolution,
    MatrixProduct,
    Narrow,
    Range,
    Scaling,
    Watch,
    in_range,
)
from fxfusion.targets.codegen.ir.reductions import extreme, mean
from fxfusion.targets.codegen.ir.sizes import Size
from fxfusion.targets.codegen.ir.tensors import (
    Counting,
    LookedUp,
    Tensor,
    Use,
    as_given,
    hinted,
    pointwise,
    reread,
    reshaped,
)


def _narrow(x: Tensor, dtype: torch.dtype, range: Range | None = None, watch: Watch | None = None) -> Tensor:
    require(x.dtype in FLOAT, "its input is not in floating point")
    return Narrow(x.shape, dtype, x, range, watch)


@form("fxfusion::quantize", (torch.uint8,))
def _quantize(call: Call, input: Tensor, factor: float, zero: int, low: int, high: int) -> Tensor:
    require(0 <= low <= high <= 255 and 0 <= zero <= 255, "its range is not within uint8")
    check_fits(factor, torch.float32)
    return _narrow(input, call.dtype, Range(float(factor), zero, low, high))


@form("fxfusion::to_bfloat16", (torch.bfloat16,))
def _to_bfloat16(call: Call, input: Tensor) -> Tensor:
    return _narrow(input, call.dtype)


@form("fxfusion::quantize_rows", (torch.uint8, *FLOAT))
def _quantize_rows(call: Call, input: Tensor) -> list[Tensor]:
    require(input.dtype in FLOAT and input.ndim, "its input is not rows in floating point")
    x = reread(input)
    lows, highs = (extreme(x, [x.ndim - 1], highest) for highest in (False, True))
    steps = apply(call, Op.AT_LEAST((A - B) / 255, C), highs, lows, SMALLEST_STEP, dtype=x.dtype)
    steps = hinted(steps, Use.STORED_BY_ROWS)
    above, factor = apply(call, A - B, x, lows, dtype=x.dtype), apply(call, 1 / A, steps, dtype=x.dtype)
    return [in_range(above, factor, 0, 0, 255), steps, lows]


def _check(input: Tensor, weight: Tensor, zero: int, *of_each_column: Tensor | None) -> None:
    held = frozen(weight)
    require(
        not FORMATS[format_of(weight.dtype, input.dtype)].is_exact, "no kernel multiplies these two dtypes"
    )
    require(0 <= zero <= 255 * (input.dtype == torch.uint8), "its zero is not a value of its input")
    if input.dtype == torch.uint8 and 255 * 128 * math.prod(weight.shape[1:]) >= 2**31:
        require(255 * held.flatten(1).short().abs().sum(1).max() < 2**31, "its sums could overflow 32 bits")
    for each in filter(None, of_each_column):
        require(each.shape == weight.shape[:1] and each.dtype in FLOAT, "it lacks a float32 for each column")


@form("fxfusion::quantized_linear")
def _linear(
    call: Call, input: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, zero: int,
    steps: Tensor | None, lows: Tensor | None,
) -> Tensor:  # fmt: skip
    if weight.dtype != torch.int8:
        input, weight = as_given(input), as_given(weight)
    _check(input, weight, zero, bias, scales)
    scaling = Scaling(scales, zero)
    if steps and lows:
        require(input.dtype == torch.uint8, "it has steps for an input that is not uint8")
        for each in (steps, lows):
            require(
                each.shape == [*input.shape[:-1], 1] and each.dtype in FLOAT, "it lacks a step for each row"
            )
        scaling = Scaling(scales, 0, steps, lows)
    return MatrixProduct(call.shape, call.dtype, input, weight, (0, 1), 1, weight.shape[0], bias, scaling)


@form("fxfusion::grouped_linear")
def _grouped_linear(
    call: Call, input: Tensor, blocks: Tensor, factors: Tensor, bias: Tensor | None
) -> Tensor:
    format_of_blocks(frozen(blocks).shape, blocks.dtype)
    require(
        frozen(factors).shape == (GROUP * blocks.shape[1],) and factors.dtype in FLOAT,
        "it lacks a factor for each channel",
    )
    columns = blocks.shape[0]
    require(
        not bias or (bias.shape, bias.dtype) == ([columns], call.dtype), "it lacks a bias for each column"
    )
    return MatrixProduct(
        call.shape, call.dtype, input, blocks, (0, 1, 2), 1, columns, bias, Scaling(factors=factors)
    )


@form("fxfusion::grouped_embedding")
def _grouped_embedding(call: Call, blocks: Tensor, indices: Tensor) -> Tensor:
    bits = FORMATS[format_of_blocks(blocks.shape, blocks.dtype)].bits
    require(indices.dtype in INTEGERS, "an index is a mask")
    shape = [*indices.shape, blocks.shape[1], 8 // bits, GROUP * bits // 8]

    def byte(place: Callable[[Size], Size]) -> Tensor:
        return LookedUp(
            shape, blocks.dtype, blocks, {0: indices}, lambda i: (i[:-3], [0, i[-3], place(i[-1])])
        )

    half = Counting(shape, torch.int32, lambda index: index[-2])
    weight = C - 128 if bits == 8 else Op.TO_FLOAT(C & Op.SELECT(D, 240, 15)) * Op.SELECT(D, 1 / 16, 1.0) - 8
    operands = byte(lambda _: 0), byte(lambda _: 1), byte(lambda b: SCALE_BYTES + b), half
    values = pointwise(
        Op.FROM_BFLOAT16(A + B * 256) * weight, *operands, dtype=call.dtype, within=torch.int32
    )
    return reshaped(hinted(values, Use.STORED), call.shape)


@form("fxfusion::quantized_conv2d")
def _conv(
    call: Call, input: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, zero: int, stride: Any,
    padding: Any, dilation: Any,
) -> Tensor:  # fmt: skip
    input, weight = as_given(input), as_given(weight)
    _check(input, weight, zero, bias, scales)
    require(input.ndim == 4, "its input is not a batch of images")
    fixed(input.shape[1])
    require(weight.shape[1] < MAX_CHANNELS, "it has too many channels")
    axes = window_axes(call, 2, weight.shape[2:], stride, dilation, padding)
    shape = [input.shape[0], *call.shape[1:]]
    return Convolution(shape, call.dtype, input, weight, bias, axes, scaling=Scaling(scales, zero))


@form("fxfusion::int8_conv2d")
def _int8_conv(
    call: Call, input: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor, factor: float, zero: int,
    slack: float, faint: float, stride: Any, padding: Any, dilation: Any,
) -> Tensor:  # fmt: skip
    check_fits(factor, torch.float32)
    if not slack:
        steps = apply(call, A * B, reread(input), factor)
        size = mean(apply(call, A * A, steps), range(input.ndim))
        steps = apply(call, Op.SELECT(B < C, A, Op.ROUND(A)), steps, size, faint**2)
        return _conv(call, steps, weight, bias, scales, 0, stride, padding, dilation)
    narrow = _narrow(input, torch.uint8, Range(float(factor), zero), Watch(slack, faint))
    return _conv(call, narrow, weight, bias, scales, zero, stride, padding, dilation)
