"""Reductions, and the norms and softmaxes that are made of them. Their loops share rows, and so one pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fxfusion.targets.codegen import loops
from fxfusion.targets.codegen.forms.layout import axis_of
from fxfusion.targets.codegen.forms.pointwise import BOOL, apply, per_channel
from fxfusion.targets.codegen.forms.table import FLOAT, INTEGERS, NUMBERS, fixed, form, require
from fxfusion.targets.codegen.loops import Reduction
from fxfusion.targets.codegen.lowering import Lowering
from fxfusion.targets.codegen.scalars import Address, Buffer
from fxfusion.targets.codegen.sizes import Index, Size, dense_strides
from fxfusion.targets.codegen.tensors import Tensor, expanded, in_memory, reshaped

SUM = Reduction(0, "{} + {}", "+")
SHORT_SUM = 128  # float32 adds this many without losing digits that matter


def _axes(x: Tensor, dim: Any) -> list[int]:
    dims = [dim] if type(dim) is int else dim
    return [axis_of(x, each) for each in dims] if dims else list(range(x.ndim))


def _along(k: Lowering, x: Tensor, axes: Iterable[int], how: Reduction, dtype: torch.dtype) -> Tensor:
    """One axis at a time, innermost first. The reduced axes stay, with size 1."""
    k.absorb(x)
    for axis in [axis for axis in reversed(x.order) if axis in axes and x.shape[axis] != 1]:
        is_long = type(x.shape[axis]) is not int or x.shape[axis] > SHORT_SUM
        x = k.reduced(x, axis, how, torch.float64 if how is SUM and dtype in FLOAT and is_long else dtype)
    return x if x.dtype == dtype else apply(k, "{}", x, dtype=dtype)


def _count(x: Tensor, axes: Iterable[int]) -> Size:
    return math.prod(x.shape[axis] for axis in axes)


def mean(k: Lowering, x: Tensor, axes: Iterable[int]) -> Tensor:
    total = _along(k, x, axes, SUM, torch.float32)
    return apply(k, "{} / {}", total, _count(x, axes))


def _precise_mean(k: Lowering, x: Tensor, axes: Iterable[int], less: Any = 0) -> Tensor:
    """In float64. It is exact for equal numbers, where a norm would magnify its rounding by 1 / sqrt(eps)."""
    total, count = _along(k, x, axes, SUM, torch.float64), _count(x, axes)
    formula = "{0} / ({1} > {2} ? {1} - {2} : 0)" if less else "{0} / {1}"
    return apply(k, formula, total, count, *[less] * bool(less), dtype=torch.float64)


def _centred(k: Lowering, x: Tensor, centre: Tensor) -> Tensor:
    """Takes off the centre in two parts, since the first alone may be as far from it as the values are."""
    rest = apply(k, "{0} - (float){0}", centre, within=torch.float64)
    return apply(k, "{} - {} - {}", x, centre, rest)


def extreme(k: Lowering, x: Tensor, axes: Iterable[int], name: str) -> Tensor:
    if x.dtype in FLOAT:
        how = Reduction(-math.inf if name == "max" else math.inf, name + "imum({}, {})", name)
    else:
        limits = torch.iinfo(x.dtype)
        how = Reduction(
            *((limits.min, "most({}, {})") if name == "max" else (limits.max, "least({}, {})")), name
        )
    return _along(k, x, axes, how, x.dtype)


@form("sum", (*FLOAT, torch.int64))
def _sum(k: Lowering, input: Tensor, dim: Any, keepdim: bool) -> Tensor:
    x = input if input.dtype == k.dtype else apply(k, "{}", input)
    return reshaped(_along(k, x, _axes(x, dim), SUM, k.dtype), k.shape)


@form("mean")
def _mean(k: Lowering, input: Tensor, dim: Any, keepdim: bool) -> Tensor:
    return reshaped(mean(k, input, _axes(input, dim)), k.shape)


for _name in ("max", "min"):
    form(f"a{_name}", NUMBERS)(
        lambda k, input, dim, keepdim, name=_name: reshaped(
            extreme(k, input, _axes(input, dim), name), k.shape
        )
    )

for _name, _how in (("any", Reduction(0, "{} | {}", "|")), ("all", Reduction(1, "{} & {}", "&"))):

    @form(_name, BOOL)
    def _logical(
        k: Lowering, input: Tensor, dim: Any = None, keepdim: bool = False, how: Reduction = _how
    ) -> Tensor:
        require(dim != [], "it has an empty list of axes")
        return reshaped(_along(k, apply(k, "{}", input), _axes(input, dim), how, torch.bool), k.shape)


for _name, _formula in (("var", "{}"), ("std", "__builtin_sqrt({})")):

    @form(_name)
    def _spread(
        k: Lowering, input: Tensor, dim: Any, keepdim: bool, correction: Any, formula: str = _formula
    ) -> Tensor:
        """In float64 throughout, as in torch."""
        fixed(correction)
        axes = _axes(input, dim)
        centre = _precise_mean(k, k.shared(input), axes)
        squares = apply(k, "({0} - {1}) * ({0} - {1})", input, centre, dtype=torch.float64)
        variance = _precise_mean(k, squares, axes, correction)
        return reshaped(apply(k, formula, variance, within=torch.float64), k.shape)


def _finite(k: Lowering, variance: Tensor) -> Tensor:
    """Where squares overflow, each of torch's kernels has an answer of its own, so torch is asked."""
    return apply(k, "finite_only(frame, {})", variance)


