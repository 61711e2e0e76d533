"""Makes the writes of a replacement pure, for a graph that Inductor has functionalised."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxfusion.capturing.effect_analysis import make_pure
from fxfusion.errors import Refused
from fxfusion.ir import aliasing, effects, versions
from fxfusion.ir.graph import Graph
from fxfusion.ir.ops import op_name, parameters
from fxfusion.ir.pieces import piece_of
from fxfusion.ir.traits import ops
from fxfusion.shapes.propagation import infer_node
from fxfusion.support.torch_internals import OpOverload

aten = torch.ops.aten


def can_run_on_copies(op: Any) -> bool:
    """True for the custom ops that ``auto_functionalized`` holds, unless they write to a list of tensors."""
    return (
        isinstance(op, OpOverload)
        and op.namespace not in ("aten", "c10d", "_c10d_functional")
        and op._schema.is_mutable
        and all(p.kind == "Tensor" for p in parameters(op) if p.written)
        and all(str(result.type) == "Tensor" and result.alias_info is None for result in op._schema.returns)
    )


def functionalize(graph: Graph) -> None:
    """Takes a graph with versions. A write that it cannot make pure stays, or raises Refused."""
    for writer in graph.barriers:
        _check_no_older_view(writer)
    views = {
        node: versions.oldest(node.all_input_nodes[1])
        for node in graph.calls("updated")
        if versions.is_update(node.args[1]) or versions.is_in_place(node.all_input_nodes[1])
    }
    for writer in list(graph.barriers):
        if versions.is_in_place(writer):
            make_pure(graph, writer)
        elif can_run_on_copies(writer.target):
            if effects.is_collective(writer):
                raise Refused(
                    f"`{op_name(writer)}` both writes and has an ordered effect, which no call in a post-grad graph "
                    "can; let it return its result, or use pre_grad_custom_pass"
                )
            writer.meta["on_copies"] = True
            graph.barriers.remove(writer)
    for node in graph.calls("updated"):
        if node in views:
            _scatter(graph, node, views[node])
        else:
            del node.meta["views_of"]
            node.meta["allocates"] = True


def _check_no_older_view(writer: fx.Node) -> None:
    """Such a view would see the write, and in the pure graph would not. Other pieces of a split lie apart."""
    for target in versions.targets(writer):
        path = [versions.oldest(target)]
        while (whole := versions.viewed_by(path[-1])) is not None:
            path.append(versions.oldest(whole))
        cuts = {node.args[0] for node in path if op_name(node) == "getitem"}
        for view in aliasing.views(path[-1:]):
            first = versions.oldest(view)
            is_apart = (
                first in path or first in cuts or (op_name(first) == "getitem" and first.args[0] in cuts)
            )
            if view < writer and not is_apart and any(user > writer for user in view.users):
                raise Refused(
                    f"the replacement reads `{op_name(view)}`, a view from before its `{op_name(writer)}`, which "
                    "is not functional, as a post-grad graph must be; take the view after the write"
                )


def _scatter(graph: Graph, update: fx.Node, view: fx.Node) -> None:
    whole, part = update.all_input_nodes
    call: tuple[Any, ...]
    if op_name(view) in ops.RESHAPE:
        call = aten.reshape.default, part, list(whole.meta["val"].shape)
    elif (piece := piece_of(graph.value(view))) is None:
        raise Refused(
            f"the replacement writes through `{op_name(view)}`, which is not functional, as a post-grad graph must be"
        )
    elif part.meta["val"].ndim < whole.meta["val"].ndim:
        call = aten.select_scatter.default, whole, part, piece.axis, piece.start
    else:
        call = aten.slice_scatter.default, whole, part, piece.axis, piece.start, piece.start + piece.length, 1
    with graph.fx.inserting_before(update):
        pure = graph.create("call_function", call[0], call[1:], {}, {})
    infer_node(graph, pure, may_guard=False)
    update.replace_all_uses_with(pure)
    graph.erase(update)
