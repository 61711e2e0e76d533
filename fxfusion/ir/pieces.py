"""Which part of a tensor a slice, a select or a result of a split is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfusion.ir.desc import same_size
from fxfusion.ir.traits import ops
from fxfusion.ir.value import Value


@dataclass(frozen=True)
class Piece:
    whole: Value
    axis: int
    start: Any
    length: Any

    def is_followed_by(self, other: Piece) -> bool:
        alike = other.whole is self.whole and other.axis == self.axis
        return alike and same_size(self.start + self.length, other.start)

    def view(self) -> Any:
        if same_size(self.length, self.whole.shape[self.axis]):
            return self.whole
        return torch.ops.aten.slice(self.whole, self.axis, self.start, self.start + self.length)


def pieces_of(whole: Value, dim: int, results: Sequence[torch.Tensor]) -> list[Piece]:
    """Where each of the fake results of a split or an unbind lies. Empty if that is not known."""
    shape = whole.node.meta["val"].shape
    axis = dim % len(shape)
    pieces, start = [], 0
    for result in results:
        length = result.shape[axis] if result.ndim == len(shape) else 1
        pieces.append(Piece(whole, axis, start, length))
        start = start + length
    # The results of tensor_split overlap if its indices are out of order.
    return pieces if same_size(start, shape[axis]) else []


def piece_of(value: Value, cuts: dict[Value, list[Piece]] | None = None) -> Piece | None:
    """``cuts`` keeps what is known of each split, for a caller that asks about many of its results."""
    if value.op == "getitem" and (cut := value["input"]).op in ops.SPLIT:
        cuts = {} if cuts is None else cuts
        if cut not in cuts:
            known = "val" in cut.node.meta and cut["input"].is_tensor
            cuts[cut] = pieces_of(cut["input"], cut["dim"], cut.node.meta["val"]) if known else []
        return cuts[cut][value["index"]] if cuts[cut] and type(value["index"]) is int else None
    if value.op not in ("slice", "narrow", "select") or not (value.is_tensor and value["input"].is_tensor):
        return None
    whole, start = value["input"], value["index" if value.op == "select" else "start"]
    if len(value.inputs) > 1 or not same_size(value.arguments.get("step", 1), 1):
        return None
    shape = whole.node.meta["val"].shape
    axis = value["dim"] % len(shape)
    if statically_known_true(start < 0):
        start = start + shape[axis]
    length = 1 if value.op == "select" else value.node.meta["val"].shape[axis]
    return Piece(whole, axis, start, length) if statically_known_true(start >= 0) else None


def runs_of(values: Sequence[Value]) -> list[tuple[list[Value], Any]]:
    """Groups the values that lie side by side in one tensor, each group with the piece that it makes up."""
    cuts: dict[Value, list[Piece]] = {}
    runs: list[tuple[list[Value], Any]] = []
    for value in values:
        piece = piece_of(value, cuts)
        members, last = runs[-1] if runs else ([], None)
        if piece and last and last.is_followed_by(piece):
            members.append(value)
            runs[-1] = members, replace(last, length=last.length + piece.length)
        else:
            runs.append(([value], piece))
    return runs
