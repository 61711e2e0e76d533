"""Cutting a tensor up and joining the pieces again gives a view of it."""

from typing import Any

import torch

from fxfusion import (
    REG_DECOMPOSE_PASS,
    REG_FUSION_PASS,
    SKIP,
    CustomPassStage,
    DecomposePass,
    Match,
    PatternFusionPass,
    Reject,
    Value,
    call,
    only_if,
    ops,
    pattern,
    same_shape,
)
from fxfusion.builtin.axes import moved, reshaped
from fxfusion.builtin.calls import is_typed
from fxfusion.ir.pieces import Piece, piece_of, runs_of


@REG_DECOMPOSE_PASS("cat", stage=CustomPassStage.BUILTIN_FUSION, name="builtin.StackUnsqueezed")
class StackUnsqueezed(DecomposePass):
    """cat([a.unsqueeze(d), b.unsqueeze(d), ...], d) is stack([a, b, ...], d).

    Every operand is a reshape that does nothing but insert the axis along which they are joined.
    """

    def meet_requirements(self, join: Value) -> Any:
        return (is_typed(join) and all(_inserts_axis(part, join) for part in join["tensors"])) or SKIP

    def replacement(self, join: Value) -> Any:
        return torch.stack([part["input"] for part in join["tensors"]], join["dim"] % join.ndim)


def _inserts_axis(part: Value, join: Value) -> bool:
    if part.op not in ops.RESHAPE or not is_typed(part) or part.ndim != join.ndim:
        return False
    shape, dim = part["input"].shape, join["dim"] % join.ndim
    return same_shape(part.shape, [*shape[:dim], 1, *shape[dim:]])


@REG_DECOMPOSE_PASS(["cat", "stack"], stage=CustomPassStage.BUILTIN_FUSION, name="builtin.JoinPieces")
class JoinPieces(DecomposePass):
    """A cat or stack of the pieces that split, chunk, unbind or indexing cut from x is a view of x.

    The pieces are neighbours and keep their order. Along the axis of the cut, each run of neighbours in a cat
    becomes one slice. For any other join, all the operands make up one run and have one shape. Without
    gradients, a cat also drops empty operands that do not decide its dtype, as a rotary embedding may leave them.
    """

    recursive = True

    def meet_requirements(self, join: Value) -> Any:
        return (is_typed(join) and len(runs_of(_filled_parts(join))) < len(join["tensors"])) or SKIP

    def replacement(self, join: Value) -> Any:
        parts, dim = _filled_parts(join), join["dim"] % join.ndim
        runs = runs_of(parts)
        fewer = [part for run in runs for part in _as_one_slice(*run, dim)] if join.op == "cat" else parts
        if len(fewer) < len(join["tensors"]):
            return fewer[0] if len(fewer) == 1 else torch.cat(fewer, dim)
        piece, shape = runs[0][1], parts[0].shape
        if len(runs) > 1 or not all(same_shape(part.shape, shape) for part in parts):
            return Reject("its operands are not one run of equal pieces of one tensor")
        stacked = reshaped(piece.view(), [*shape[: piece.axis], len(parts), *shape[piece.axis :]])
        return reshaped(moved(stacked, piece.axis, dim), join.shape)


def _filled_parts(join: Value) -> list[Any]:
    def is_idle(part: Value) -> bool:
        size = part.shape[join["dim"]] if is_typed(part) and part.ndim == join.ndim else None
        return type(size) is int and size == 0

    parts: list[Value] = [*join["tensors"]]
    if join.op != "cat" or join.graph.trains:
        return parts
    filled = [part for part in parts if not is_idle(part)]
    return filled if {part.dtype for part in filled} == {join.dtype} else parts


def _as_one_slice(members: list[Value], piece: Piece, dim: int) -> list[Any]:
    lies_along = len(members) > 1 and (piece.axis, piece.whole.ndim) == (dim, members[0].ndim)
    return [piece.view()] if lies_along else members


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.SliceLonePiece")
class SliceLonePiece(PatternFusionPass):
    """x.split(...)[i] is a slice of x, and x.unbind(d)[i] is x.select(d, i).

    No other result of the split, chunk or unbind is used.
    """

    @pattern
    def lone_piece(self, x: Value) -> Any:
        return call("getitem", only_if(call(ops.SPLIT, x), lambda cut: len(cut.node.users) == 1))

    def replacement(self, match: Match) -> Any:
        x, item = match["x"], match.outputs[0]
        if (piece := piece_of(item)) is None:
            return SKIP
        return x.select(piece.axis, piece.start) if item.ndim < x.ndim else piece.view()
