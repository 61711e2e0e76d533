"""Keeps overlapping queries from the fused CPU attention kernel, which lays its result out like them.

With rows that overlap, as after ``unfold``, it then writes garbage. A caller may pass such a tensor at any time.
"""

from __future__ import annotations

import torch
from torch import fx

from fxfusion.ir import aliasing, effects
from fxfusion.ir.desc import has_order
from fxfusion.ir.graph import Graph
from fxfusion.ir.ops import op_name
from fxfusion.shapes.layouts import axis_order

_ATTENTION = "scaled_dot_product_attention"


def query_of(call: fx.Node) -> fx.Node | None:
    """The first operand, if the call is attention on the CPU."""
    query = effects.operands(call)[0] if op_name(call) == _ATTENTION else None
    val = query and query.meta.get("val")
    return query if torch.is_tensor(val) and val.device.type == "cpu" else None


def inputs_behind(query: fx.Node) -> set[fx.Node]:
    return {root for root in aliasing.roots(query) if root.op == "placeholder"}


def inputs_to_lay_out(graph: Graph) -> set[fx.Node]:
    """The inputs behind queries that the module's input check can copy into the example's layout if need be."""
    queries = filter(None, map(query_of, graph.calls(_ATTENTION)))
    found = {root for query in queries for root in inputs_behind(query)}
    if not found or graph.parent or aliasing.INPUTS in {*graph.pinned, *aliasing.returned_buffers(graph)}:
        return set()
    return {root for root in found if has_order(root.meta["val"], axis_order(root.meta["val"]))}
