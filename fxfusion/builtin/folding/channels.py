"""Constants that vary along one axis at most, and the multiplies and adds that apply them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxfusion import Value, same_shape
from fxfusion.builtin.folding.numerics import CannotFold, exact


@dataclass(frozen=True, eq=False)
class PerChannel:
    """A float64 number for each index of ``axis``, which counts from the end. With no axis, one for all."""

    values: Tensor
    axis: int | None = None

    @classmethod
    def of(cls, known: Tensor) -> PerChannel:
        varying = [axis for axis in range(-known.ndim, 0) if known.shape[axis] != 1 and known.stride(axis)]
        if len(varying) > 1 or known.numel() == 0:
            raise CannotFold("the constant is neither a scalar nor per-channel")
        line = known[tuple(slice(None) if axis in varying else 0 for axis in range(-known.ndim, 0))]
        return cls(exact(line), *varying)

    @property
    def broadcast(self) -> Tensor:
        """The values, shaped to combine with the tensor that they belong to."""
        return self.values if self.axis is None else self.values.reshape(-1, *[1] * (-self.axis - 1))

    def along(self, axis: int, owner: Value) -> Tensor:
        if self.axis not in (None, axis):
            raise CannotFold(f"the constant does not vary along the channel axis of `{owner.name}`")
        return self.values

    def times(self, number: float | Tensor) -> PerChannel:
        return PerChannel(self.values * number, self.axis)

    def combined(self, other: PerChannel) -> PerChannel | None:
        """The product of the two. None if they vary along different axes."""
        axes = {self.axis, other.axis} - {None}
        return PerChannel(self.values * other.values, *axes) if len(axes) < 2 else None

    def inverse(self) -> PerChannel:
        return PerChannel(self.values.reciprocal(), self.axis)

    def equals(self, other: PerChannel) -> bool:
        return self.axis == other.axis and torch.equal(self.values, other.values)


def known_operand(operand: Any) -> Tensor | None:
    """The operand as a tensor, if it is a number or a constant."""
    if isinstance(operand, (int, float)):
        return torch.tensor(operand, dtype=torch.float64)
    return operand.constant if isinstance(operand, Value) else None


def _with_constant(node: Value, commutes: bool) -> tuple[Value, Tensor] | None:
    if not node.is_tensor or not node.dtype.is_floating_point:
        return None
    first, second = node["input"], node["other"]
    for x, other in [(first, second), (second, first)][: 1 + commutes]:
        if not isinstance(x, Value) or not x.is_tensor or (known := known_operand(other)) is None:
            continue
        if x.constant is None:
            if not same_shape(x.shape, node.shape) or x.dtype != node.dtype:
                raise CannotFold("the constant changes the result's shape or dtype")
            return x, known
    return None


def as_scale(node: Value) -> tuple[Value, PerChannel] | None:
    """``x`` and ``s`` if the node computes ``x * s`` for a constant ``s``."""
    divides = node.op == "div" and node["rounding_mode"] is None
    if not (divides or node.op == "mul") or (found := _with_constant(node, not divides)) is None:
        return None
    scale = PerChannel.of(found[1])
    return found[0], scale.inverse() if divides else scale


def as_shift(node: Value) -> tuple[Value, PerChannel] | None:
    """``x`` and ``c`` if the node computes ``x + c`` for a constant ``c``."""
    if node.op not in ("add", "sub") or not isinstance(alpha := node["alpha"], (int, float)):
        return None
    if (found := _with_constant(node, node.op == "add" and alpha == 1)) is None:
        return None
    return found[0], PerChannel.of(found[1]).times(alpha if node.op == "add" else -alpha)
