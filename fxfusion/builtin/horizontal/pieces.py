"""f(x.split(...)[0]), f(x.split(...)[1]), ... = f(x).split(...), which carries a merge on through a model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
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
    ops,
)
from fxfusion.builtin.calls import call_like, is_activation, is_typed
from fxfusion.builtin.horizontal.products import batched_product, product_at
from fxfusion.builtin.horizontal.rules import VIEWS, rule_for
from fxfusion.builtin.horizontal.side_by_side import cut_of, joined, lanes_of

# Some of the pieces cost a slice, the op and a split, so it takes this many to save a call.
MIN_PARTIAL_RUN = 4
_LAYERS = ("linear", "baddbmm", "matmul", *ops.CONV)


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.BatchPieces")
class BatchPieces(FusionBasePass):
    """The same op on neighbouring pieces of a split or an unbind is one op in front of it.

    The op is pointwise, a softmax, a reduction, a layer norm, a view behind an unbind, or a product written
    as matmul, einsum or multiply and sum, which becomes one matmul. Each of its other operands is shared,
    constant or a neighbouring piece too. It covers all the pieces, at least four, or pieces of a layer's
    output.
    """

    optional = True
    recursive = True

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        pending = graph.find(ops.SPLIT)[::-1]
        while pending:
            cut = pending.pop()
            if cut.erased:
                continue
            for calls in list(_runs(cut)):
                # An earlier run may have replaced these calls, or what they read.
                if any(call.erased for call in calls):
                    continue
                made = rewriter.replace(_boundary(calls), _replacement(calls))
                if isinstance(made, tuple) and (following := cut_of(made[0])) is not None:
                    pending.append(following)


def _runs(cut: Value) -> Iterator[list[Value]]:
    """Calls that do the same to neighbouring pieces."""
    pieces = sorted((user for user in cut.users if cut_of(user) is cut), key=lambda piece: piece["index"])
    alike: dict[Hashable, list[dict[int, Value]]] = defaultdict(list)
    for piece in pieces:
        for call in piece.users:
            if (key := _signature(call, piece)) is not None:
                runs = alike[key]
                if runs and piece["index"] - 1 in runs[-1]:
                    runs[-1].setdefault(piece["index"], call)
                else:
                    runs.append({piece["index"]: call})
    for runs in alike.values():
        for run in runs:
            enough = len(run) >= min(MIN_PARTIAL_RUN, len(cut.node.meta["val"]))
            if len(run) > 1 and (enough or cut["input"].op in _LAYERS):
                yield list(run.values())


def _signature(call: Value, piece: Value) -> Hashable:
    """Equal for calls that can be batched if their pieces are neighbours. None for one that never can."""
    if not call.is_pure or not call.users or not is_typed(call):
        return None
    keywords = call.node.kwargs
    if any(isinstance(call.arguments.get(name), Value) for name in keywords):
        return None
    if is_activation(call):
        return call.op, repr((call.args[1:], keywords))
    if product := product_at(call):
        operands = tuple(_role(operand, piece) for operand in product.operands)
        return operands, repr((product.labels, product.result_labels))
    if call.op in VIEWS and piece["input"].op != "unbind":
        return None  # behind a split, the view into lanes would take the place of the call saved
    if rule_for(call) is None or (call.op in ("prelu", "layer_norm") and call["input"] is not piece):
        return None
    return call.op, tuple(_role(arg, piece) for arg in call.args), repr(keywords)


def _role(operand: Any, piece: Value) -> Hashable:
    if not isinstance(operand, Value):
        return repr(operand)
    kind = repr((operand.shape, operand.dtype, operand.device))
    if (cut := cut_of(operand)) is not None:
        return cut, operand["index"] - piece["index"], kind
    owned_constant = len(operand.node.users) == 1 and operand.constant is not None
    return kind if owned_constant else operand


def _boundary(calls: list[Value]) -> SubgraphBoundary:
    """A multiply takes its sum with it."""
    parts = [product.nodes if (product := product_at(call)) else [call] for call in calls]
    return SubgraphBoundary([node for part in parts for node in part], outputs=[part[-1] for part in parts])


def _replacement(calls: list[Value]) -> Any:
    first = calls[0]
    if is_activation(first):
        return partial(_activated, calls)
    if product := product_at(first):
        rows = [each.operands for each in map(product_at, calls) if each]
        return lambda *inputs: batched_product(product, _batched(rows)).unbind()
    rule: Any = rule_for(first)
    return lambda *inputs: rule(first, _batched([call.args for call in calls])).unbind()


def _batched(arguments: list[Any]) -> list[Any]:
    return [
        lanes_of(given) if isinstance(given[0], Value) and given[0] is not given[1] else given[0]
        for given in zip(*arguments)
    ]


def _activated(calls: list[Value], *inputs: Value) -> Any:
    """Takes pieces of any lengths, and puts no view between a layer and its activation."""
    pieces = [call.args[0] for call in calls]
    tensor, axis = joined(pieces)
    result = call_like(calls[0], tensor, *calls[0].args[1:])
    if result.ndim > pieces[0].ndim:
        return result.unbind(axis)
    return result.split([piece.shape[axis] for piece in pieces], axis)
