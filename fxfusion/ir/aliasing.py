"""Which values may share memory, and where that can be observed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxfusion.ir import effects
from fxfusion.ir.ops import op_name
from fxfusion.support.torch_internals import storage_id

if TYPE_CHECKING:
    from fxfusion.ir.graph import Graph

# Callers may pass one tensor twice, so all inputs count as one buffer.
INPUTS = "inputs"


def roots(node: fx.Node, on_example: bool = False) -> set[fx.Node]:
    """The inputs, attributes and allocating nodes whose memory ``node`` may point into.

    With ``on_example``, a reshape or the like that copies for the example's strides counts as allocating.
    """
    found, seen, pending = set(), {node}, [node]
    writers, has_views = [], False
    known = _known_roots(node.graph, on_example)
    while pending:
        current = pending.pop()
        if current in known and known[current] == _mark(root := known[current][0]):
            found.add(root)
            continue
        copied = (
            on_example
            and effects.is_aten(current)
            and "val" in current.meta
            and "aliases" not in current.meta
        )
        sources = [] if copied else effects.aliased_operands(current)
        if not sources or effects.is_opaque(current):
            found.add(current)
        elif effects.written_operands(current) == sources or op_name(current) == "updated":
            writers.append(current)
        else:
            has_views = True
        for source in sources:
            if source not in seen:
                seen.add(source)
                pending.append(source)
    if writers and len(found) == 1:
        (root,) = found
        # A rewrite may put a copy in place of a view of the graph's own memory, but never of the caller's.
        if not (has_views and effects.is_call(root)):
            known |= dict.fromkeys(writers, _mark(root))
    return found


def _known_roots(graph: fx.Graph, on_example: bool) -> dict[fx.Node, tuple[Any, ...]]:
    """The root of each in-place op that has been traced back, so that a long run of them is walked once."""
    if not hasattr(graph, "fxfusion_graph"):
        return {}  # anyone may edit it
    return vars(graph).setdefault("fxfusion_roots", ({}, {}))[on_example]


def _mark(root: fx.Node) -> tuple[Any, ...]:
    """Changes when a rewrite takes the root's users from it. Memory that is written keeps its other aliases."""
    return root, (len(root.users), next(reversed(root.users), None)) if effects.is_call(
        root
    ) else root._erased


def buffer_of(root: fx.Node) -> Hashable:
    if root.op == "placeholder":
        return INPUTS
    held = root.meta.get("attribute")
    return storage_id(held) if isinstance(held, torch.Tensor) else root


def buffers(node: fx.Node, on_example: bool = False) -> set[Hashable]:
    return {buffer_of(root) for root in roots(node, on_example)}


def is_external(buffer: Hashable) -> bool:
    """True for memory that outlives a call."""
    return not isinstance(buffer, fx.Node) or effects.is_opaque(buffer)


def views(starts: Iterable[fx.Node]) -> dict[fx.Node, None]:
    """The given nodes and everything that may be a view of them."""
    found = dict.fromkeys(starts)
    pending = list(found)
    while pending:
        current = pending.pop()
        for user in current.users:
            if user not in found and current in effects.aliased_operands(user):
                found[user] = None
                pending.append(user)
    return found


def label(node: fx.Node) -> str:
    """A value's name in a message. A result of a call that has several goes by that call's."""
    while op_name(node) == "updated":
        node = node.all_input_nodes[0]
    is_item = op_name(node) == "getitem" and isinstance(node.args[0], fx.Node) and type(node.args[1]) is int
    return f"{label(node.all_input_nodes[0])}[{node.args[1]}]" if is_item else node.name


def escapes(node: fx.Node) -> bool:
    """True if the caller gets this value or a view of it."""
    return any(user.op == "output" for view in views([node]) for user in view.users)


def returned_buffers(graph: Graph, on_example: bool = False) -> Counter[Hashable]:
    """How many outputs point into each buffer."""
    return Counter(buffer for node in effects.operands(graph.output) for buffer in buffers(node, on_example))


def written_buffers(nodes: Iterable[fx.Node]) -> set[Hashable]:
    written: set[Hashable] = set()
    for node in nodes:
        for operand in effects.written_operands(node):
            written |= buffers(operand)
        if node.op == "call_module" and "fused" not in node.meta:
            module = node.meta["attribute"]
            written |= {storage_id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    return written
