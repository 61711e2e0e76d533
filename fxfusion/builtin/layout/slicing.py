"""f(x)[rows] = f(x[rows]) when f treats each row by itself, so rows that are thrown away need not be computed."""

from functools import partial
from typing import Any

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    FusionBasePass,
    Graph,
    SubgraphBoundary,
    SubgraphRewriter,
    Value,
)
from fxfusion.builtin.calls import call_like, is_pointwise, is_typed
from fxfusion.builtin.layout.products import is_dense_layer
from fxfusion.ir.desc import same_size
from fxfusion.ir.pieces import Piece, piece_of


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.SliceEarly")
class SliceEarly(FusionBasePass):
    """f(x)[:, i] is f(x[:, i]), and so for a slice, where f is made of linears, layer and RMS norms and
    element-wise ops. So a classifier's last block, or a decoder's head, runs only on the token that is read.

    Nothing else reads the results of f, it holds a linear, and it does not mix the rows along the axis that is cut.
    """

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for cut in reversed(graph.find("select", "slice", "narrow")):
            if cut.erased or not cut.users or (piece := piece_of(cut)) is None:
                continue
            whole = piece.whole
            if len(whole.users) > 1 or not isinstance(piece.length, int) or piece.length == 0:
                continue
            if same_size(piece.length, whole.shape[piece.axis]):
                continue
            calls = _row_wise_calls(cut, piece)
            if any(call.op == "linear" for call in calls):
                boundary = SubgraphBoundary([*calls, cut], outputs=[cut])
                rewriter.replace(boundary, partial(_on_fewer_rows, cut, piece, calls))
            elif whole.op == "linear":
                rewriter.reject(cut, "it cuts the features of the linear, or its weight or bias has rows too")


def _operands_with_rows(call: Value, piece: Piece) -> list[Value] | None:
    """The operands to cut in order to cut the result. None if the call is not known to keep rows apart."""
    axis, size = piece.axis - piece.whole.ndim, piece.whole.shape[piece.axis]
    if not call.is_pure or not is_typed(call):
        return None
    if is_pointwise(call):
        long = [x for x in call.inputs if x.ndim >= -axis and not same_size(x.shape[axis], 1)]
        return long if all(same_size(x.shape[axis], size) for x in long) else None
    if call.op in ("layer_norm", "rms_norm"):
        mixed = len(call["normalized_shape"])
    elif call.op == "linear" and is_dense_layer(call):
        mixed = 1
    else:
        return None
    x = call["input"]
    return [x] if axis < -mixed and sum(arg is x for arg in call.args) == 1 else None


def _row_wise_calls(cut: Value, piece: Piece) -> dict[Value, list[Value]]:
    """The calls of which only the piece's rows are needed, last first, each with its operands that have rows."""
    calls: dict[Value, list[Value]] = {}
    pending = {piece.whole}
    while pending:
        # Last first, so that all users of a value have been decided before it is.
        call = max(pending, key=lambda value: value.node)
        pending.remove(call)
        if not all(user is cut or call in calls.get(user, ()) for user in call.users):
            continue
        if call.constant is None and (operands := _operands_with_rows(call, piece)) is not None:
            calls[call] = operands
            pending.update(operands)
    return calls


def _on_fewer_rows(cut: Value, piece: Piece, calls: dict[Value, list[Value]], *inputs: Value) -> Any:
    axis = piece.axis - piece.whole.ndim
    fewer: dict[Value, Any] = {}
    for call, operands in reversed(calls.items()):
        for operand in operands:
            if operand not in fewer:
                rows = call_like(cut, operand, axis, *cut.args[2:])
                fewer[operand] = rows.unsqueeze(axis) if cut.op == "select" else rows
        fewer[call] = call_like(call, *(fewer[x] if any(x is y for y in operands) else x for x in call.args))
    return fewer[piece.whole].squeeze(axis) if cut.op == "select" else fewer[piece.whole]
