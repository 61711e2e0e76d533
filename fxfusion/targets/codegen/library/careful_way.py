"""What a library computes where a kernel gives up, and where a module would ask torch."""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from fxfusion.ir.graph import create_node
from fxfusion.ir.ops import op_name, parameters
from fxfusion.runtime.module import OptimizedModule
from fxfusion.targets.codegen.blueprint import Blueprint

# The ops that may give up. With 0 for this argument, each is a plain conv.
_SHORTCUTS = {"fxfusion::winograd_conv2d": "tile", "fxfusion::int8_conv2d": "slack"}


def without_shortcuts(blueprint: Blueprint) -> Blueprint | None:
    """None if it takes none."""
    if not any(op_name(node) in _SHORTCUTS for node in blueprint.module.graph.nodes):
        return None
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in blueprint.module.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        if off := _SHORTCUTS.get(op_name(node)):
            args = tuple(0 if each.name == off else arg for each, arg in zip(parameters(node.target), args))
        copies[node] = create_node(graph, node.op, node.target, args, kwargs, node.name)
    return replace(blueprint, module=OptimizedModule({}, graph))
