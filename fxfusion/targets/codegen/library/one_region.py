"""Finds the region that does all the work of a module. Around it, only the layout of tensors may change."""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any

from torch import fx

from fxfusion.errors import Refused
from fxfusion.ir.effects import declared_writes
from fxfusion.ir.ops import op_name
from fxfusion.targets.codegen.runtime.region import CodegenRegion

_SAME_VALUES = ("contiguous", "clone", "alias", "detach")  # a library's tensors are all dense and apart
_OPS_SHOWN = 8


def only_region(module: fx.GraphModule) -> tuple[fx.Node, CodegenRegion]:
    """Its call, and the region. Raises Refused, with the ops that are in the way."""
    graph = module.graph
    called = {
        node: _unwrapped(module.get_submodule(node.target)) for node in graph.find_nodes(op="call_module")
    }
    regions = {node: each for node, each in called.items() if isinstance(each, CodegenRegion)}
    ends = (node for reader in (*regions, graph.output_node()) for node in reader.all_input_nodes)
    harmless = {*regions, *(each for node in ends for each in _way_back(node)[:-1])}
    in_the_way = Counter(
        type(called[node]).__name__
        if node in called
        else op_name(node) + " in place" * bool(declared_writes(node))
        for node in graph.nodes
        if node.op.startswith("call") and node.target is not operator.getitem and node not in harmless
    )
    if len(regions) == 1 and not in_the_way:
        return regions.popitem()
    ops = [f"{name} ({count} times)" if count > 1 else name for name, count in in_the_way.most_common()]
    ops[_OPS_SHOWN:] = [f"and {len(ops) - _OPS_SHOWN} more"] if ops[_OPS_SHOWN:] else []
    raise Refused(
        f"the module is not one codegen region. It has {len(regions) or 'none'}"
        + (f", and these ops stay in torch: {', '.join(ops)}. Its report says why." if ops else ".")
        + ("" if regions else ' Only a model that is frozen and optimised with target="codegen" has regions.')
    )


def _unwrapped(called: Any) -> Any:
    """What an engine has compiled. A group from ``match.fuse()`` keeps that for calls without gradients."""
    compiled = getattr(called, "compiled", called)
    return getattr(compiled, "loops", None) or compiled


def origin(node: fx.Node) -> fx.Node:
    """The input, constant or result of the region that has the node's values."""
    return _way_back(node)[-1]


def _way_back(node: fx.Node) -> list[fx.Node]:
    """The node, and those before it as far as they only change how the same values lie in memory."""
    way, length, order = [node], 1, None
    while (name := op_name(last := way[-1])) in _SAME_VALUES or name == "permute":
        if name == "permute":
            axes: Any = last.args[1]
            order = [axes[axis] % len(axes) for axis in order or range(len(axes))]
        way.append(last.all_input_nodes[0])
        length = len(way) if order is None or order == sorted(order) else length
    return way[:length]
