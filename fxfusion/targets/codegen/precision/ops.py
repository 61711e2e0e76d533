"""The ops of a graph in int8, int4 or bfloat16. Saved modules refer to them by their names.

Each body says what the op computes, and runs only where no kernel does.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfusion import ops
from fxfusion.targets.codegen.formats import GROUP, SCALE_BYTES, SMALLEST_STEP


def quantize(input: Tensor, factor: float, zero: int, low: int, high: int) -> Tensor:
    """A NaN gives ``low``, as in the models that come with this step."""
    return ((input.float() * factor).round() + zero).nan_to_num(low).clamp(low, high).byte().contiguous()


def quantize_rows(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q, steps and lows, where q * steps + lows is near the input. Each row has a step and a low of its own."""
    input = input.float()
    lows = input.amin(-1, keepdim=True)
    steps = ((input.amax(-1, keepdim=True) - lows) / 255).clamp(min=SMALLEST_STEP)
    return quantize((input - lows) * (1 / steps), 1, 0, 0, 255), steps.contiguous(), lows.contiguous()


def to_bfloat16(input: Tensor) -> Tensor:
    return input.bfloat16().contiguous()


def quantized_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None, zero: int = 0,
    steps: Tensor | None = None, lows: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """In float32. Both operands are bfloat16, or the weight is int8 and has a scale for each row.

    With int8 weights the input is float32, or it is uint8 and stands for q - zero or for q * steps + lows.
    """
    x = input.float() - zero if steps is None or lows is None else input * steps + lows
    return _finished(F.linear(x, weight.float()), scales, bias, 0)


def grouped_linear(input: Tensor, blocks: Tensor, factors: Tensor, bias: Tensor | None) -> Tensor:
    """In the dtype of the input, which is multiplied by the factors and rounded to int8 with a step for each group."""
    groups = (input.float() * factors).unflatten(-1, (-1, GROUP))
    steps = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=SMALLEST_STEP)
    sums = F.linear(((groups / steps).round() * steps).flatten(-2), _weights_of(blocks))
    return _finished(sums, None, bias, 0).to(input.dtype)


def grouped_embedding(blocks: Tensor, indices: Tensor) -> Tensor:
    """In float32."""
    return _weights_of(F.embedding(indices, blocks.flatten(1)).unflatten(-1, blocks.shape[1:]))


def _weights_of(blocks: Tensor) -> Tensor:
    """A block is a scale in bfloat16, and then its group's weights as in groups.c."""
    scales, weights = blocks[..., :SCALE_BYTES].contiguous().view(torch.bfloat16), blocks[..., SCALE_BYTES:]
    if weights.shape[-1] == GROUP:
        return ((weights.float() - 128) * scales).flatten(-2)
    return ((torch.cat([weights & 15, weights >> 4], -1).float() - 8) * scales).flatten(-2)


def quantized_conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, zero: int, stride: list[int],
    padding: list[int], dilation: list[int],
) -> Tensor:  # fmt: skip
    """In float32. Both operands are bfloat16, or the input stands for q - zero and the weight is int8."""
    sums = F.conv2d(input.float() - zero, weight.float(), None, stride, padding, dilation)
    return _finished(sums, scales, bias, 2)


def int8_conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor, factor: float, zero: int, slack: float,
    faint: float, stride: list[int], padding: list[int], dilation: list[int],
) -> Tensor:  # fmt: skip
    """A conv of ``input * factor``, rounded to whole steps, with an int8 weight. An input whose root
    mean square is below ``faint`` steps is not rounded.

    A kernel clips the steps to uint8, with this zero. It may while the root mean square of what it cuts off is below
    ``slack``, which all such convs of a region share. With no slack, it multiplies in float32 and clips nothing.
    """
    steps = input.float() * factor
    steps = steps.where(steps.square().mean() < faint**2, steps.round())
    return quantized_conv2d(steps, weight, bias, scales, 0, stride, padding, dilation)


def _finished(sums: Tensor, scales: Tensor | None, bias: Tensor | None, later_axes: int) -> Tensor:
    sums = sums if scales is None else sums * scales.view(-1, *[1] * later_axes)
    return (sums if bias is None else sums + bias.view(-1, *[1] * later_axes)).contiguous()


_LAYERS = quantized_linear, grouped_linear, grouped_embedding, quantized_conv2d, int8_conv2d
for _body in (quantize, quantize_rows, to_bfloat16, *_LAYERS):
    _op = torch.library.custom_op(f"fxfusion::{_body.__name__}", _body, mutates_args=())
    _op.register_fake(_body)
    ops.declare(_op, ops.ANY_LAYOUT, ops.NO_GRADIENT, ops.CONTINUOUS_AT_ZERO)
    if _body in (quantize, to_bfloat16):
        ops.declare(_op, ops.POINTWISE)  # so that layers with the same input share one call
    if _body is not quantize:
        ops.declare(_op, ops.KEEPS_NAN)
