"""Arithmetic, comparisons and choices, element by element."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from fxfusion.targets.onnxruntime.forms.table import ANY, BOOL, FLOAT, NUMBERS, form
from fxfusion.targets.onnxruntime.writer import Operand, Writer, require


def _direct(op: str, w: Writer, *operands: Any) -> Any:
    return getattr(w, op)(*map(w.cast, operands))


for _op in ("Exp", "Log", "Sqrt", "Reciprocal", "Sin", "Cos", "Erf", "Floor", "Ceil", "Round"):
    form(_op.lower())(partial(_direct, _op))
form("neg", NUMBERS)(partial(_direct, "Neg"))
form("abs", NUMBERS)(partial(_direct, "Abs"))
form("bitwise_not logical_not", BOOL)(partial(_direct, "Not"))
form("bitwise_and.Tensor __and__.Tensor logical_and", BOOL)(partial(_direct, "And"))
form("bitwise_or.Tensor __or__.Tensor logical_or", BOOL)(partial(_direct, "Or"))
form("bitwise_xor.Tensor logical_xor", BOOL)(partial(_direct, "Xor"))


@form("to.dtype to.dtype_layout to.device _to_copy type_as", ANY)
def _convert(w: Writer, x: Operand, *where: Any, copy: bool = False) -> Any:
    return w.cast(x)


def scaled(w: Writer, x: Any, factor: Any) -> Any:
    return x if isinstance(factor, (int, float)) and factor == 1 else w.Mul(x, w.cast(factor))


@form("add.Tensor", NUMBERS, takes_sizes=True)
def _add(w: Writer, x: Any, other: Any, alpha: Any = 1) -> Any:
    return w.Add(w.cast(x), scaled(w, w.cast(other), alpha))


@form("sub.Tensor", NUMBERS, takes_sizes=True)
def _sub(w: Writer, x: Any, other: Any, alpha: Any = 1) -> Any:
    return w.Sub(w.cast(x), scaled(w, w.cast(other), alpha))


@form("rsub.Tensor rsub.Scalar", NUMBERS, takes_sizes=True)
def _rsub(w: Writer, x: Any, other: Any, alpha: Any = 1) -> Any:
    return _sub(w, other, x, alpha)


@form("mul.Tensor", ANY, takes_sizes=True)
def _mul(w: Writer, x: Any, other: Any) -> Any:
    return _direct("And" if w.result.dtype == torch.bool else "Mul", w, x, other)


@form("addcmul")
def _addcmul(w: Writer, x: Operand, first: Operand, second: Operand, value: Any = 1) -> Any:
    return w.Add(w.cast(x), w.Mul(scaled(w, w.cast(first), value), w.cast(second)))


def _whole_divisor(w: Writer, divisor: Any) -> Any:
    require(not w.result.is_floating_point(), "only integers are divided with rounding")
    # Its kernels end the process on a divisor of 0, and on -1 with the lowest integer.
    require(type(divisor) is int and divisor > 0, "an integer's divisor must be a fixed, positive number")
    return w.cast(divisor)


@form("div.Tensor div.Tensor_mode", NUMBERS, takes_sizes=True)
def _div(w: Writer, x: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _direct("Div", w, x, other)
    x, divisor = w.cast(x), _whole_divisor(w, other)
    quotient = w.Div(x, divisor)
    return (
        quotient if rounding_mode == "trunc" else w.Sub(quotient, w.cast(w.Less(x, w.Mul(quotient, divisor))))
    )


form("floor_divide", NUMBERS)(partial(_div, rounding_mode="floor"))


@form("remainder.Scalar", NUMBERS)
def _remainder(w: Writer, x: Operand, other: Any) -> Any:
    return w.Mod(w.cast(x), _whole_divisor(w, other))


@form("rsqrt")
def _rsqrt(w: Writer, x: Operand) -> Any:
    return w.Reciprocal(w.Sqrt(w.cast(x)))


@form("pow.Tensor_Scalar square", NUMBERS)
def _pow(w: Writer, x: Operand, exponent: Any = 2) -> Any:
    base = w.cast(x)
    if exponent in (2, 3):
        return w.Mul(base, base) if exponent == 2 else w.Mul(w.Mul(base, base), base)
    require(w.result.dtype in FLOAT, "its kernel takes powers of integers in floating point")
    if exponent in (0.5, -0.5):  # unlike pow, a root of -inf is NaN
        return w.Sqrt(base) if exponent > 0 else _rsqrt(w, x)
    return w.Pow(base, w.cast(exponent))


def _comparison(op: str, negated: bool, w: Writer, x: Operand, other: Any) -> Any:
    def stand_in(item: Any) -> Any:
        if isinstance(item, Operand):
            return torch.empty([1] * item.ndim, dtype=item.dtype)
        return 0.0 if isinstance(item, torch.SymFloat) else 0 if isinstance(item, torch.SymInt) else item

    require(not isinstance(other, torch.SymBool), "it takes a truth value that is computed from sizes")
    dtype = torch.result_type(stand_in(x), stand_in(other))
    require(dtype in (ANY if op == "Equal" else NUMBERS), f"it is not tested in {dtype}")
    result = getattr(w, op)(w.cast(x, dtype), w.cast(other, dtype))
    return w.Not(result) if negated else result


_COMPARISONS = {
    "eq": "Equal", "ne": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual",
}  # fmt: skip
for _name, _op in _COMPARISONS.items():
    form(f"{_name}.Tensor {_name}.Scalar", BOOL, takes_sizes=True)(partial(_comparison, _op, _name == "ne"))


@form("isnan", BOOL)
def _isnan(w: Writer, x: Operand) -> Any:
    return w.IsNaN(w.cast(x, torch.float32))


@form("isinf", BOOL)
def _isinf(w: Writer, x: Operand) -> Any:
    return w.IsInf(w.cast(x, torch.float32))


@form("where.self", ANY, loses_zero_sign=True)
@form("where.ScalarSelf where.ScalarOther where.Scalar", ANY, takes_sizes=True)
def _where(w: Writer, condition: Operand, chosen: Any, other: Any) -> Any:
    if w.result.dtype == torch.bool:
        return w.Or(w.And(condition, w.cast(chosen)), w.And(w.Not(condition), w.cast(other)))
    # Its kernel turns -0.0 into 0.0 in the first arm alone, so that is the place for a number.
    if isinstance(chosen, Operand) and not isinstance(other, Operand):
        return w.Where(w.Not(condition), w.cast(other), w.cast(chosen))
    return w.Where(condition, w.cast(chosen), w.cast(other))


@form("masked_fill.Tensor", ANY, loses_zero_sign=True)
@form("masked_fill.Scalar", ANY, takes_sizes=True)
def _masked_fill(w: Writer, x: Operand, mask: Operand, value: Any) -> Any:
    return _where(w, mask, value, x)


@form("nan_to_num")
def _nan_to_num(w: Writer, x: Operand, nan: Any, highest: Any, lowest: Any) -> Any:
    limits = torch.finfo(x.dtype)
    result = w.Where(w.IsNaN(x), w.cast(0.0 if nan is None else nan), x)
    result = w.Where(w.Equal(x, math.inf), w.cast(limits.max if highest is None else highest), result)
    return w.Where(w.Equal(x, -math.inf), w.cast(limits.min if lowest is None else lowest), result)


def _extreme(op: str, w: Writer, x: Any, other: Any) -> Any:
    if w.result.is_floating_point():
        return getattr(w, op)(x, other)
    # Its Max and Min of int64 compare the low halves as signed numbers, in some builds.
    return w.Where(w.Less(x, other), *((other, x) if op == "Max" else (x, other)))


@form("maximum max.other", NUMBERS)
def _maximum(w: Writer, x: Operand, other: Operand) -> Any:
    return _extreme("Max", w, w.cast(x), w.cast(other))


@form("minimum min.other", NUMBERS)
def _minimum(w: Writer, x: Operand, other: Operand) -> Any:
    return _extreme("Min", w, w.cast(x), w.cast(other))


@form("clamp clamp.Tensor clip clamp_min clamp_min.Tensor", NUMBERS, takes_sizes=True)
def clamp(w: Writer, x: Operand, low: Any, high: Any = None) -> Any:
    result = w.cast(x)
    is_fixed = isinstance(low, (int, float)) and isinstance(high, (int, float))
    # Clip joins the conv before it. A limit that is left out would be taken for the largest finite number.
    if is_fixed and low <= high and w.result.is_floating_point():
        return w.Clip(result, w.cast(low), w.cast(high))
    result = result if low is None else _extreme("Max", w, result, w.cast(low))
    return result if high is None else _extreme("Min", w, result, w.cast(high))


@form("clamp_max clamp_max.Tensor", NUMBERS, takes_sizes=True)
def _clamp_max(w: Writer, x: Operand, high: Any) -> Any:
    return clamp(w, x, None, high)
