"""Keeps types true while edits change them. A graph may be ill-typed between one edit and the next."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from fxfusion.errors import InferShapeError
from fxfusion.ir import effects
from fxfusion.ir.constants import mark_if_computable
from fxfusion.ir.graph import Graph, Inference
from fxfusion.ir.literals import exact_key, map_leaves
from fxfusion.shapes.inference import CannotInfer
from fxfusion.shapes.propagation import infer_node


def infer_all(graph: Graph, inference: Inference, vals: Sequence[Any]) -> None:
    """Types a graph that was recorded without shapes, from a value for each input."""
    graph.inference = inference
    for node, val in zip(graph.placeholders, vals):
        node.meta.pop("val", None)
        if (val := map_leaves(val, inference.fake)) is not None:
            node.meta["val"] = val
    for node in graph.fx.nodes:
        if node.op == "get_attr" and torch.is_tensor(node.meta["attribute"]):
            node.meta["val"] = inference.fake(node.meta["attribute"])
        elif effects.is_call(node):
            infer_call(graph, node)


def infer_downstream(graph: Graph, outputs: Iterable[fx.Node]) -> None:
    """Infers the new outputs of an edit, and then each node whose operands' types have changed."""
    if graph.inference is None:
        return
    starts = set(outputs)
    pending, seen = sorted(starts), set(starts)
    while pending:
        node = heapq.heappop(pending)
        before = node.meta.get("val")
        node.meta.pop("keeps_layout", None)  # an edit need not keep strides
        if effects.is_call(node):
            infer_call(graph, node)
        if node in starts or exact_key(before) != exact_key(node.meta.get("val")):
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(pending, user)


def infer_call(graph: Graph, node: fx.Node) -> None:
    assert graph.inference is not None
    for key in ("val", "fixed", "computed"):
        node.meta.pop(key, None)
    if composite := node.meta.get("body"):
        # Op by op, because inference knows which of an op's guards only choose a kernel.
        infer_all(composite.graph, graph.inference, _vals(node.args))
        if all("val" in each.meta for each in effects.operands(composite.graph.output)):
            node.meta["val"] = _vals(composite.result)
        return
    if bodies := node.meta.get("bodies"):
        given = [each for each in effects.operands(node) if not isinstance(each.meta.get("attribute"), Graph)]
        for body in bodies:
            infer_all(
                body, graph.inference, [each.meta.get("val") for each in given[-len(body.placeholders) :]]
            )
    operands = exact_key(_vals((node.args, node.kwargs)))
    unedited = node.meta.setdefault("first_operands", operands) == operands
    try:
        infer_node(graph, node, may_guard=False)
    except CannotInfer:
        # A layer that stays whole may branch on a dynamic size. Its type is then the one that the source noted.
        if unedited and node.meta.get("recorded") is not None:
            node.meta["val"] = map_leaves(node.meta["recorded"], graph.inference.fake)
    except InferShapeError:
        pass
    val = node.meta.get("val")
    if node.meta.get("dtype_of_input") and isinstance(val, torch.Tensor):
        dtype = node.all_input_nodes[0].meta["val"].dtype
        node.meta["val"] = graph.inference.empty(val.shape, val.stride(), dtype, val.device)
    else:
        mark_if_computable(node)


def _vals(tree: Any) -> Any:
    return map_leaves(tree, lambda leaf: leaf.meta.get("val") if isinstance(leaf, fx.Node) else leaf)
