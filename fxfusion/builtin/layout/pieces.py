"""Cutting a tensor up and joining the pieces again gives a view of it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    FusionBasePass,
    Graph,
    SubgraphBoundary,
    SubgraphRewriter,
    Value,
    ops,
    same_shape,
)
from fxfusion.builtin.calls import is_typed
from fxfusion.builtin.layout.axes import permuted, reshaped
from fxfusion.ir.pieces import Piece, piece_of


def _runs(values: list[Value]) -> list[tuple[list[Value], Piece | None]]:
    """Groups the values that lie side by side in one tensor, each group with the piece that it makes up."""
    cuts: dict[Value, list[Piece]] = {}
    runs: list[tuple[list[Value], Piece | None]] = []
    for value in values:
        piece = piece_of(value, cuts)
        members, last = runs[-1] if runs else ([], None)
        if piece and last and last.is_followed_by(piece):
            members.append(value)
            runs[-1] = members, replace(last, length=last.length + piece.length)
        else:
            runs.append(([value], piece))
    return runs


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.StackUnsqueezed")
class StackUnsqueezed(FusionBasePass):
    """cat([a.unsqueeze(d), b.unsqueeze(d), ...], d) is stack([a, b, ...], d).

    Every operand is a reshape that does nothing but insert the axis along which they are joined.
    """

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for join in graph.find("cat"):
            parts = join["tensors"]
            if not all(part.op in ops.RESHAPE and is_typed(part) for part in parts) or not is_typed(join):
                continue
            dim = join["dim"] % join.ndim
            sources = [part["input"] for part in parts]
            widened = ([*source.shape[:dim], 1, *source.shape[dim:]] for source in sources)
            if all(p.ndim == join.ndim and same_shape(p.shape, shape) for p, shape in zip(parts, widened)):
                rewriter.replace(SubgraphBoundary([join]), partial(_stack, sources, dim))


def _stack(sources: list[Any], dim: int, *inputs: Value) -> Any:
    return torch.stack(sources, dim)


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.JoinPieces")
class JoinPieces(FusionBasePass):
    """A cat or stack of the pieces that split, chunk, unbind or indexing cut from x is a view of x.

    The pieces are neighbours and keep their order. Along the axis of the cut, each run of neighbours in a cat
    becomes one slice. For any other join, all the operands make up one run and have one shape.
    """

    recursive = True

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for join in graph.find("cat", "stack"):
            if not is_typed(join):
                continue
            parts, dim = join["tensors"], join["dim"] % join.ndim
            runs = _runs(parts)
            if len(runs) == len(parts):
                continue
            boundary, piece = SubgraphBoundary([join]), runs[0][1]
            if join.op == "cat" and any(_lies_along(*run, dim) for run in runs):
                rewriter.replace(boundary, partial(_fewer_operands, runs, dim))
            elif piece and len(runs) == 1 and all(same_shape(p.shape, parts[0].shape) for p in parts):
                rewriter.replace(boundary, partial(_rearranged, piece, parts, dim, join))
            else:
                rewriter.reject(join, "its operands are not one run of equal pieces of one tensor")


def _lies_along(members: list[Value], piece: Piece | None, dim: int) -> bool:
    return piece is not None and len(members) > 1 and (piece.axis, piece.whole.ndim) == (dim, members[0].ndim)


def _fewer_operands(runs: list[tuple[list[Value], Piece | None]], dim: int, *inputs: Value) -> Any:
    parts: list[Any] = []
    for members, piece in runs:
        parts += [piece.view()] if piece and _lies_along(members, piece, dim) else members
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _rearranged(piece: Piece, parts: list[Value], dim: int, join: Value, *inputs: Value) -> Any:
    shape = list(parts[0].shape)
    stacked = reshaped(piece.view(), [*shape[: piece.axis], len(parts), *shape[piece.axis :]])
    order = [axis for axis in range(stacked.ndim) if axis != piece.axis]
    order.insert(dim, piece.axis)
    return reshaped(permuted(stacked, order), join.shape)


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.SliceLonePiece")
class SliceLonePiece(FusionBasePass):
    """x.split(...)[i] is a slice of x, and x.unbind(d)[i] is x.select(d, i).

    No other result of the split, chunk or unbind is used.
    """

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for cut in graph.find(*ops.SPLIT):
            if cut.erased or len(cut.users) != 1 or (item := cut.users[0]).op != "getitem":
                continue
            if item.is_tensor and item.users and (piece := piece_of(item, {})):
                rewriter.replace(SubgraphBoundary([cut, item]), partial(_alone, piece, cut.op == "unbind"))


def _alone(piece: Piece, drops_axis: bool, *inputs: Value) -> Any:
    return piece.whole.select(piece.axis, piece.start) if drops_axis else piece.view()
