"""Ops that compute each element from the same element of their operands, and those that make a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from fxfusion.targets.codegen.forms.table import ANY, FLOAT, INTEGERS, NUMBERS, Call, form, require
from fxfusion.targets.codegen.ir.expressions import A, B, C, D, Expression, Op
from fxfusion.targets.codegen.ir.sizes import Size
from fxfusion.targets.codegen.ir.tensors import (
    Counting,
    Filled,
    Tensor,
    Use,
    cast,
    hinted,
    pointwise,
    reshaped,
)

BOOL = (torch.bool,)


def apply(call: Call, formula: Expression, *operands: Any, dtype: Any = None, within: Any = None) -> Tensor:
    """As ``pointwise``, in the call's dtype unless another is given. Refuses operands that do not fit."""
    result = pointwise(formula, *operands, dtype=dtype or call.dtype, within=within)
    for operand, kind in zip(operands, result.kinds):
        check_fits(operand, kind)
    return result


def check_fits(operand: Any, dtype: torch.dtype) -> None:
    if isinstance(operand, Tensor):
        require(
            dtype.is_floating_point or dtype == torch.bool or not operand.dtype.is_floating_point,
            "it rounds an operand",
        )
    elif isinstance(operand, (int, float)) and dtype != torch.bool:
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        is_special = dtype.is_floating_point and not math.isfinite(operand)
        require(is_special or limits.min <= operand <= limits.max, f"a number does not fit in {dtype}")
    else:
        require(
            operand is not None and not isinstance(operand, (complex, str, list)),
            "an operand is no real number",
        )


def _unary(dtypes: Any, within: Any = None, **formulas: Expression) -> None:
    for name, formula in formulas.items():
        form(name, dtypes)(lambda call, input, formula=formula: apply(call, formula, input, within=within))


def _binary(dtypes: Any, within: Callable[..., Any] = lambda *_: None, **formulas: Expression) -> None:
    for name, formula in formulas.items():
        form(name, dtypes)(
            lambda call, input, other, formula=formula: apply(
                call, formula, input, other, within=within(input, other)
            )
        )


def _promoted(*operands: Any) -> torch.dtype:
    probes = [
        torch.empty((1,) * bool(each.ndim), dtype=each.dtype, device="cpu") if isinstance(each, Tensor) else each
        for each in operands
    ]  # fmt: skip
    first, last = (
        each if torch.is_tensor(each) or isinstance(each, (int, float)) else 1
        for each in (probes[0], probes[-1])
    )
    return torch.result_type(first, last)


_RAMP = Op.AT_MOST(Op.AT_LEAST(A + 3, 0), 6)
_unary(FLOAT, reciprocal=1 / A, sqrt=Op.SQRT(A), rsqrt=1 / Op.SQRT(A), erf=Op.ERF(A))
_unary(FLOAT, round=Op.ROUND(A), floor=Op.FLOOR(A), ceil=Op.CEIL(A), trunc=Op.TRUNC(A))
_unary(FLOAT, exp=Op.EXP(A), expm1=Op.EXPM1(A), log=Op.LOG(A), log1p=Op.LOG1P(A), log2=Op.LOG2(A))
_unary(FLOAT, sin=Op.SIN(A), cos=Op.COS(A), tanh=Op.TANH(A), sigmoid=Op.GATED(1, A), silu=Op.GATED(A, A))
_unary(FLOAT, mish=Op.MISH(A), log_sigmoid=-Op.SOFTPLUS(-A))
_unary(FLOAT, hardsigmoid=_RAMP / 6, hardswish=A * _RAMP * Op.DIVIDE(1, 6.0))
_unary(FLOAT, selu=1.05070099 * Op.SELECT(A > 0, A, 1.67326324 * Op.EXPM1(A)))
_unary(NUMBERS, neg=-A, positive=A, sign=(A > 0) - (A < 0))
_unary(BOOL, torch.bool, logical_not=Op.NOT(A))
_unary(BOOL, torch.float32, isnan=Op.UNEQUAL(A, A), isfinite=Op.EQUAL(A - A, 0))
_unary(BOOL, torch.float32, isinf=Op.EQUAL(A, math.inf) | Op.EQUAL(A, -math.inf))
_binary((*INTEGERS, *BOOL), bitwise_and=A & B, bitwise_or=A | B, bitwise_xor=A ^ B)
_binary(BOOL, lambda *_: torch.bool, logical_and=A & B, logical_or=A | B)
_binary(ANY, _promoted, eq=Op.EQUAL(A, B), ne=Op.UNEQUAL(A, B), lt=A < B, le=A <= B, gt=A > B, ge=A >= B)


