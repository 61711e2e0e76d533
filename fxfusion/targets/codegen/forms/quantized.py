"""Products and convs in int8 or bfloat16, and the ops that make their inputs narrow."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from fxfusion.targets.codegen.forms.pointwise import apply
from fxfusion.targets.codegen.forms.products import product
from fxfusion.targets.codegen.forms.reductions import SUM, extreme, mean
from fxfusion.targets.codegen.forms.table import FLOAT, fixed, form, require
from fxfusion.targets.codegen.forms.windows import (
    MAX_CHANNELS,
    images,
    in_runs,
    launch,
    reads_runs,
    window_axes,
)
from fxfusion.targets.codegen.lowering import Lowering
from fxfusion.targets.codegen.program import Code, Kernel
from fxfusion.targets.codegen.quantized import SMALLEST_STEP
from fxfusion.targets.codegen.scalars import Address, Buffer, literal
from fxfusion.targets.codegen.sizes import ceil_div
from fxfusion.targets.codegen.tensors import Tensor, in_memory, padded, reshaped
from fxfusion.targets.codegen.weights import WORD_GROUP_BYTES, Panels, held_at

WEIGHT_FOR = {torch.uint8: torch.int8, torch.bfloat16: torch.bfloat16, torch.float32: torch.int8}


def _copied_by_kernel(k: Lowering, x: Tensor, dtype: torch.dtype, **fields: Any) -> Tensor | None:
    """Has the kernel that computes x make the narrow copy too, of each block while that is in the cache."""
    require(x.dtype in FLOAT, "its input is not float32")
    k.absorb(x)
    if not (found := x.located()):
        return None
    (buffer, offset), strides = found
    if "clipping_cost" in fields and x.numel != buffer.size:
        return None  # the rest of the result has another range
    for step in reversed(k.steps):
        result = step.job.get("conv", step.job)["result"] if isinstance(step, Kernel) else None
        if isinstance(result, dict) and result["data"].buffer is buffer and "copy" not in result:
            copy = Buffer(dtype, buffer.size)
            result["copy"], k.fresh = {"data": Address(copy), **fields}, None
            step.calls.update({k.call: None} if k.dtype == dtype else {})
            return replace(in_memory(Address(copy, offset), x.shape, strides, x.age), order=x.order)
    return None


def _bytes(k: Lowering, x: Tensor, factor: Any, zero: int, low: int, high: int) -> Tensor:
    formula = "(int)(rounded_within({} * {}, {}, {}) + {})"
    return apply(
        k, formula, x, factor, low - zero, high - zero, zero, dtype=torch.uint8, within=torch.float32
    )


@form("fxfusion::quantize", (torch.uint8,))
def _quantize(k: Lowering, input: Tensor, factor: float, zero: int, low: int, high: int) -> Tensor:
    require(0 <= low <= high <= 255 and 0 <= zero <= 255, "its range is not within uint8")
    numbers: dict[str, Any] = {"factor": float(factor), "zero": zero, "low": low, "high": high}
    return _copied_by_kernel(k, input, k.dtype, format=Code("INT8_QUADS"), **numbers) or _bytes(
        k, input, *numbers.values()
    )


@form("fxfusion::to_bfloat16", (torch.bfloat16,))
def _to_bfloat16(k: Lowering, input: Tensor) -> Tensor:
    copy = _copied_by_kernel(k, input, k.dtype, format=Code("BFLOAT16_PAIRS"))
    return copy or apply(k, "to_bfloat16({})", input, within=torch.float32)


@form("fxfusion::quantize_rows", (torch.uint8, *FLOAT))
def _quantize_rows(k: Lowering, input: Tensor) -> list[Tensor]:
    require(input.dtype in FLOAT and input.ndim, "its input is not rows of float32")
    x = k.shared(input)
    lows, highs = (extreme(k, x, [x.ndim - 1], name) for name in ("min", "max"))
    steps = apply(k, "at_least(({} - {}) / 255, {})", highs, lows, SMALLEST_STEP, dtype=torch.float32)
    steps = k.reduced(
        steps, x.ndim - 1, SUM, torch.float32
    )  # of one number, so that it is stored by the same rows
    above, factor = apply(k, "{} - {}", x, lows, dtype=x.dtype), apply(k, "1 / {}", steps, dtype=x.dtype)
    return [_bytes(k, above, factor, 0, 0, 255), steps, lows]


def _check(input: Tensor, weight: Tensor, zero: int, *of_each_column: Tensor | None) -> None:
    require(weight.constant, "its weight is not a frozen constant")
    require(WEIGHT_FOR.get(input.dtype) == weight.dtype, "no kernel multiplies these two dtypes")
    require(0 <= zero <= 255 * (input.dtype == torch.uint8), "its zero is not a value of its input")
    if input.dtype == torch.uint8 and 255 * 128 * math.prod(weight.shape[1:]) >= 2**31:
        sizes = weight.constant.plain.flatten(1).short().abs().sum(1)
        require(255 * sizes.max() < 2**31, "its sums could overflow 32 bits")
    for each in filter(None, of_each_column):
        require(each.shape == weight.shape[:1] and each.dtype in FLOAT, "it lacks a float32 for each column")


def _with_scales(k: Lowering, panels: Panels, scales: Tensor | None) -> Panels:
    return replace(panels, fields=panels.fields | {"scales": scales and k.locate(scales)[0]})


def _missing(input: Tensor, count: int) -> int:
    """How many elements so many lack, to be whole groups of words."""
    return -count % (WORD_GROUP_BYTES // input.dtype.itemsize)


@form("fxfusion::quantized_linear")
def _linear(
    k: Lowering, input: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, zero: int,
    steps: Tensor | None, lows: Tensor | None,
) -> Tensor:  # fmt: skip
    _check(input, weight, zero, bias, scales)
    (columns, depth), fields = weight.shape, {"zero": zero}
    if steps and lows:
        require(input.dtype == torch.uint8, "it has steps for an input that is not uint8")
        fields["zero"] = 0
        for name, each in (("steps", steps), ("lows", lows)):
            require(
                each.shape == [*input.shape[:-1], 1] and each.dtype in FLOAT, "it lacks a step for each row"
            )
            fields[name] = k.locate(reshaped(each, [each.numel]))[0]  # type: ignore[assignment]
    if input.dtype in FLOAT:
        panels = weight.constant.packed(k.cpu, (0, 1))
    else:
        panels, k.uses_dots = weight.constant.in_words(k.cpu, (0, 1), depth), True
        input = padded(input, input.ndim - 1, 0, _missing(input, depth))
    return product(k, input, _with_scales(k, panels, scales), 1, columns, bias, **fields)


@form("fxfusion::quantized_conv2d")
def _conv(
    k: Lowering, input: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, zero: int, stride: Any,
    padding: Any, dilation: Any,
) -> Tensor:  # fmt: skip
    _check(input, weight, zero, bias, scales)
    require(input.ndim == 4 and input.dtype not in FLOAT, "its input is not a batch of narrow images")
    columns, depth, *kernel = weight.shape
    fixed(input.shape[1])
    require(depth < MAX_CHANNELS, "it has too many channels")
    down, across = window_axes(k, 2, kernel, stride, dilation, padding)
    flops = 2 * math.prod(k.shape) * depth * math.prod(kernel)
    if reads_runs(depth, across):
        channels, depth = depth, depth * across.kernel
        x, down, across = in_runs(k, input, down, across, zero, ceil_div(_missing(input, depth), channels))
    else:
        x = padded(input, 1, 0, _missing(input, depth))
    panels, k.uses_dots = _with_scales(k, weight.constant.in_words(k.cpu, (0, 2, 3, 1), depth), scales), True
    words = (depth + _missing(input, depth)) * input.dtype.itemsize // 4
    job = {"input": images(k, x), "y": down, "x": across, "depth": words, "columns": columns, "groups": 1}
    job |= {"weights": panels.job, "zero": zero}
    if zero:
        job["padding"] = held_at(torch.full((4 * words,), zero, dtype=torch.uint8, device="cpu"))
    return launch(k, Kernel("product", job, flops), job, columns, bias)


def _watched_bytes(k: Lowering, x: Tensor, factor: float, zero: int, slack: float, faint: float) -> Tensor:
    """x in uint8. What that cuts off is noted, so that the region can give up."""
    numbers: dict[str, Any] = {"factor": factor, "zero": zero, "low": 0, "high": 255}
    cost = Code(f"{literal(slack**-2, torch.float32).text} / ({x.numel})")
    if copy := _copied_by_kernel(k, x, torch.uint8, format=Code("INT8_QUADS"), clipping_cost=cost, **numbers):
        return copy
    squares = apply(k, "square_beyond({} * {}, {}, {})", k.shared(x), factor, -zero, 255 - zero)
    # An image in other units than the calibration's comes in through a loop, so only this asks if it is faint.
    cut, size = (
        mean(k, each, range(x.ndim)) for each in (squares, apply(k, "{0} * {1} * ({0} * {1})", x, factor))
    )
    share = apply(
        k, "note_clipping(frame, {2} > 0 && {2} < {3} ? 1 : {0} * {1})", cut, slack**-2, size, faint**2
    )
    k.copied(share, share.order)
    return _bytes(k, x, *numbers.values())


@form("fxfusion::int8_conv2d")
def _int8_conv(
    k: Lowering, input: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor, factor: float, zero: int,
    slack: float, faint: float, stride: Any, padding: Any, dilation: Any,
) -> Tensor:  # fmt: skip
    if (key := (input, float(factor), zero, slack, faint)) not in k.narrowed:
        k.narrowed[key] = _watched_bytes(k, *key)
    return _conv(k, k.narrowed[key], weight, bias, scales, zero, stride, padding, dilation)
