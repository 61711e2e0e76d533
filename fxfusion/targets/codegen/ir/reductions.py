"""Tensors whose elements each depend on a whole axis."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fxfusion.targets.codegen.ir.expressions import A, B, Op
from fxfusion.targets.codegen.ir.sizes import Size
from fxfusion.targets.codegen.ir.tensors import Tensor, pointwise


class Reduction(NamedTuple):
    identity: Any
    op: Op  # of the total and one more element


SUM, PRODUCT = Reduction(0, Op.ADD), Reduction(1, Op.MULTIPLY)
ANY, ALL = Reduction(0, Op.OR), Reduction(1, Op.AND)


@dataclass(frozen=True, eq=False)
class Reduced(Tensor):
    """The reduced axes stay, with size 1."""

    x: Tensor
    axes: frozenset[int]
    how: Reduction


@dataclass(frozen=True, eq=False)
class Running(Tensor):
    """Each element is the reduction of those up to it."""

    x: Tensor
    axis: int
    how: Reduction


def reduced(x: Tensor, axes: Iterable[int], how: Reduction, dtype: torch.dtype) -> Tensor:
    axes = frozenset(axes)
    return Reduced([1 if axis in axes else size for axis, size in enumerate(x.shape)], dtype, x, axes, how)


def count(x: Tensor, axes: Iterable[int]) -> Size:
    return math.prod(x.shape[axis] for axis in axes)


def mean(x: Tensor, axes: Iterable[int], dtype: torch.dtype = torch.float32) -> Tensor:
    return pointwise(A / B, reduced(x, axes, SUM, dtype), count(x, axes), dtype=dtype)


def extreme(x: Tensor, axes: Iterable[int], highest: bool) -> Tensor:
    if x.dtype.is_floating_point:
        how = Reduction(-math.inf, Op.MAXIMUM) if highest else Reduction(math.inf, Op.MINIMUM)
    else:
        limits = torch.iinfo(x.dtype)
        how = Reduction(limits.min, Op.MOST) if highest else Reduction(limits.max, Op.LEAST)
    return reduced(x, axes, how, x.dtype)
