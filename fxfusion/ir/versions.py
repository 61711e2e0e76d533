"""Makes writes part of the data flow, so that a pattern can follow them.

After a call has written to ``x``, later readers take ``updated(x, call)``. A write through a view updates what it is
a view of in the same way, with the view's new version as the cause. An in-place ATen op is its own new version.
A call that reads only a type, such as ``empty_like``, takes the first version, and so waits for no write.

Such a node is ``x`` itself, and is never emitted. Only after Inductor's functionalisation is it a new tensor: there the
call is marked ``on_copies``, and writes to nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxfusion.ir import effects
from fxfusion.ir.meta import SOURCE_KEYS
from fxfusion.ir.ops import op_name, pure_variant, updated
from fxfusion.ir.traits import ops
from fxfusion.support.torch_internals import OpOverload

if TYPE_CHECKING:
    from fxfusion.ir.graph import Graph

Latest = dict[fx.Node, fx.Node]  # each value that has been written, and its next version
_VIEWS = ops.RESHAPE | ops.TRANSPOSE | ["slice", "narrow", "select"]


def is_update(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.target is updated


def is_in_place(node: fx.Node) -> bool:
    """True for an ATen op that gives the operand that it writes. A pattern holds it as its pure twin."""
    target = node.target
    return "in_place" in node.meta or (
        isinstance(target, OpOverload)
        and pure_variant(target) is not None
        and torch.Tag.inplace_view not in target.tags
        and isinstance(node.args[0], fx.Node)
    )


def targets(node: fx.Node) -> list[fx.Node]:
    """What a call writes as its author sees it, also where it stands for that call in a pure graph."""
    if is_in_place(node):
        return node.all_input_nodes[:1]
    return list(dict.fromkeys(effects.declared_writes(node)))


def newest(latest: Latest, node: fx.Node) -> fx.Node:
    while node in latest:
        node = latest[node]
    return node


def oldest(node: fx.Node) -> fx.Node:
    while is_update(node) or is_in_place(node):
        node = node.all_input_nodes[0]
    return node


def viewed_by(node: fx.Node) -> fx.Node | None:
    """The tensor that this is a slice, a piece, a reshape or a transpose of."""
    if node.target is operator.getitem and op_name(cut := node.all_input_nodes[0]) in ops.SPLIT:
        return cut.all_input_nodes[0]
    return node.all_input_nodes[0] if op_name(node) in _VIEWS else None


def writer_of(node: fx.Node) -> fx.Node:
    """The call behind a version. Any other node is its own."""
    while is_update(node):
        node = node.args[1]  # type: ignore[assignment]
    return node


def show_writes(graph: Graph, writer: fx.Node, latest: Latest) -> list[fx.Node]:
    """Adds the versions that follow a call, at the graph's insertion point, and gives them."""
    made: list[fx.Node] = []

    def update(whole: fx.Node, cause: fx.Node) -> fx.Node:
        meta: dict[str, Any] = {"kind": "tensor", "any_layout": True}
        meta |= {"allocates": True} if "on_copies" in cause.meta else {"views_of": [0]}
        meta |= {key: writer.meta[key] for key in (*SOURCE_KEYS, "made_by") if key in writer.meta}
        meta |= {"val": whole.meta["val"]} if "val" in whole.meta else {}
        made.append(graph.create("call_function", updated, (whole, cause), {}, meta, whole.name))
        return made[-1]

    for target in targets(writer):
        old = newest(latest, target)
        latest[old] = new = writer if is_in_place(writer) else update(old, writer)
        while "on_copies" not in writer.meta and (whole := viewed_by(oldest(old))) is not None:
            old = newest(latest, whole)
            latest[old] = new = update(old, new)
    return made


@contextmanager
def shown(graph: Graph) -> Iterator[None]:
    """Inside, the graph has versions. Only the passes that name a write need them, so others never meet one."""
    if graph.has_versions:
        yield
        return
    latest: Latest = {}
    for node in list(graph.fx.nodes) if graph.written else ():
        for source in node.all_input_nodes:
            if op_name(node) in ops.READS_NO_ELEMENT:
                node.replace_input_with(source, oldest(source))
            elif source in latest:
                node.replace_input_with(source, last := newest(latest, source))
                latest[source] = last
        with graph.fx.inserting_before(node.next):
            show_writes(graph, node, latest)
    graph.has_versions = True
    try:
        yield
    finally:
        graph.has_versions = False
        for node in reversed(graph.calls("updated")):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase(node)
