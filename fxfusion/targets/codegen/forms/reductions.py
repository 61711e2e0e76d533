"""Reductions, and the norms and softmaxes that are made of them. Their loops share rows, and so one pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fxfusion.targets.codegen.forms.layout import axis_of
from fxfusion.targets.codegen.forms.pointwise import BOOL, apply, batch_norm, per_channel
from fxfusion.targets.codegen.forms.table import FLOAT, INTEGERS, NUMBERS, Call, fixed, form, require
from fxfusion.targets.codegen.ir.expressions import A, B, C, D, Expression, Op
from fxfusion.targets.codegen.ir.reductions import (
    ALL,
    ANY,
    PRODUCT,
    SUM,
    Reduction,
    Running,
    count,
    extreme,
    mean,
    reduced,
)
from fxfusion.targets.codegen.ir.sizes import Index
from fxfusion.targets.codegen.ir.tensors import Counting, Tensor, Use, expanded, hinted, reread, reshaped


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


@form("prod", (*FLOAT, torch.int64))
def _prod(call: Call, input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    # So that the order of the factors hardly matters.
    wide = torch.float64 if call.dtype in FLOAT else call.dtype
    product = reduced(apply(call, A, input), _axes(input, dim), PRODUCT, wide)
    return reshaped(apply(call, A, product, within=wide), call.shape)


@form("mean")
def _mean(call: Call, input: Tensor, dim: Any, keepdim: bool) -> Tensor:
    return reshaped(mean(input, _axes(input, dim)), call.shape)


for _name in ("max", "min"):
    form(f"a{_name}", NUMBERS)(
        lambda call, input, dim, keepdim, name=_name: reshaped(
            extreme(input, _axes(input, dim), name == "max"), call.shape
        )
    )

    @form(_name, NUMBERS)
    def _best(call: Call, input: Tensor, dim: Any = None, keepdim: bool = False, name: str = _name) -> Any:
        require(input.dtype in NUMBERS, f"it is not tested in {input.dtype}")
        if dim is None:
            return reshaped(extreme(input, range(input.ndim), name == "max"), [])
        both = _best_and_place(call, reread(input) if 1 in call.read else input, dim, name == "max")
        return [reshaped(each, shape) for each, shape in zip(both, call.shape)]

    @form(f"arg{_name}", (torch.int64,))
    def _place(call: Call, input: Tensor, dim: Any, keepdim: bool, name: str = _name) -> Tensor:
        require(input.dtype in NUMBERS, f"it is not tested in {input.dtype}")
        x = reshaped(input, [input.numel]) if dim is None else input
        return reshaped(_best_and_place(call, reread(x), dim or 0, name == "max")[1], call.shape)


def _best_and_place(call: Call, x: Tensor, dim: int, highest: bool) -> tuple[Tensor, Tensor]:
    """The place is that of the first NaN, or else of the first of equals."""
    axis = axis_of(x, dim)
    best, size = extreme(x, [axis], highest), x.shape[axis]
    # Twice as many of the narrow ones fit in a vector.
    whole = torch.int32 if type(size) is int and size < 2**31 else torch.int64
    places = Counting([size, *[1] * (x.ndim - axis - 1)], whole, lambda index: index[0])
    formula, kinds = Op.SELECT(Op.EQUAL(A, B) | Op.UNEQUAL(A, A), C, D), [x.dtype, x.dtype, whole, whole]
    first = extreme(
        apply(call, formula, x, best, places, size, dtype=whole, within=kinds), [axis], highest=False
    )
    return best, apply(call, A, first, dtype=torch.int64)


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


_NORMS: dict[float, tuple[Expression, Expression]] = {1: (Op.MAGNITUDE(A), A), 2: (A * A, Op.SQRT(A))}


def vector_norm(call: Call, x: Tensor, ord: float, axes: Iterable[int]) -> Tensor:
    """Keeps the axes."""
    fixed(ord)
    require(x.dtype in FLOAT and ord != 0, "it converts its operand, or counts")
    if math.isinf(ord) or count(x, axes) == 1:  # of one number, torch takes no power
        return extreme(apply(call, Op.MAGNITUDE(A), x), axes, highest=ord > 0)
    power, root = _NORMS.get(ord, (Op.POWER(Op.MAGNITUDE(A), B), Op.POWER(A, B)))
    return apply(call, root, reduced(apply(call, power, x, ord), axes, SUM, call.dtype), 1 / ord)


@form("linalg_vector_norm")
def _vector_norm(call: Call, input: Tensor, ord: Any, dim: Any, keepdim: bool) -> Tensor:
    return reshaped(vector_norm(call, input, ord, _axes(input, dim)), call.shape)


@form("linalg_norm")
def _norm(call: Call, input: Tensor, ord: Any, dim: Any, keepdim: bool) -> Tensor:
    require(ord in (None, "fro") or len(_axes(input, dim)) == 1, "it is a norm of matrices")
    return _vector_norm(call, input, 2 if ord in (None, "fro") else ord, dim, keepdim)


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


@form("instance_norm")
def _instance_norm(
    call: Call, input: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, use_input_stats: bool,
    momentum: Any, eps: float, cudnn_enabled: bool,
) -> Tensor:  # fmt: skip
    if use_input_stats:
        return _group_norm(call, input, input.shape[1], weight, bias, eps, False)
    return batch_norm(call, input, weight, bias, running_mean, running_var, False, momentum, eps, False)


@form("softmax")
def _softmax(call: Call, input: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    powers = hinted(apply(call, Op.EXP(A), _less_maximum(call, input, dim)), Use.STORED)
    return apply(
        call, A * B, powers, apply(call, 1 / A, reduced(powers, _axes(input, dim), SUM, torch.float32))
    )


@form("log_softmax")
def log_softmax(call: Call, input: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    lowered = _less_maximum(call, input, dim)
    total = reduced(apply(call, Op.EXP(A), lowered), _axes(input, dim), SUM, torch.float32)
    return apply(call, A - B, lowered, apply(call, Op.LOG(A), total))


def _less_maximum(call: Call, input: Tensor, dim: int) -> Tensor:
    require(input.dtype in FLOAT, "it converts its operand")
    return apply(call, A - B, reread(input), extreme(input, _axes(input, dim), highest=True))


@form("logsumexp")
def _logsumexp(call: Call, input: Tensor, dim: Any, keepdim: bool) -> Tensor:
    require(input.dtype in FLOAT, "it converts its operand")
    top = extreme(reread(input), axes := _axes(input, dim), highest=True)
    shift = apply(call, Op.SELECT(Op.EQUAL(Op.MAGNITUDE(A), math.inf), 0, A), top)
    total = reduced(apply(call, Op.EXP(A - B), input, shift), axes, SUM, call.dtype)
    return reshaped(apply(call, Op.LOG(A) + B, total, shift), call.shape)


for _name, _how in (("cumsum", SUM), ("cumprod", PRODUCT)):
    form(_name, (*FLOAT, *INTEGERS))(
        lambda call, input, dim, how=_how: Running(
            input.shape, call.dtype, apply(call, A, input), axis_of(input, dim), how
        )
    )
