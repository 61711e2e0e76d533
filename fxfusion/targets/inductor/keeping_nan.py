"""Inductor moves an activation into oneDNN's kernel for the layer before it, which turns NaN into a number."""

from __future__ import annotations

import torch
from torch import fx

from fxfusion.ir.ops import op_name
from fxfusion.ir.traits import ops

aten = torch.ops.aten


def may_lose_nan(node: fx.Node) -> bool:
    if op_name(node) not in ops.ACTIVATION and op_name(node) not in ("clamp", "clamp_min", "clamp_max"):
        return False
    return node.meta["val"].is_floating_point()


def keep_nan(region: fx.GraphModule) -> None:
    """Hands each NaN on past the activations."""
    graph = region.graph
    for node in [*filter(may_lose_nan, graph.nodes)]:
        x, users = node.all_input_nodes[0], list(node.users)
        with graph.inserting_before(node.next):
            is_nan = graph.call_function(aten.isnan.default, (x,))
            kept = graph.call_function(aten.where.self, (is_nan, x, node))
        kept.meta = dict(node.meta)
        for user in users:
            user.replace_input_with(node, kept)
    region.recompile()
