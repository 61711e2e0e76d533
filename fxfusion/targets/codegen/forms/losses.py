"""Losses and distances."""

from __future__ import annotations

from typing import Any

import torch

from fxfusion.targets.codegen.forms.halves import stored
from fxfusion.targets.codegen.forms.layout import axis_of
from fxfusion.targets.codegen.forms.pointwise import apply
from fxfusion.targets.codegen.forms.reductions import log_softmax, vector_norm
from fxfusion.targets.codegen.forms.table import FLOAT, Call, form, require
from fxfusion.targets.codegen.ir.expressions import A, B, C, D, Expression, Op
from fxfusion.targets.codegen.ir.reductions import SUM, mean, reduced
from fxfusion.targets.codegen.ir.tensors import LookedUp, Tensor, expanded, reread, reshaped

NONE, MEAN = 0, 1  # torch's numbers for reductions. The third is a sum.
_GAP = Op.MAGNITUDE(A - B)


def _step(call: Call, formula: Expression, *operands: Any) -> Tensor:
    return stored(call, apply(call, formula, *operands))


def _total(x: Tensor) -> Tensor:
    return reshaped(reduced(x, range(x.ndim), SUM, x.dtype), [])


def _finished(losses: Tensor, reduction: int) -> Tensor:
    if reduction == NONE:
        return losses
    return reshaped(mean(losses, range(losses.ndim)), []) if reduction == MEAN else _total(losses)


for _name, _formula in (("mse_loss", (A - B) * (A - B)), ("l1_loss", _GAP)):
    form(_name)(
        lambda call, input, target, reduction, formula=_formula: _finished(
            apply(call, formula, input, target), reduction
        )
    )


@form("smooth_l1_loss")
def _smooth_l1(call: Call, input: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    gap = apply(call, _GAP, input, target)
    return _finished(apply(call, Op.SELECT(A < B, 0.5 * A * A / B, A - 0.5 * B), gap, beta), reduction)


@form("huber_loss")
def _huber(call: Call, input: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    gap = apply(call, _GAP, input, target)
    return _finished(apply(call, Op.SELECT(A < B, 0.5 * A * A, B * (A - 0.5 * B)), gap, delta), reduction)


@form("kl_div")
def _kl_div(call: Call, input: Tensor, target: Tensor, reduction: int, log_target: bool) -> Tensor:
    formula = Op.EXP(B) * (B - A) if log_target else Op.SELECT(Op.EQUAL(B, 0), 0, B * Op.LOG(B)) - B * A
    return _finished(apply(call, formula, input, target), reduction)


@form("binary_cross_entropy_with_logits")
def _binary_cross_entropy(
    call: Call, input: Tensor, target: Tensor, weight: Any, pos_weight: Any, reduction: int
) -> Tensor:
    surprise = Op.SOFTPLUS(-A) * ((C - 1) * B + 1) if pos_weight else Op.SOFTPLUS(-A)
    losses = apply(call, ((1 - B) * A + surprise) * D, input, target, pos_weight or 1, weight or 1)
    return _finished(losses, reduction)


@form("nll_loss_nd")
def _nll_loss(
    call: Call, input: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int
) -> Tensor:
    axis = min(1, input.ndim - 1)
    require(
        target.dtype == torch.int64 and target.ndim == input.ndim - 1,
        "its target is not one class for each row",
    )
    call.equate(target.shape, input.shape[:axis] + input.shape[axis + 1 :])
    counts = apply(call, Op.UNEQUAL(A, B), target, ignore_index, dtype=torch.bool, within=torch.int64)
    classes = apply(call, Op.SELECT(A, B, 0), counts, target, dtype=torch.int64)
    picked = LookedUp(
        target.shape, input.dtype, input, {axis: classes}, lambda i: (i, [*i[:axis], 0, *i[axis:]])
    )
    weights = LookedUp(target.shape, input.dtype, weight, {0: classes}, lambda i: (i, [0])) if weight else 1
    losses = apply(call, Op.SELECT(A, -B * C, 0), counts, picked, weights)
    if reduction != MEAN:
        return _finished(losses, reduction)
    return apply(call, A / B, _total(losses), _total(apply(call, Op.SELECT(A, B, 0), counts, weights)))


@form("cross_entropy_loss")
def _cross_entropy(
    call: Call,
    input: Tensor,
    target: Tensor,
    weight: Any,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    require(label_smoothing == 0, "it smooths its labels")
    logs = log_softmax(call, input, axis := min(1, input.ndim - 1))
    if target.dtype not in FLOAT:
        return _nll_loss(call, logs, target, weight, reduction, ignore_index)
    weights = reshaped(weight, [*weight.shape, *[1] * (input.ndim - axis - 1)]) if weight else 1
    losses = reduced(apply(call, -A * B * C, logs, target, weights), [axis], SUM, call.dtype)
    return _finished(reshaped(losses, input.shape[:axis] + input.shape[axis + 1 :]), reduction)


@form("cosine_similarity")
def _cosine_similarity(call: Call, x1: Tensor, x2: Tensor, dim: int, eps: float) -> Tensor:
    shape = apply(call, A, x1, x2).shape
    pair = [expanded(reread(x), shape) for x in (x1, x2)]
    axes = [axis_of(pair[0], dim)]
    norms = [stored(call, vector_norm(call, x, 2, axes)) for x in pair]
    units = [_step(call, A / Op.AT_LEAST(B, C), x, norm, eps) for x, norm in zip(pair, norms)]
    return reshaped(reduced(_step(call, A * B, *units), axes, SUM, call.dtype), call.shape)


def _distance(call: Call, a: Tensor, b: Tensor, p: float, eps: float) -> Tensor:
    require(a.dtype in FLOAT or b.dtype in FLOAT, "it subtracts integers")
    gaps = _step(call, A + B, _step(call, A - B, a, b), eps)
    return reshaped(stored(call, vector_norm(call, gaps, p, [axis_of(gaps, -1)])), gaps.shape[:-1])


@form("pairwise_distance")
def _pairwise_distance(call: Call, x1: Tensor, x2: Tensor, p: float, eps: float, keepdim: bool) -> Tensor:
    return reshaped(_distance(call, x1, x2, p, eps), call.shape)


@form("triplet_margin_loss")
def _triplet_margin_loss(
    call: Call, anchor: Tensor, positive: Tensor, negative: Tensor, margin: float, p: float, eps: float, swap: bool,
    reduction: int,
) -> Tensor:  # fmt: skip
    near, far = (_distance(call, anchor, other, p, eps) for other in (positive, negative))
    if swap:
        far = apply(call, Op.MINIMUM(A, B), far, _distance(call, positive, negative, p, eps))
    return _finished(_step(call, Op.AT_LEAST(A - B, 0), _step(call, A + B, near, margin), far), reduction)
