"""Reductions, and the norms and softmaxes that are made of them. Their loops share rows, and so one pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from fxfusion.targets.codegen.forms.layout import axis_of
from fxfusion.targets.codegen.forms.pointwise import BOOL, apply, per_channel
from fxfusion.targets.codegen.forms.table import FLOAT, INTEGERS, NUMBERS, Call, fixed, form, require
from fxfusion.targets.codegen.ir.expressions import A, B, C, Expression, Op
from fxfusion.targets.codegen.ir.reductions import (
    ALL,
    ANY,
    SUM,
    Reduction,
    RunningSum,
    count,
    extreme,
    mean,
    reduced,
)
from fxfusion.targets.codegen.ir.sizes import Index
from fxfusion.targets.codegen.ir.tensors import Tensor, Use, expanded, hinted, reread, reshaped


def _axes(x: Tensor, dim: Any) -> list[int]:
    dims = [dim] if type(dim) is int else dim
    return [axis_of(x, each) for each in dims] if dims else list(range(x.ndim))


def _precise_mean(x: Tensor, axes: Iterable[int]) -> Tensor:
    """In float64. It is exact for equal numbers, where a norm would magnify its rounding by 1 / sqrt(eps)."""
    return mean(x, axes, torch.float64)


def _centred(call: Call, x: Tensor, centre: Tensor) -> Tensor:
    """Takes off the centre in two parts, since the first alone may be as far from it as the values are."""
    return apply(call, A - B - C, x, centre, apply(call, A - Op.TO_FLOAT(A), centre, within=torch.float64))


@form("sum", (*FLOAT, torch.int64))
def _sum(call: Call, input: Tensor, dim: Any, keepdim: bool) -> Tensor:
    x = input if input.dtype == call.dtype else apply(call, A, input)
    return reshaped(reduced(x, _axes(x, dim), SUM, call.dtype), call.shape)


@form("mean")
def _mean(call: Call, input: Tensor, dim: Any, keepdim: bool) -> Tensor:
    return reshaped(mean(input, _axes(input, dim)), call.shape)


for _name in ("max", "min"):
    form(f"a{_name}", NUMBERS)(
        lambda call, input, dim, keepdim, name=_name: reshaped(
            extreme(input, _axes(input, dim), name == "max"), call.shape
        )
    )

for _name, _how in (("any", ANY), ("all", ALL)):

    @form(_name, BOOL)
    def _logical(
        call: Call, input: Tensor, dim: Any = None, keepdim: bool = False, how: Reduction = _how
    ) -> Tensor:
        require(dim != [], "it has an empty list of axes")
        return reshaped(reduced(apply(call, A, input), _axes(input, dim), how, torch.bool), call.shape)


for _name, _formula in (("var", A), ("std", Op.WIDE_SQRT(A))):

    @form(_name)
    def _spread(
        call: Call, input: Tensor, dim: Any, keepdim: bool, correction: Any, formula: Expression = _formula
    ) -> Tensor:
        """In float64 throughout, as in torch."""
        fixed(correction)
        axes = _axes(input, dim)
        centre = _precise_mean(reread(input), axes)
        squares = apply(call, (A - B) * (A - B), input, centre, dtype=torch.float64)
        total, divisor = (
            reduced(squares, axes, SUM, torch.float64),
            Op.SELECT(B > C, B - C, 0) if correction else B,
        )
        variance = apply(call, A / divisor, total, count(input, axes), correction or 0, dtype=torch.float64)
        return reshaped(apply(call, formula, variance, within=torch.float64), call.shape)


def _finite(call: Call, variance: Tensor) -> Tensor:
    """Where squares overflow, each of torch's kernels has an answer of its own, so torch is asked."""
    return apply(call, Op.FINITE_ONLY(A), variance)


@form("linalg_vector_norm")
def _vector_norm(call: Call, input: Tensor, ord: Any, dim: Any, keepdim: bool) -> Tensor:
    axes = _axes(input, dim)
    require(ord == 2 and count(input, axes) != 1, "it is not the Euclidean norm of several numbers")
    squares = reduced(apply(call, A * A, input), axes, SUM, torch.float32)
    return reshaped(apply(call, Op.SQRT(A), squares), call.shape)


def _scaled(call: Call, x: Tensor, variance: Tensor, eps: float, weight: Any, bias: Any = None) -> Tensor:
    x = apply(call, A * B, x, apply(call, 1 / Op.SQRT(A + B), _finite(call, variance), eps))
    if bias:
        return apply(call, Op.MULTIPLY_ADD(A, B, C), x, weight or 1, bias)
    return apply(call, A * B, x, weight) if weight else x


@form("layer_norm")
def _layer_norm(
    call: Call,
    input: Tensor,
    normalized_shape: Index,
    weight: Any,
    bias: Any,
    eps: float,
    cudnn_enable: bool,
) -> Tensor:
    axes = range(input.ndim - len(normalized_shape), input.ndim)
    centred = _centred(call, input, _precise_mean(reread(input), axes))
    return _scaled(call, centred, mean(apply(call, A * A, centred), axes), eps, weight, bias)


@form("rms_norm")
def _rms_norm(call: Call, input: Tensor, normalized_shape: Index, weight: Any, eps: float | None) -> Tensor:
    squares = apply(call, A * A, reread(input))
    variance = mean(squares, range(input.ndim - len(normalized_shape), input.ndim))
    return _scaled(call, input, variance, torch.finfo(torch.float32).eps if eps is None else eps, weight)


@form("group_norm")
def _group_norm(
    call: Call, input: Tensor, num_groups: int, weight: Any, bias: Any, eps: float, cudnn_enabled: bool
) -> Tensor:
    batch, channels, *space = (input := reread(input)).shape
    fixed(channels, num_groups)

    def over_groups(average: Callable[..., Tensor], x: Tensor) -> Tensor:
        """By way of one number for each channel, so that the inner loop runs over all of them."""
        grouped = reshaped(average(x, range(2, x.ndim)), [batch, num_groups, channels // num_groups])
        return reshaped(expanded(average(grouped, [2]), grouped.shape), [batch, channels, *[1] * len(space)])

    centred = _centred(call, input, over_groups(_precise_mean, input))
    variance = over_groups(mean, apply(call, A * A, centred))
    return _scaled(
        call, centred, variance, eps, weight and per_channel(weight, input), bias and per_channel(bias, input)
    )


@form("softmax")
def _softmax(call: Call, input: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    powers = hinted(apply(call, Op.EXP(A), _less_maximum(call, input, dim)), Use.STORED)
    return apply(
        call, A * B, powers, apply(call, 1 / A, reduced(powers, _axes(input, dim), SUM, torch.float32))
    )


@form("log_softmax")
def _log_softmax(call: Call, input: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    lowered = _less_maximum(call, input, dim)
    total = reduced(apply(call, Op.EXP(A), lowered), _axes(input, dim), SUM, torch.float32)
    return apply(call, A - B, lowered, apply(call, Op.LOG(A), total))


def _less_maximum(call: Call, input: Tensor, dim: int) -> Tensor:
    require(input.dtype in FLOAT, "it converts its operand")
    return apply(call, A - B, reread(input), extreme(input, _axes(input, dim), highest=True))


@form("cumsum", (*FLOAT, *INTEGERS))
def _cumsum(call: Call, input: Tensor, dim: int) -> Tensor:
    return RunningSum(input.shape, call.dtype, apply(call, A, input), axis_of(input, dim))
