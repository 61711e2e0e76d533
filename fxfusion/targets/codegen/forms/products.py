"""Matrix products and attention."""

from __future__ import annotations

import math
from typing import Any

import torch

from fxfusion.targets.codegen.forms.pointwise import apply
from fxfusion.targets.codegen.forms.table import FLOAT, fixed, form, require
from fxfusion.targets.codegen.lowering import ADD, Lowering
from fxfusion.targets.codegen.program import Kernel
from fxfusion.targets.codegen.scalars import Address, Buffer
from fxfusion.targets.codegen.sizes import Index, Size, ceil_div, dense_strides
from fxfusion.targets.codegen.tensors import (
    Tensor,
    expanded,
    in_memory,
    padded,
    permuted,
    reshaped,
    transposed,
)
from fxfusion.targets.codegen.weights import Panels, panel_width


def one_tap(size: Size) -> list[Size]:
    """An Axis of jobs.h."""
    return [size, 1, 1, 1, 0]


def _panels(k: Lowering, matrices: Tensor) -> Panels:
    """Packs [groups, depth, columns] on each call, in a loop."""
    groups, depth, columns = matrices.shape
    width = panel_width(k.cpu, columns)
    count = ceil_div(columns, width)
    whole = padded(k.shared(matrices), 2, 0, count * width - columns)
    cut = permuted(reshaped(whole, [groups, depth, count, width]), [0, 2, 1, 3])
    return Panels(k.locate(k.copied(cut, range(4)))[0], width)


def _rows_of(k: Lowering, x: Tensor, shape: Index) -> tuple[Address, list[Size]]:
    k.absorb(x)
    if (found := (rows := reshaped(x, shape)).located()) is None and x.constant is None:
        x.become(k.copied(x, range(x.ndim)))  # so that its other readers compute it no more
        rows = reshaped(x, shape)
    return found if found and found[1][-1] == 1 else k.locate(rows)


def product_step(
    k: Lowering, x: Tensor, panels: Panels, groups: Size, columns: Size, bias: Tensor | None, **fields: Any
) -> Kernel:
    """x is [..., depth], and its first axes are the groups. The bias is one row, or one for each group."""
    rows, depth = math.prod(x.shape[:-1] if groups == 1 else x.shape[-2:-1]), x.shape[-1]
    start, strides = _rows_of(k, x, [groups, rows, depth])
    added, bias_strides = _rows_of(k, bias, [math.prod(bias.shape[:-1]), columns]) if bias else (None, [0])
    result = k.result(groups * rows, columns, added)
    job = {
        "input": [start, 1, 1, rows, 0, 0, strides[1]],
        "y": one_tap(1),
        "x": one_tap(rows),
        "depth": depth // (4 // x.dtype.itemsize),
        "columns": columns,
        "groups": groups,
        "group_input": strides[0],
        "group_bias": bias_strides[0],
        "group_rows": rows,
        "weights": panels.job,
        "result": result,
    }
    return Kernel("product", job | fields, 2 * groups * rows * depth * columns)


def product(k: Lowering, *operands: Any, **fields: Any) -> Tensor:
    """Launches that step, as the call in hand."""
    step = product_step(k, *operands, **fields)
    result, rows = step.job["result"], step.job["groups"] * step.job["group_rows"]
    return in_memory(result["data"], k.shape, dense_strides(k.shape), k.launch(step, result, rows))


def _with_bias(
    k: Lowering, x: Tensor, panels: Panels, groups: Size, columns: Size, bias: Tensor | None
) -> Tensor:
    if (
        bias
        and bias.shape[-1:] == [columns]
        and (bias.numel == columns or bias.shape == [groups, 1, columns])
    ):
        return product(k, x, panels, groups, columns, bias)
    result = product(k, x, panels, groups, columns, None)
    return apply(k, ADD, result, bias) if bias else result


