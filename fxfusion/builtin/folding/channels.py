"""Constants that vary along one axis at most, and the multiplies and adds that apply them.

Each is a float64 tensor of shape [] or [channels, 1, ..., 1], so its rank tells its axis, counted from the end.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxfusion import Value, same_shape
from fxfusion.builtin.folding.numerics import exact
from fxfusion.errors import Refused


def on_axis(numbers: Tensor, axis: int) -> Tensor:
    return numbers.reshape(-1, *[1] * (-axis - 1))


def along(constant: Tensor, axis: int, owner: Value) -> Tensor:
    if constant.ndim not in (0, -axis):
        raise Refused(f"the constant does not vary along the channel axis of `{owner.name}`")
    return constant


def known_operand(operand: Any) -> Tensor | None:
    """The operand as a tensor, if it is a number or a constant."""
    if isinstance(operand, (int, float)):
        return torch.tensor(operand, dtype=torch.float64)
    return operand.constant if isinstance(operand, Value) else None


def as_scale(node: Value) -> tuple[Value, Tensor] | None:
    """``x`` and ``s`` if the node computes ``x * s`` for a constant ``s``."""
    if node.op == "div" and node["rounding_mode"] is None and (found := _with_constant(node, commutes=False)):
        return found[0], found[1].reciprocal()
    return _with_constant(node, commutes=True) if node.op == "mul" else None


def as_shift(node: Value) -> tuple[Value, Tensor] | None:
    """``x`` and ``c`` if the node computes ``x + c`` for a constant ``c``."""
    if node.op not in ("add", "sub") or not isinstance(alpha := node["alpha"], (int, float)):
        return None
    found = _with_constant(node, commutes=node.op == "add" and alpha == 1)
    return found and (found[0], found[1] * (alpha if node.op == "add" else -alpha))


def as_affine(node: Value) -> tuple[Tensor, Tensor] | None:
    """``s`` and ``c`` if the node is a scale or a shift, which makes ``x * s + c`` of its operand."""
    if found := as_scale(node):
        return found[1], found[1].new_zeros(())
    return (found[1].new_ones(()), found[1]) if (found := as_shift(node)) else None


def _with_constant(node: Value, commutes: bool) -> tuple[Value, Tensor] | None:
    if not node.is_tensor or not node.dtype.is_floating_point:
        return None
    first, second = node["input"], node["other"]
    for x, other in [(first, second), (second, first)][: 1 + commutes]:
        varies = isinstance(x, Value) and x.is_tensor and x.constant is None
        if varies and (known := known_operand(other)) is not None:
            if not same_shape(x.shape, node.shape) or x.dtype != node.dtype:
                raise Refused("the constant changes the result's shape or dtype")
            return x, _per_channel(known)
    return None


def _per_channel(known: Tensor) -> Tensor:
    varying = [axis for axis in range(-known.ndim, 0) if known.shape[axis] != 1 and known.stride(axis)]
    if len(varying) > 1 or known.numel() == 0:
        raise Refused("the constant is neither a scalar nor per-channel")
    line = exact(known[tuple(slice(None) if axis in varying else 0 for axis in range(-known.ndim, 0))])
    return on_axis(line, varying[0]) if varying else line