@form("bitwise_not", (*INTEGERS, *BOOL))
def _bitwise_not(call: Call, input: Tensor) -> Tensor:
    return apply(call, Op.NOT(A) if call.dtype in BOOL else ~A, input)


@form("abs", NUMBERS)
def _abs(call: Call, input: Tensor) -> Tensor:
    return apply(call, Op.MAGNITUDE(A) if call.dtype in FLOAT else Op.SELECT(A < 0, -A, A), input)


@form("add", NUMBERS)
def _add(call: Call, input: Any, other: Any, alpha: Any = 1) -> Tensor:
    if alpha == 1:
        return apply(call, A + B, input, other)
    return apply(call, Op.MULTIPLY_ADD(C, B, A) if call.dtype in FLOAT else A + C * B, input, other, alpha)


@form("sub", NUMBERS)
def _sub(call: Call, input: Any, other: Any, alpha: Any = 1) -> Tensor:
    return apply(call, A - B, input, other) if alpha == 1 else _add(call, input, other, -alpha)


@form("mul", (*NUMBERS, *BOOL))
def _mul(call: Call, input: Any, other: Any) -> Tensor:
    return apply(call, A * B, input, other)


@form("div", NUMBERS)
def _div(call: Call, input: Any, other: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return apply(call, A / B, input, other)
    require(
        call.dtype in INTEGERS and type(other) is int and other > 0,
        "it rounds, and not by a positive whole number",
    )
    return apply(call, Op.FLOOR_DIVIDE(A, B) if rounding_mode == "floor" else A / B, input, other)


@form("floor_divide", INTEGERS)
def _floor_divide(call: Call, input: Any, other: Any) -> Tensor:
    return _div(call, input, other, "floor")


@form("remainder", INTEGERS)
def _remainder(call: Call, input: Any, other: Any) -> Tensor:
    return apply(call, A - B * C, input, _floor_divide(call, input, other), other)


_POWERS: dict[float, Expression] = {1: A, 2: A * A, 3: A * A * A, -1: 1 / A, -2: 1 / (A * A)}
_POWERS |= {0.5: Op.SQRT(A), -0.5: 1 / Op.SQRT(A)}


@form("pow")
def _pow(call: Call, input: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, (int, float)) and exponent in _POWERS:
        return apply(call, _POWERS[exponent], input)
    return apply(call, Op.POWER(A, B), input, exponent)


@form("maximum", NUMBERS)
def _maximum(call: Call, input: Any, other: Any) -> Tensor:
    return apply(call, (Op.MAXIMUM if call.dtype in FLOAT else Op.MOST)(A, B), input, other)


@form("minimum", NUMBERS)
def _minimum(call: Call, input: Any, other: Any) -> Tensor:
    return apply(call, (Op.MINIMUM if call.dtype in FLOAT else Op.LEAST)(A, B), input, other)


@form("clamp clamp_min clamp_max", NUMBERS)
def _clamp(call: Call, input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for bound, op, general in ((min, Op.AT_LEAST, _maximum), (max, Op.AT_MOST, _minimum)):
        if bound is not None:
            is_plain = call.dtype in FLOAT and isinstance(bound, (int, float)) and bound == bound
            input = apply(call, op(A, B), input, bound) if is_plain else general(call, input, bound)
    return input


@form("relu", NUMBERS)
def _relu(call: Call, input: Tensor) -> Tensor:
    return _clamp(call, input, 0)


@form("hardtanh")
def _hardtanh(call: Call, input: Tensor, min_val: Any, max_val: Any) -> Tensor:
    return _clamp(call, input, min_val, max_val)


@form("leaky_relu")
def _leaky_relu(call: Call, input: Tensor, negative_slope: Any) -> Tensor:
    return apply(call, Op.SELECT(A > 0, A, A * B), input, negative_slope)


@form("prelu")
def _prelu(call: Call, input: Tensor, weight: Tensor) -> Tensor:
    return _leaky_relu(call, input, per_channel(weight, input))


@form("elu")
def _elu(call: Call, input: Tensor, alpha: Any, scale: Any, input_scale: Any) -> Tensor:
    return apply(call, Op.SELECT(A > 0, A * C, Op.EXPM1(A * D) * (B * C)), input, alpha, scale, input_scale)


@form("softplus")
def _softplus(call: Call, input: Tensor, beta: Any, threshold: Any) -> Tensor:
    return apply(call, Op.SELECT(A * B > C, A, Op.SOFTPLUS(A * B) / B), input, beta, threshold)


@form("gelu")
def _gelu(call: Call, input: Tensor, approximate: str) -> Tensor:
    return apply(call, Op.TANH_GELU(A) if approximate == "tanh" else Op.GELU(A), input)


@form("addcmul")
def _addcmul(call: Call, input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Any) -> Tensor:
    return apply(call, Op.MULTIPLY_ADD(D * B, C, A), input, tensor1, tensor2, value)


@form("where", ANY)
def _where(call: Call, condition: Tensor, input: Any, other: Any) -> Tensor:
    return apply(
        call, Op.SELECT(A, B, C), condition, input, other, within=[torch.bool, call.dtype, call.dtype]
    )


@form("masked_fill", ANY)
def _masked_fill(call: Call, input: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _where(call, mask, value, input)


@form("to", ANY)
def converted(call: Call, input: Tensor, other: Any = None) -> Tensor:
    if input.dtype.is_floating_point and call.dtype in INTEGERS:
        return apply(call, Op.TRUNCATED(A, torch.iinfo(call.dtype).bits), input, within=torch.float32)
    return cast(input, call.dtype)


@form("batch_norm")
def batch_norm(
    call: Call, input: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool,
    momentum: Any, eps: float, cudnn_enabled: bool,
) -> Tensor:  # fmt: skip
    require(not training, "it takes its statistics from the batch")
    scale = hinted(apply(call, 1 / Op.SQRT(A + B) * C, running_var, eps, weight or 1), Use.STORED)
    shift = hinted(apply(call, Op.MULTIPLY_ADD(-A, B, C), running_mean, scale, bias or 0), Use.STORED)
    return apply(call, Op.MULTIPLY_ADD(A, B, C), input, per_channel(scale, input), per_channel(shift, input))


def per_channel(factors: Tensor, image: Tensor) -> Tensor:
    return reshaped(factors, [factors.numel, *[1] * (image.ndim - 2)] if image.ndim > 1 else [])


@form("full full_like new_full", ANY)
def _full(call: Call, fill_value: Any, input: Any = None, size: Any = None) -> Tensor:
    check_fits(fill_value, call.dtype)
    return Filled(call.shape, call.dtype, fill_value)


for _names, _number in (("zeros zeros_like new_zeros", 0), ("ones ones_like new_ones", 1)):
    form(_names, ANY)(
        lambda call, input=None, size=None, number=_number: Filled(call.shape, call.dtype, number)
    )


@form("scalar_tensor", ANY)
def _scalar_tensor(call: Call, s: Any) -> Tensor:
    return _full(call, s)


@form("arange", NUMBERS)
def _arange(call: Call, start: Any, end: Any, step: Any) -> Tensor:
    require(
        not any(isinstance(each, float) for each in (start, end, step)), "its bounds are not whole numbers"
    )
    return Counting(call.shape, call.dtype, lambda index: start + index[0] * step)


for _name, _sign in (("tril", 1), ("triu", -1)):

    @form(_name, ANY)
    def _triangle(call: Call, input: Tensor, diagonal: Size, sign: int = _sign) -> Tensor:
        beyond = Counting(call.shape[-2:], torch.int64, lambda index: sign * (index[1] - index[0] - diagonal))
        return apply(call, Op.SELECT(A > 0, 0, B), beyond, input, within=[torch.int64, call.dtype])
