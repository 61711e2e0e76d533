"""Sums, means, extremes and softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fxfusion.targets.onnxruntime.forms.table import BOOL, FLOAT, NUMBERS, form
from fxfusion.targets.onnxruntime.writer import Operand, Writer, require

# Its kernels add one number after another, so the error of a sum in float32 grows with the count.
_LONGEST_SUM = 4096
# A global pool keeps a sum for each lane of a vector, and is worth more to a conv net.
_LARGEST_POOL = 16384


def axes_of(x: Operand, dim: int | Sequence[int] | None) -> list[int]:
    require(x.ndim, "its operand has no axes")
    return sorted(axis % x.ndim for axis in ([dim] if isinstance(dim, int) else dim or range(x.ndim)))


def _count(x: Operand, axes: Sequence[int]) -> Any:
    return math.prod(x.shape[axis] for axis in axes)


def total(w: Writer, op: str, x: Any, axes: list[int], count: Any, keepdim: bool = True) -> Any:
    """ReduceSum or ReduceMean of ``count`` numbers in float32."""
    reduce = partial(getattr(w, op), keepdims=int(keepdim))
    if isinstance(count, int) and count <= _LONGEST_SUM:
        return reduce(x, axes)
    return w.cast(reduce(w.cast(x, torch.float64), axes), torch.float32)


@form("sum sum.dim_IntList", NUMBERS)
def _sum(w: Writer, x: Operand, dim: Any = None, keepdim: bool = False) -> Any:
    axes, result = axes_of(x, dim), w.cast(x)
    if w.result.dtype in FLOAT:
        return total(w, "ReduceSum", result, axes, _count(x, axes), keepdim)
    for axis in axes:  # its ReduceSum adds integers in floating point
        result = w.Slice(w.CumSum(w.Pad(result, [1, 0], None, [axis]), axis), [-1], [2**63 - 1], [axis])
    return result if keepdim else w.Squeeze(result, axes)


@form("mean mean.dim")
def mean(w: Writer, x: Operand, dim: Any = None, keepdim: bool = False) -> Any:
    axes = axes_of(x, dim)
    count = _count(x, axes)
    if x.ndim == 4 and axes == [2, 3] and isinstance(count, int) and count <= _LARGEST_POOL:
        # Unlike ReduceMean, this leaves the image in the blocked layout of the convs around it.
        pooled = w.GlobalAveragePool(w.cast(x))
        return pooled if keepdim else w.Flatten(pooled, axis=1)
    return total(w, "ReduceMean", w.cast(x), axes, count, keepdim)


@form("var.dim var.correction")
def _var(
    w: Writer, x: Operand, dim: Any, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Any:
    axes, wide = axes_of(x, dim), w.cast(x, torch.float64)
    centred = w.Sub(wide, w.ReduceMean(wide, axes))
    squares = w.ReduceSum(w.Mul(centred, centred), axes, keepdims=int(keepdim))
    count, lost, zero = (
        w.cast(number, torch.float64)
        for number in (_count(x, axes), int(unbiased) if correction is None else correction, 0)
    )
    return w.cast(w.Div(squares, w.Max(w.Sub(count, lost), zero)))


@form("linalg_vector_norm")
def _vector_norm(w: Writer, x: Operand, order: Any, dim: Any, keepdim: bool) -> Any:
    require(order in (1, 2), "only the norms of order 1 and 2 are tested")
    axes = axes_of(x, dim)
    count = _count(x, axes)
    if order == 1 or (isinstance(count, int) and count == 1):
        return total(w, "ReduceSum", w.Abs(x), axes, count, keepdim)
    return w.Sqrt(total(w, "ReduceSum", w.Mul(x, x), axes, count, keepdim))


@form("cumsum", NUMBERS)
def _cumsum(w: Writer, x: Operand, dim: int) -> Any:
    (axis,) = axes_of(x, dim)
    return w.cast(
        w.CumSum(w.cast(w.cast(x), torch.float64 if w.result.dtype in FLOAT else torch.int64), axis)
    )


def _any(w: Writer, flags: Any, axes: list[int], keepdim: bool) -> Any:
    return w.Greater(w.ReduceMax(w.cast(flags, torch.float32), axes, keepdims=int(keepdim)), 0.0)


@form("any any.dim", BOOL)
def _some(w: Writer, x: Operand, dim: Any = None, keepdim: bool = False) -> Any:
    return _any(w, w.cast(x), axes_of(x, dim), keepdim)


@form("all all.dim", BOOL)
def _all(w: Writer, x: Operand, dim: Any = None, keepdim: bool = False) -> Any:
    return w.Not(_any(w, w.Not(w.cast(x)), axes_of(x, dim), keepdim))


def _extreme(op: str, w: Writer, x: Operand, dim: Any = None, keepdim: bool = False) -> Any:
    """Its kernels pass over a NaN, which torch takes for the extreme."""
    axes = axes_of(x, dim)
    return w.Where(
        _any(w, w.IsNaN(x), axes, keepdim), math.nan, getattr(w, op)(x, axes, keepdims=int(keepdim))
    )


form("amax max")(partial(_extreme, "ReduceMax"))
form("amin min")(partial(_extreme, "ReduceMin"))


def _place_of_extreme(op: str, w: Writer, x: Operand, dim: int | None, keepdim: bool) -> Any:
    require(dim is not None and x.dtype in FLOAT, "it is only tested along one axis of float32")
    axes, is_nan = axes_of(x, dim), w.IsNaN(x)
    along = {"axis": axes[0], "keepdims": int(keepdim)}
    first_nan = w.ArgMax(w.cast(is_nan, torch.float32), **along)
    return w.Where(_any(w, is_nan, axes, keepdim), first_nan, getattr(w, op)(x, **along))


form("argmax", NUMBERS)(partial(_place_of_extreme, "ArgMax"))
form("argmin", NUMBERS)(partial(_place_of_extreme, "ArgMin"))


@form("softmax.int")
def _softmax(w: Writer, x: Operand, dim: int, dtype: Any) -> Any:
    return w.Softmax(w.cast(x), axis=axes_of(x, dim)[0])


@form("log_softmax.int")
def _log_softmax(w: Writer, x: Operand, dim: int, dtype: Any) -> Any:
    return w.LogSoftmax(w.cast(x), axis=axes_of(x, dim)[0])
