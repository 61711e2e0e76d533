"""The analysis that follows recording: harmless writes become pure, and what can be observed is pinned."""

from __future__ import annotations

import operator

import torch
from torch import fx

from fxfusion.ir import aliasing, effects
from fxfusion.ir.constants import mark_if_computable
from fxfusion.ir.desc import identical_strides
from fxfusion.ir.graph import Graph
from fxfusion.ir.ops import op_name, pure_variant
from fxfusion.shapes.propagation import infer_node, refresh_strides
from fxfusion.support.torch_internals import OpOverload

# The out-of-place twins of these have no gradient, or cannot be exported.
_STAY_IN_PLACE = frozenset({"copy", "fill", "zero", "resize", "set"})


def seal(graph: Graph, drop_unused: bool = False) -> None:
    prune(graph, drop_unused)
    for node in graph.fx.nodes:
        pin_operands(node)
    purify(graph)
    graph.find_writes()
    _pin_buffers(graph)
    refresh_strides(graph)
    for node in graph.fx.nodes:
        if effects.is_call(node):
            mark_if_computable(node)


def prune(graph: Graph, everything: bool) -> None:
    """Erases the unused nodes that recording itself made, or with ``everything`` all that are pure."""
    for node in reversed(graph.fx.nodes):
        if node.users or node.op in ("placeholder", "output") or not effects.is_pure(node):
            continue
        if (
            everything
            or node.op == "get_attr"
            or node.target in (operator.getitem, getattr, torch.ops.aten.sym_size.int)
            or isinstance(node.meta.get("val"), torch.SymBool)
        ):
            graph.erase(node)


def purify(graph: Graph) -> None:
    for writer in list(graph.barriers):
        if _is_unobserved_write(writer):
            _erase_versions_caused_by(graph, writer)
            make_pure(graph, writer)


def pin_operands(node: fx.Node) -> None:
    if effects.observes_layout(node):
        node.meta["operand_layouts"] = [operand.meta.get("val") for operand in effects.operands(node)]


def _pin_buffers(graph: Graph) -> None:
    returned = aliasing.returned_buffers(graph)
    graph.pinned = graph.written | {
        buffer for buffer, count in returned.items() if count > 1 and not aliasing.is_external(buffer)
    }
    for node in graph.fx.nodes:
        if "operand_layouts" in node.meta and effects.reads_storage(node):
            graph.pinned |= aliasing.buffers(node.all_input_nodes[0])
    for buffer in graph.pinned:
        if isinstance(buffer, fx.Node):
            buffer.meta["keeps_layout"] = "same"
    graph.output.meta["own_memory"] = [
        all(returned[buffer] == 1 and not aliasing.is_external(buffer) for buffer in aliasing.buffers(result))
        for result in effects.operands(graph.output)
    ]


def _is_unobserved_write(writer: fx.Node) -> bool:
    """True for an in-place op on a buffer of this graph's own, where nothing reads the old contents afterwards."""
    if not isinstance(writer.target, OpOverload) or pure_variant(writer.target) is None:
        return False
    target = writer.args[0]
    if not isinstance(target, fx.Node) or effects.is_random(writer) or op_name(writer) in _STAY_IN_PLACE:
        return False
    if torch.Tag.inplace_view in writer.target.tags or effects.written_operands(writer) != [target]:
        return False
    pending = list(aliasing.roots(target))
    if any(aliasing.is_external(aliasing.buffer_of(root)) for root in pending):
        return False
    seen = set(pending)
    while pending:
        member = pending.pop()
        for user in member.users:
            if (user > writer and not _is_idle_version(user)) or effects.is_opaque(user):
                return False
            if user is not writer and user not in seen and member in effects.aliased_operands(user):
                seen.add(user)
                pending.append(user)
    # A stride or an offset that is read later would be that of the new buffer.
    return not any(effects.reads_storage(user) for user in writer.users)


def _erase_versions_caused_by(graph: Graph, cause: fx.Node) -> None:
    for user in [user for user in cause.users if op_name(user) == "updated" and user.args[1] is cause]:
        _erase_versions_caused_by(graph, user)
        user.replace_all_uses_with(user.all_input_nodes[0])
        graph.erase(user)


def _is_idle_version(node: fx.Node) -> bool:
    return op_name(node) == "updated" and all(map(_is_idle_version, node.users))


def make_pure(graph: Graph, writer: fx.Node) -> None:
    assert isinstance(writer.target, OpOverload)
    before = writer.meta.get("val")
    meta = {key: item for key, item in writer.meta.items() if key not in ("val", "aliases", "as_written")}
    with graph.fx.inserting_before(writer):
        result = graph.create(
            "call_function", pure_variant(writer.target), writer.args, dict(writer.kwargs), meta, writer.name
        )
        infer_node(graph, result, may_guard=True)
        after = result.meta.get("val")
        if before is None or after is None:
            # An in-place op keeps its target's dtype, where its twin would promote.
            result.meta["dtype_of_input"] = len(result.all_input_nodes) > 1
        elif after.dtype != before.dtype:
            cast = (result, before.dtype, False, False, None)
            result = graph.create("call_function", torch.ops.aten.to.dtype, cast, {}, dict(meta))
            infer_node(graph, result, may_guard=True)
    writer.replace_all_uses_with(result)
    graph.erase(writer)
    result.name = writer.name
    if before is not None and after is not None and not identical_strides(before, after):
        graph.stale.add(result)
