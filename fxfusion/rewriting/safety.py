"""The reasons for which a rewrite is refused. Each check raises Refused."""

from __future__ import annotations

import torch
from torch import fx

from fxfusion.errors import Refused
from fxfusion.ir import aliasing, effects
from fxfusion.ir.desc import describe, same_shape, same_strides
from fxfusion.ir.graph import Graph
from fxfusion.ir.ops import op_name
from fxfusion.rewriting import writes
from fxfusion.rewriting.boundary import SubgraphBoundary, result_items
from fxfusion.rewriting.placing import Placement
from fxfusion.rewriting.replacement import Rewrite


def check_region(boundary: SubgraphBoundary) -> None:
    """What can be told before a replacement is built."""
    members = set(boundary.members)
    outputs = {part for output in boundary.outputs for part in (output.node, *result_items(output.node))}
    outputs |= boundary.written.keys()
    for node in boundary.members:
        if node not in boundary.graph:
            raise Refused(f"`{node.name}` was removed by an earlier rewrite")
        if effects.has_side_effect(node) and node not in boundary.effects:
            written = effects.written_operands(node)
            if written and not effects.is_opaque(node):
                raise Refused(
                    f"`{node.name}` is an in-place mutation of `{written[0].name}`, which can be observed elsewhere"
                )
            raise Refused(f"`{node.name}` may have a side effect")
        if node not in outputs and (
            outside := next((user for user in node.users if user not in members), None)
        ):
            user = "the graph's output" if outside.op == "output" else f"`{aliasing.label(outside)}`"
            raise Refused(f"`{aliasing.label(node)}` is also used by {user}, an outside user of the match")
    for value in boundary.inputs:
        if value.node in members:
            raise Refused(
                f"`{value.name}` is both an input of the match and inside it, which would make a cycle"
            )


def check_types(rewrite: Rewrite) -> None:
    inference = rewrite.graph.inference
    for old, new in rewrite.pairs:
        before, after = old.meta.get("val"), new.meta.get("val")
        if inference is None or not isinstance(before, torch.Tensor):
            continue
        if not isinstance(after, torch.Tensor):
            raise Refused(f"the shape of the replacement for `{old.name}` cannot be inferred")
        differences = {
            "shape": not same_shape(before.shape, after.shape),
            "dtype": before.dtype != after.dtype,
            "device": before.device != after.device,
        }
        if changed := " and ".join(what for what, differs in differences.items() if differs):
            types = (describe(val, inference.symbols.names) for val in (before, after))
            raise Refused(f"the {changed} of `{aliasing.label(old)}` would change from {' to '.join(types)}")


def check_memory(rewrite: Rewrite, placement: Placement) -> None:
    """Nobody may be able to tell the two sides apart by a write, or by which values share memory."""
    written: writes.Writes = {}
    writes.check_functional_writes(rewrite)
    if rewrite.boundary.effects or rewrite.body.barriers:
        writes.check_effects(rewrite)
        writes.skip_needless_copies(rewrite, placement.anchor)
        matched, made = writes.matched_writes(rewrite), writes.new_writes(rewrite)
        writes.check_writes(rewrite, placement, matched, made)
        written = matched | made
    graph, members = rewrite.graph, set(rewrite.boundary.members)
    for old, new in rewrite.pairs:
        if writes.is_written_view(rewrite, old, new, written):
            continue
        before = writes.outside_sources(old, members)
        roots = aliasing.roots(new)
        after = {rewrite.inputs[root] for root in roots if root.op == "placeholder"}
        becomes_constant = any(root.op == "get_attr" for root in roots)
        if not (before or after or becomes_constant):
            if graph.pinned and _moves_within_buffer(old, new):
                raise Refused(f"it would move `{old.name}` within its buffer, which is read by position")
            continue
        involved = {buffer for node in (old, *after) for buffer in aliasing.buffers(node)}
        if not graph.pinned.isdisjoint(involved):
            raise Refused(f"it would change the aliasing of `{old.name}`, whose memory is mutated or shared")
        if aliasing.escapes(old) and (
            _loses_a_copy(rewrite, old, new) or _changes_owner(graph, before, after, becomes_constant)
        ):
            raise Refused(
                f"it would change the aliasing of `{old.name}`, which the caller gets and may write to"
            )


def check_backward(rewrite: Rewrite) -> None:
    """A fused op may keep an operand or a result for its backward that the old nodes did not keep."""
    graph = rewrite.graph
    if graph.frozen or not graph.written:
        return
    for node in (*rewrite.inputs.values(), *(old for old, _ in rewrite.pairs)):
        if graph.value(node).is_written:
            later = graph.barriers_between(rewrite.boundary.members[-1], graph.output)
            written = aliasing.written_buffers([each for each in later if not effects.is_opaque(each)])
            if not written.isdisjoint(aliasing.buffers(node)):
                raise Refused(f"its backward may need `{node.name}`, which a later mutation overwrites")


def _moves_within_buffer(old: fx.Node, new: fx.Node) -> bool:
    """as_strided can reach the whole buffer around a view. Restoring other strides copies into a new one."""
    before, after = old.meta.get("val"), new.meta.get("val")
    copied = torch.is_tensor(before) and torch.is_tensor(after) and not same_strides(before, after)
    if not effects.aliased_operands(old) and (copied or not effects.aliased_operands(new)):
        return False
    readers = (op_name(user) for view in aliasing.views([old]) for user in view.users)
    return any("as_strided" in name or "storage_offset" in name for name in readers)


def _loses_a_copy(rewrite: Rewrite, old: fx.Node, new: fx.Node) -> bool:
    """A reshape or a contiguous() that could be a view may have been a copy all the same."""
    sources = [
        rewrite.inputs[root] for root in aliasing.roots(new, on_example=True) if root.op == "placeholder"
    ]
    shared = {buffer for source in sources for buffer in aliasing.buffers(source, on_example=True)}
    gained = shared - aliasing.buffers(old, on_example=True)
    returned = aliasing.returned_buffers(rewrite.graph, on_example=True) if gained else {}
    return any(aliasing.is_external(buffer) or buffer in returned for buffer in gained)


def _changes_owner(graph: Graph, before: set[fx.Node], after: set[fx.Node], constant: bool) -> bool:
    if before == after and not constant:
        return False
    was, will_be = (
        {buffer for node in nodes for buffer in aliasing.buffers(node)} for nodes in (before, after)
    )
    returned = aliasing.returned_buffers(graph)
    # A view of a frozen weight may as well be a new constant.
    constant = constant and not (before and all("fixed" in node.meta for node in before))
    lost = any(buffer == aliasing.INPUTS for buffer in was - will_be)
    gained = any(aliasing.is_external(buffer) or returned[buffer] for buffer in will_be - was)
    return constant or lost or gained
