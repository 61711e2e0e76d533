"""Ops that compute each element from the same element of their operands, and those that make a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from fxfusion.targets.codegen.forms.table import ANY, FLOAT, INTEGERS, NUMBERS, form, require
from fxfusion.targets.codegen.lowering import ADD, AT_LEAST, AT_MOST, Lowering
from fxfusion.targets.codegen.scalars import Body, Scalar
from fxfusion.targets.codegen.sizes import Index, Size, example
from fxfusion.targets.codegen.tensors import Tensor, derived, filled, reshaped

BOOL = (torch.bool,)
SLOW = 12  # the cost of a division, a root or an exponential
_SLOW_SIGNS = ("/", "sqrt", "exp", "gated", "gelu", "tangent", "error", "softplus", "__builtin_")


def apply(k: Lowering, formula: str, *operands: Any, dtype: Any = None, within: Any = None) -> Tensor:
    """A C formula of tensors and numbers, which are broadcast, and converted to ``within`` or else ``dtype``."""
    dtype = dtype or k.dtype
    kinds = within if isinstance(within, list) else [within or dtype] * len(operands)
    tensors = [each for each in operands if isinstance(each, Tensor)]
    for number, kind in zip(operands, kinds):
        check_fits(number, kind)
    rank = max((each.ndim for each in tensors), default=0)
    columns = zip(*([1] * (rank - each.ndim) + each.shape for each in tensors))
    shape = [next((size for size in sizes if size != 1), 1) for sizes in columns]
    lead = max(tensors, key=lambda each: (example(each.numel), each.ndim, each.age), default=None)
    order = [*range(rank - lead.ndim), *(axis + rank - lead.ndim for axis in lead.order)] if lead else []
    inner = next((axis - rank for axis in reversed(order) if shape[axis] != 1), None)
    for each in tensors:
        k.equate([b if a == 1 else a for a, b in zip(each.shape[::-1], shape[::-1])], shape[::-1])
        is_hoisted = inner is None or each.ndim < -inner or each.shape[inner] == 1
        if each.cost > 1 and not is_hoisted and 2 * example(each.numel) <= example(math.prod(shape)):
            k.stored(each)

    def element(body: Body, index: Index, operand: Any, kind: torch.dtype) -> Scalar:
        if not isinstance(operand, Tensor):
            return body.number(operand, kind)
        return body.cast(operand.at(body, index[rank - operand.ndim :]), kind)

    def rule(body: Body, index: Index) -> Scalar:
        return body.let(dtype, formula, *(element(body, index, *each) for each in zip(operands, kinds)))

    cost = SLOW if any(sign in formula for sign in _SLOW_SIGNS) else 1
    return derived(tensors, shape, rule, cost + max(0, len(tensors) - 1), dtype, order)


def check_fits(operand: Any, dtype: torch.dtype) -> None:
    if isinstance(operand, Tensor):
        require(
            dtype.is_floating_point or dtype == torch.bool or operand.dtype not in FLOAT,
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


def _listed(dtypes: Any, within: Any = None, **formulas: str) -> None:
    for name, formula in formulas.items():

        def unary(k: Lowering, input: Any, formula: str = formula) -> Tensor:
            return apply(k, formula, input, within=within and within(input))

        def binary(k: Lowering, input: Any, other: Any, formula: str = formula) -> Tensor:
            return apply(k, formula, input, other, within=within and within(input, other))

        form(name, dtypes)(binary if "{1}" in formula else unary)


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


_listed(
    FLOAT,
    reciprocal="1 / {0}",
    round="__builtin_rintf({0})",
    sqrt="__builtin_sqrtf({0})",
    rsqrt="1 / __builtin_sqrtf({0})",
    exp="exponential({0})",
    expm1="exp_minus_one({0})",
    tanh="hyperbolic_tangent({0})",
    erf="error_function({0})",
    sigmoid="gated(1, {0})",
    silu="gated({0}, {0})",
    mish="{0} * hyperbolic_tangent(softplus({0}))",
    log_sigmoid="-softplus(-{0})",
    hardsigmoid="at_most(at_least({0} + 3, 0), 6) / 6",
    hardswish="{0} * at_most(at_least({0} + 3, 0), 6) * (1 / 6.f)",
    selu="1.05070099f * ({0} > 0 ? {0} : 1.67326324f * exp_minus_one({0}))",
    **{
        name: f"__builtin_{name}f({{0}})"
        for name in ("log", "log1p", "log2", "sin", "cos", "floor", "ceil", "trunc")
    },
)
_listed(NUMBERS, neg="-{0}", positive="{0}")
_listed((*INTEGERS, *BOOL), bitwise_and="{0} & {1}", bitwise_or="{0} | {1}", bitwise_xor="{0} ^ {1}")
_listed(BOOL, lambda *_: torch.bool, logical_not="!{0}", logical_and="{0} & {1}", logical_or="{0} | {1}")
_listed(
    BOOL,
    _promoted,
    eq="{0} == {1}",
    ne="{0} != {1}",
    lt="{0} < {1}",
    le="{0} <= {1}",
    gt="{0} > {1}",
    ge="{0} >= {1}",
)
_listed(
    BOOL,
    lambda _: torch.float32,
    isnan="{0} != {0}",
    isinf="({0} == INF) | ({0} == -INF)",
    isfinite="{0} - {0} == 0",
)


@form("bitwise_not", (*INTEGERS, *BOOL))
def _bitwise_not(k: Lowering, input: Tensor) -> Tensor:
    return apply(k, "!{}" if k.dtype in BOOL else "~{}", input)


@form("abs", NUMBERS)
def _abs(k: Lowering, input: Tensor) -> Tensor:
    return apply(
        k, "from_bits(bits_of({}) & 0x7fffffff)" if k.dtype in FLOAT else "{0} < 0 ? -{0} : {0}", input
    )


@form("add", NUMBERS)
def _add(k: Lowering, input: Any, other: Any, alpha: Any = 1) -> Tensor:
    if alpha == 1:
        return apply(k, ADD, input, other)
    return apply(
        k, "multiply_add({2}, {1}, {0})" if k.dtype in FLOAT else "{0} + {2} * {1}", input, other, alpha
    )


@form("sub", NUMBERS)
def _sub(k: Lowering, input: Any, other: Any, alpha: Any = 1) -> Tensor:
    return apply(k, "{} - {}", input, other) if alpha == 1 else _add(k, input, other, -alpha)


@form("mul", ANY)
def _mul(k: Lowering, input: Any, other: Any) -> Tensor:
    product = apply(k, "{} * {}", input, other)
    product.parts = [input, other]
    return product


@form("div", NUMBERS)
def _div(k: Lowering, input: Any, other: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return apply(k, "{} / {}", input, other)
    require(
        k.dtype in INTEGERS and type(other) is int and other > 0,
        "it rounds, and not by a positive whole number",
    )
    return apply(k, "floor_div({}, {})" if rounding_mode == "floor" else "{} / {}", input, other)


@form("floor_divide", INTEGERS)
def _floor_divide(k: Lowering, input: Any, other: Any) -> Tensor:
    return _div(k, input, other, "floor")


@form("remainder", INTEGERS)
def _remainder(k: Lowering, input: Any, other: Any) -> Tensor:
    return apply(k, "{} - {} * {}", input, _floor_divide(k, input, other), other)


_POWERS = {1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}", -1: "1 / {0}", -2: "1 / ({0} * {0})"}
_POWERS |= {0.5: "__builtin_sqrtf({0})", -0.5: "1 / __builtin_sqrtf({0})"}  # type: ignore[dict-item]


@form("pow")
def _pow(k: Lowering, input: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, (int, float)) and exponent in _POWERS:
        return apply(k, _POWERS[exponent], input)  # type: ignore[index]
    return apply(k, "__builtin_powf({}, {})", input, exponent)


@form("maximum", NUMBERS)
def _maximum(k: Lowering, input: Any, other: Any) -> Tensor:
    return apply(k, "maximum({}, {})" if k.dtype in FLOAT else "most({}, {})", input, other)


@form("minimum", NUMBERS)
def _minimum(k: Lowering, input: Any, other: Any) -> Tensor:
    return apply(k, "minimum({}, {})" if k.dtype in FLOAT else "least({}, {})", input, other)


@form("clamp clamp_min clamp_max", NUMBERS)
def _clamp(k: Lowering, input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for bound, formula, general in ((min, AT_LEAST, _maximum), (max, AT_MOST, _minimum)):
        if bound is not None:
            is_plain = k.dtype in FLOAT and isinstance(bound, (int, float)) and bound == bound
            input = apply(k, formula, input, bound) if is_plain else general(k, input, bound)
    return input


@form("relu", NUMBERS)
def _relu(k: Lowering, input: Tensor) -> Tensor:
    return _clamp(k, input, 0)


@form("hardtanh")
def _hardtanh(k: Lowering, input: Tensor, min_val: Any, max_val: Any) -> Tensor:
    return _clamp(k, input, min_val, max_val)


@form("leaky_relu")
def _leaky_relu(k: Lowering, input: Tensor, negative_slope: Any) -> Tensor:
    return apply(k, "{0} > 0 ? {0} : {0} * {1}", input, negative_slope)


@form("prelu")
def _prelu(k: Lowering, input: Tensor, weight: Tensor) -> Tensor:
    return _leaky_relu(k, input, per_channel(weight, input))


@form("elu")
def _elu(k: Lowering, input: Tensor, alpha: Any, scale: Any, input_scale: Any) -> Tensor:
    return apply(
        k, "{0} > 0 ? {0} * {2} : exp_minus_one({0} * {3}) * ({1} * {2})", input, alpha, scale, input_scale
    )


@form("softplus")
def _softplus(k: Lowering, input: Tensor, beta: Any, threshold: Any) -> Tensor:
    return apply(k, "{0} * {1} > {2} ? {0} : softplus({0} * {1}) / {1}", input, beta, threshold)


@form("gelu")
def _gelu(k: Lowering, input: Tensor, approximate: str) -> Tensor:
    return apply(k, "tanh_gelu({})" if approximate == "tanh" else "gelu({})", input)


@form("addcmul")
def _addcmul(k: Lowering, input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Any) -> Tensor:
    return apply(k, "multiply_add({3} * {1}, {2}, {0})", input, tensor1, tensor2, value)


@form("where", ANY)
def _where(k: Lowering, condition: Tensor, input: Any, other: Any) -> Tensor:
    return apply(k, "{} ? {} : {}", condition, input, other, within=[torch.bool, k.dtype, k.dtype])


@form("masked_fill", ANY)
def _masked_fill(k: Lowering, input: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _where(k, mask, value, input)


@form("to", ANY)
def _to(k: Lowering, input: Tensor, other: Any = None) -> Tensor:
    if input.dtype in FLOAT and k.dtype in INTEGERS:
        return apply(k, f"truncated({{}}, {torch.iinfo(k.dtype).bits})", input, within=torch.float32)
    return input if input.dtype == k.dtype else apply(k, "{}", input)


@form("batch_norm")
def _batch_norm(
    k: Lowering, input: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool,
    momentum: Any, eps: float, cudnn_enabled: bool,
) -> Tensor:  # fmt: skip
    require(not training, "it takes its statistics from the batch")
    scale = apply(k, "1 / __builtin_sqrtf({} + {}) * {}", running_var, eps, weight or 1)
    shift = apply(k, "multiply_add(-{}, {}, {})", running_mean, k.stored(scale), bias or 0)
    return apply(
        k, "multiply_add({}, {}, {})", input, per_channel(scale, input), per_channel(k.stored(shift), input)
    )


def per_channel(factors: Tensor, image: Tensor) -> Tensor:
    return reshaped(factors, [factors.numel, *[1] * (image.ndim - 2)] if image.ndim > 1 else [])


@form("full full_like new_full", ANY)
def _full(k: Lowering, fill_value: Any, input: Any = None, size: Any = None) -> Tensor:
    check_fits(fill_value, k.dtype)
    return filled(k.shape, fill_value, k.dtype)


for _names, _number in (("zeros zeros_like new_zeros", 0), ("ones ones_like new_ones", 1)):
    form(_names, ANY)(lambda k, input=None, size=None, number=_number: filled(k.shape, number, k.dtype))


@form("scalar_tensor", ANY)
def _scalar_tensor(k: Lowering, s: Any) -> Tensor:
    return _full(k, s)


@form("arange", NUMBERS)
def _arange(k: Lowering, start: Any, end: Any, step: Any) -> Tensor:
    require(
        not any(isinstance(each, float) for each in (start, end, step)), "its bounds are not whole numbers"
    )
    return counting(k.shape, lambda index: start + index[0] * step, k.dtype)


def counting(shape: Index, number: Callable[[Index], Size], dtype: torch.dtype) -> Tensor:
    return derived([], shape, lambda body, index: body.number(number(index), dtype), 1, dtype)


for _name, _sign in (("tril", 1), ("triu", -1)):

    @form(_name, ANY)
    def _triangle(k: Lowering, input: Tensor, diagonal: Size, sign: int = _sign) -> Tensor:
        beyond = counting(k.shape[-2:], lambda index: sign * (index[1] - index[0] - diagonal), torch.int64)
        return apply(k, "{} > 0 ? 0 : {}", beyond, input, within=[torch.int64, k.dtype])