@form("linalg_vector_norm")
def _vector_norm(k: Lowering, input: Tensor, ord: Any, dim: Any, keepdim: bool) -> Tensor:
    axes = _axes(input, dim)
    require(ord == 2 and _count(input, axes) != 1, "it is not the Euclidean norm of several numbers")
    squares = _along(k, apply(k, "{0} * {0}", input), axes, SUM, torch.float32)
    return reshaped(apply(k, "__builtin_sqrtf({})", squares), k.shape)


def _scaled(k: Lowering, x: Tensor, variance: Tensor, eps: float, weight: Any, bias: Any = None) -> Tensor:
    x = apply(k, "{} * {}", x, apply(k, "1 / __builtin_sqrtf({} + {})", _finite(k, variance), eps))
    if bias:
        return apply(k, "multiply_add({}, {}, {})", x, weight or 1, bias)
    return apply(k, "{} * {}", x, weight) if weight else x


@form("layer_norm")
def _layer_norm(
    k: Lowering,
    input: Tensor,
    normalized_shape: Index,
    weight: Any,
    bias: Any,
    eps: float,
    cudnn_enable: bool,
) -> Tensor:
    axes = range(input.ndim - len(normalized_shape), input.ndim)
    centred = _centred(k, input, _precise_mean(k, k.shared(input), axes))
    return _scaled(k, centred, mean(k, apply(k, "{0} * {0}", centred), axes), eps, weight, bias)


@form("rms_norm")
def _rms_norm(k: Lowering, input: Tensor, normalized_shape: Index, weight: Any, eps: float | None) -> Tensor:
    squares = apply(k, "{0} * {0}", k.shared(input))
    variance = mean(k, squares, range(input.ndim - len(normalized_shape), input.ndim))
    return _scaled(k, input, variance, torch.finfo(torch.float32).eps if eps is None else eps, weight)


@form("group_norm")
def _group_norm(
    k: Lowering, input: Tensor, num_groups: int, weight: Any, bias: Any, eps: float, cudnn_enabled: bool
) -> Tensor:
    batch, channels, *space = k.shared(input).shape
    fixed(channels, num_groups)

    def over_groups(average: Callable[..., Tensor], x: Tensor) -> Tensor:
        """By way of one number for each channel, so that the inner loop runs over all of them."""
        grouped = reshaped(average(k, x, range(2, x.ndim)), [batch, num_groups, channels // num_groups])
        return reshaped(
            expanded(average(k, grouped, [2]), grouped.shape), [batch, channels, *[1] * len(space)]
        )

    centred = _centred(k, input, over_groups(_precise_mean, input))
    variance = over_groups(mean, apply(k, "{0} * {0}", centred))
    return _scaled(
        k, centred, variance, eps, weight and per_channel(weight, input), bias and per_channel(bias, input)
    )


@form("softmax")
def _softmax(k: Lowering, input: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    powers = k.stored(apply(k, "exponential({})", _less_maximum(k, input, dim)))
    return apply(
        k, "{} * {}", powers, apply(k, "1 / {}", _along(k, powers, _axes(input, dim), SUM, torch.float32))
    )


@form("log_softmax")
def _log_softmax(k: Lowering, input: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    lowered = _less_maximum(k, input, dim)
    total = _along(k, apply(k, "exponential({})", lowered), _axes(input, dim), SUM, torch.float32)
    return apply(k, "{} - {}", lowered, apply(k, "__builtin_logf({})", total))


def _less_maximum(k: Lowering, input: Tensor, dim: int) -> Tensor:
    require(input.dtype in FLOAT, "it converts its operand")
    return apply(k, "{} - {}", k.shared(input), extreme(k, input, _axes(input, dim), "max"))


@form("cumsum", (*FLOAT, *INTEGERS))
def _cumsum(k: Lowering, input: Tensor, dim: int) -> Tensor:
    x, axis, buffer = apply(k, "{}", input), axis_of(input, dim), Buffer(k.dtype, input.numel)
    k.run(loops.scanning(x, axis, buffer), own=True)
    order = sorted(range(x.ndim), key=lambda each: each == axis)
    return in_memory(Address(buffer), x.shape, dense_strides(x.shape, order), len(k.steps))