@form("linear")
def _linear(k: Lowering, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require(weight.ndim == 2, "its weight is no matrix")
    if not weight.constant:
        return _matmul(k, input, transposed(weight), bias)
    return _with_bias(
        k, input, weight.constant.packed(k.cpu, (0, 1), may_narrow=True), 1, weight.shape[0], bias
    )


@form("matmul")
def _matmul(k: Lowering, input: Tensor, other: Tensor, bias: Tensor | None = None) -> Tensor:
    depth, columns = other.shape[-2:] if other.ndim > 1 else (other.shape[0], 1)
    batch = [] if other.ndim < 3 or math.prod(other.shape[:-2]) == 1 else k.shape[: -min(2, input.ndim)]
    groups = math.prod(batch)
    if batch:
        input = expanded(input, [*batch, *([1, *input.shape])[-2:]])
    if other.constant and (other.ndim == 2 or other.shape == [groups, depth, columns]):
        axes = (1, 0) if other.ndim == 2 else (0, 2, 1)
        panels = other.constant.packed(k.cpu, axes, groups, may_narrow=True, is_stack=other.ndim == 3)
    else:
        matrices = expanded(other, [*batch, depth, columns]) if batch else other
        panels = _panels(k, reshaped(matrices, [groups, depth, columns]))
    return _with_bias(k, input, panels, groups, columns, bias)


@form("addmm")
def _addmm(k: Lowering, input: Tensor, mat1: Tensor, mat2: Tensor, beta: Any, alpha: Any) -> Tensor:
    fixed(beta, alpha)
    require(alpha != 0, "it ignores its product")
    if alpha == beta == 1:
        return _matmul(k, mat1, mat2, input)
    scaled = apply(k, "{} * {}", _matmul(k, mat1, mat2), alpha)
    return apply(k, "{} + {} * {}", scaled, input, beta) if beta else scaled


@form("baddbmm")
def _baddbmm(k: Lowering, input: Tensor, batch1: Tensor, batch2: Tensor, beta: Any, alpha: Any) -> Tensor:
    return _addmm(k, input, batch1, batch2, beta, alpha)


def _on_four_axes(x: Tensor) -> Tensor:
    return reshaped(x, [1] * (4 - x.ndim) + x.shape)


def _heads(k: Lowering, x: Tensor) -> list[Any]:
    start, strides = k.locate(_on_four_axes(x))
    return [start, *strides[:3]]


def _runs(x: Tensor) -> list[Tensor]:
    """The two pieces of a cat along the sequence, which then is never made."""
    return x.parts[1:] if len(x.parts) == 3 and x.parts[0] == x.ndim - 2 else [x]


def _scores_to_add(k: Lowering, mask: Tensor) -> Tensor:
    """With a row for each key. Layers that share a mask share this too."""
    if mask not in k.masks:
        added = mask if mask.dtype in FLOAT else apply(k, "{} ? 0 : -INF", mask, within=torch.bool)
        k.masks[mask] = k.copied(transposed(_on_four_axes(added)), range(4))
    return k.masks[mask]


@form("scaled_dot_product_attention")
def _attention(
    k: Lowering, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float,
    is_causal: bool, scale: float | None, enable_gqa: bool,
) -> Tensor:  # fmt: skip
    require(dropout_p == 0 and not (is_causal and attn_mask), "it has dropout, or two masks")
    require(
        len(k.shape) <= 4 and query.shape[:-1] == k.shape[:-1], "it has too many axes, or repeats its queries"
    )
    batches, heads, queries, depth = _on_four_axes(query).shape
    key_heads, value_heads = (_on_four_axes(x).shape[1] for x in (key, value))
    require(key_heads == value_heads, "its keys and values have other heads")
    fixed(scale, depth)
    sharing = 1 if key_heads == heads else heads // key_heads
    keys, values = _runs(key), _runs(value)
    if [run.shape[-2] for run in keys] != [run.shape[-2] for run in values]:
        keys, values = [key], [value]
    shape = [batches, heads, queries, value.shape[-1]]
    strides, result = dense_strides(shape, (0, 2, 1, 3)), Address(Buffer(torch.float32, math.prod(shape)))
    mask = attn_mask and _scores_to_add(k, attn_mask)
    job = {
        "batches": batches,
        "heads": heads,
        "sharing": sharing,
        "queries": queries,
        "lengths": [run.shape[-2] for run in keys],
        "depth": depth,
        "value_depth": shape[-1],
        "query": _heads(k, query),
        "keys": [_heads(k, run) for run in keys],
        "values": [_heads(k, run) for run in values],
        "result": [result, *strides[:3]],
        "mask": mask and _heads(k, mask),
        "mask_varies": bool(mask and mask.shape[-1] != 1),
        "causal": is_causal,
        "scale": float(depth**-0.5 if scale is None else scale),
    }
    flops = (1 if is_causal else 2) * batches * heads * queries * key.shape[-2] * (depth + shape[-1])
    return reshaped(in_memory(result, shape, strides, k.launch(Kernel("attention", job, flops))), k.shape)
