"""Tensors that kernels compute. Images are [batch, channels, *pixels], in whatever layout is scheduled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fxfusion.targets.codegen.ir.expressions import A, B, C, D, E, Op
from fxfusion.targets.codegen.ir.jobs import Axis
from fxfusion.targets.codegen.ir.sizes import Size
from fxfusion.targets.codegen.ir.tensors import Tensor, pointwise


class Scaling(NamedTuple):
    """A narrow input q stands for ``q - zero`` or ``q * steps + lows``, and a weight w for ``w * scales``."""

    scales: Tensor | None = None  # for each column
    zero: int = 0
    steps: Tensor | None = None  # for each row
    lows: Tensor | None = None
    factors: Tensor | None = None  # for each channel of the input of weights in groups


@dataclass(frozen=True, eq=False)
class MatrixProduct(Tensor):
    """x is [..., depth], and its first axes are the groups. The bias is one row, or one for each group."""

    x: Tensor
    weight: Tensor
    # The order in which a constant weight is [columns, depth] or [groups, columns, depth]. Without one, the
    # weight is [groups, depth, columns].
    weight_axes: Sequence[int] | None
    groups: Size
    columns: Size
    bias: Tensor | None
    scaling: Scaling | None = None


@dataclass(frozen=True, eq=False)
class Convolution(Tensor):
    x: Tensor
    weight: Tensor  # a constant
    bias: Tensor | None
    axes: Sequence[Axis]
    groups: int = 1
    tile: int = 0  # of Winograd's algorithm
    scaling: Scaling | None = None
    is_transposed: bool = False
    # In its weight, where they would turn an infinity into a NaN that the model lacks.
    has_added_zeros: bool = False


@dataclass(frozen=True, eq=False)
class Pool(Tensor):
    """The maximum or else the sum of a window of each channel."""

    x: Tensor
    axes: Sequence[Axis]
    takes_maximum: bool


@dataclass(frozen=True, eq=False)
class Attended(Tensor):
    """[batches, heads, queries, depth], of operands that may lack the first axes."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    is_causal: bool
    scale: float


@dataclass(frozen=True, eq=False)
class RecurrentLayer(Tensor):
    """[steps, batch, sides * size]. Each side has its first states, and its two weights and then their biases."""

    x: Tensor
    states: Sequence[Sequence[Tensor]]
    weights: Sequence[Sequence[Tensor]]


@dataclass(frozen=True, eq=False)
class LastState(Tensor):
    layer: RecurrentLayer
    side: int
    place: int


class Range(NamedTuple):
    """``clamp(round(x * factor) + zero, low, high)``."""

    factor: float
    zero: int
    low: int = 0
    high: int = 255


class Watch(NamedTuple):
    """In steps of the range: how much may be cut off, and how small the values may be, before torch takes the call."""

    slack: float
    faint: float


@dataclass(frozen=True, eq=False)
class Narrow(Tensor):
    """x in bfloat16, or within a range of uint8."""

    x: Tensor
    range: Range | None = None
    watch: Watch | None = None


def in_range(x: Tensor, factor: Tensor | float, zero: int, low: int, high: int) -> Tensor:
    """What a Range says, as a loop computes it."""
    formula = Op.TO_INT(Op.ROUNDED_WITHIN(A * B, C, D) + E)
    return pointwise(
        formula, x, factor, low - zero, high - zero, zero, dtype=torch.uint8, within=torch.float32
    )
