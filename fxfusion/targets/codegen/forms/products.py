"""Matrix products and attention."""

from __future__ import annotations

import math
from typing import Any

from fxfusion.targets.codegen.forms.pointwise import apply
from fxfusion.targets.codegen.forms.table import Call, fixed, form, require
from fxfusion.targets.codegen.ir.expressions import A, B, C
from fxfusion.targets.codegen.ir.layers import Attended, MatrixProduct
from fxfusion.targets.codegen.ir.reductions import SUM, reduced
from fxfusion.targets.codegen.ir.sizes import Size
from fxfusion.targets.codegen.ir.tensors import Tensor, expanded, reread, reshaped, transposed


def _product(
    call: Call, x: Tensor, weight: Tensor, axes: Any, groups: Size, columns: Size, bias: Tensor | None
) -> Tensor:
    fits = (
        bias
        and bias.shape[-1:] == [columns]
        and (bias.numel == columns or bias.shape == [groups, 1, columns])
    )
    result = MatrixProduct(call.shape, call.dtype, x, weight, axes, groups, columns, bias if fits else None)
    return apply(call, A + B, result, bias) if bias and not fits else result


@form("linear")
def _linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require(weight.ndim == 2, "its weight is no matrix")
    if weight.constant is None:
        return matmul(call, input, transposed(weight), bias)
    return _product(call, input, weight, (0, 1), 1, weight.shape[0], bias)


@form("matmul")
def matmul(call: Call, input: Tensor, other: Tensor, bias: Tensor | None = None) -> Tensor:
    depth, columns = other.shape[-2:] if other.ndim > 1 else (other.shape[0], 1)
    if columns == 1 and other.constant is None:  # a panel would be nearly all padding
        row = transposed(other) if other.ndim > 1 else other
        terms = apply(call, A * B, input, reread(row))
        sums = reshaped(reduced(terms, [terms.ndim - 1], SUM, call.dtype), call.shape)
        return apply(call, A + B, sums, bias) if bias else sums
    batch = [] if other.ndim < 3 or math.prod(other.shape[:-2]) == 1 else call.shape[: -min(2, input.ndim)]
    groups = math.prod(batch)
    if batch:
        input = expanded(input, [*batch, *([1, *input.shape])[-2:]])
    if other.constant is not None and (other.ndim == 2 or other.shape == [groups, depth, columns]):
        return _product(call, input, other, (1, 0) if other.ndim == 2 else (0, 2, 1), groups, columns, bias)
    matrices = expanded(other, [*batch, depth, columns]) if batch else other
    return _product(call, input, reshaped(matrices, [groups, depth, columns]), None, groups, columns, bias)


@form("addmm")
def _addmm(call: Call, input: Tensor, mat1: Tensor, mat2: Tensor, beta: Any, alpha: Any) -> Tensor:
    fixed(beta, alpha)
    require(alpha != 0, "it ignores its product")
    if alpha == beta == 1:
        return matmul(call, mat1, mat2, input)
    scaled = apply(call, A * B, matmul(call, mat1, mat2), alpha)
    return apply(call, A + B * C, scaled, input, beta) if beta else scaled


@form("baddbmm")
def _baddbmm(call: Call, input: Tensor, batch1: Tensor, batch2: Tensor, beta: Any, alpha: Any) -> Tensor:
    return _addmm(call, input, batch1, batch2, beta, alpha)


@form("scaled_dot_product_attention")
def _attention(
    call: Call, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float,
    is_causal: bool, scale: float | None, enable_gqa: bool,
) -> Tensor:  # fmt: skip
    require(dropout_p == 0 and not (is_causal and attn_mask), "it has dropout, or two masks")
    require(
        len(call.shape) <= 4 and query.shape[:-1] == call.shape[:-1],
        "it has too many axes, or repeats its queries",
    )
    require(len({[1, 1, *x.shape][-3] for x in (key, value)}) == 1, "its keys and values have other heads")
    fixed(scale, depth := query.shape[-1])
    shape, scale = (
        [1, 1, *call.shape[:-1], value.shape[-1]][-4:],
        float(depth**-0.5 if scale is None else scale),
    )
    return reshaped(Attended(shape, call.dtype, query, key, value, attn_mask, is_causal, scale), call.shape)
