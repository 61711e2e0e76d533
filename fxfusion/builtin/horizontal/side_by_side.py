"""Several values of one shape, held side by side in one tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxfusion import Value, ops
from fxfusion.builtin.axes import moved
from fxfusion.errors import Refused
from fxfusion.ir.pieces import runs_of


@dataclass(frozen=True)
class Lanes:
    """``tensor.unbind(axis)`` gives the values. The axis stays where it is, as moving it costs a call."""

    tensor: Any
    axis: int

    def at(self, axis: int) -> Any:
        """The tensor with its lanes on another axis."""
        return moved(self.tensor, self.axis, axis)

    def axis_for(self, dim: int) -> int:
        """The tensor's axis for an axis of the values."""
        dim %= self.tensor.ndim - 1
        return dim + (dim >= self.axis)

    def unbind(self) -> Any:
        return self.tensor.unbind(self.axis)


def cut_of(value: Value) -> Value | None:
    """The split or unbind that gives this value, if one does."""
    if value.op != "getitem" or not value.is_tensor:
        return None
    cut = value["input"]
    return cut if cut.op in ops.SPLIT and cut["input"].is_tensor else None


def are_neighbours(values: Sequence[Value]) -> bool:
    return len(runs_of(values)) == 1


def joined(pieces: Sequence[Value]) -> tuple[Any, int]:
    """The view that neighbouring pieces make up, and the axis along which they lie."""
    (_, piece), *others = runs_of(pieces)
    if others:
        raise Refused("its pieces are not known to lie side by side")
    return piece.view(), piece.axis


def lanes_of(values: Sequence[Any]) -> Lanes:
    """A view for neighbouring pieces, a new constant for constants, and otherwise a copy."""
    if not are_neighbours(values):
        known = [value.constant for value in values]
        return Lanes(torch.stack(list(values) if any(each is None for each in known) else known), 0)
    tensor, axis = joined(values)
    if tensor.ndim == values[0].ndim:
        tensor = tensor.unflatten(axis, (len(values), values[0].shape[axis]))
    return Lanes(tensor, axis)
