"""The reasons for which a rewrite is refused. Each check raises Refused."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import fx

from fxfusion.errors import Refused
from fxfusion.ir import aliasing, effects
from fxfusion.ir.desc import describe, same_shape, same_strides
from fxfusion.ir.graph import Graph
from fxfusion.ir.ops import op_name
from fxfusion.rewriting.boundary import SubgraphBoundary, result_items
from fxfusion.rewriting.replacement import Rewrite


def check_region(boundary: SubgraphBoundary) -> None:
    """What can be told before a replacement is built."""
    members = set(boundary.members)
    outputs = {part for output in boundary.outputs for part in (output.node, *result_items(output.node))}
    for node in boundary.members:
        if node not in boundary.graph:
            raise Refused(f"`{node.name}` was removed by an earlier rewrite")
        if effects.has_side_effect(node):
            written = effects.written_operands(node)
            if written and not effects.is_opaque(node):
                raise Refused(
                    f"`{node.name}` is an in-place mutation of `{written[0].name}`, which can be observed elsewhere"
                )
            raise Refused(f"`{node.name}` may have a side effect")
        if node not in outputs and (
            outside := next((user for user in node.users if user not in members), None)
        ):
            user = "the graph's output" if outside.op == "output" else f"`{outside.name}`"
            raise Refused(f"`{node.name}` is also used by {user}, an outside user of the match")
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
            raise Refused(f"the {changed} of `{old.name}` would change from {' to '.join(types)}")


def check_aliasing(rewrite: Rewrite) -> None:
    graph, members = rewrite.graph, set(rewrite.boundary.members)
    for node in rewrite.body.barriers:
        for operand in effects.written_operands(node):
            if any(not effects.is_call(root) for root in aliasing.roots(operand)):
                raise Refused(f"the replacement's `{op_name(node)}` may mutate a value from outside it")
    for old, new in rewrite.pairs:
        before = _sources(old, members)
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


def _sources(output: fx.Node, members: set[fx.Node]) -> set[fx.Node]:
    """The values outside the match that an output may be a view of."""
    found, seen, pending = set(), set(), [output]
    while pending:
        for source in effects.aliased_operands(pending.pop()):
            if source not in members:
                found.add(source)
            elif source not in seen:
                seen.add(source)
                pending.append(source)
    return found


@dataclass
class Placement:
    anchor: fx.Node  # the new nodes go in front of this one
    hoisted: list[fx.Node]  # nodes that must first move in front of it too


def place(rewrite: Rewrite) -> Placement:
    """Finds a place after every input and before every user, such that no value crosses a write to it."""
    graph, members = rewrite.graph, rewrite.boundary.members
    inside = set(members)
    anchor = min(
        [members[-1].next, *(user for old, _ in rewrite.pairs for user in old.users if user not in inside)]
    )
    read = {source for node in members for source in node.all_input_nodes if source not in inside}
    read |= set(rewrite.inputs.values())
    hoisted: set[fx.Node] = set()
    pending = [node for node in read if node >= anchor]
    while pending:
        node = pending.pop()
        if node in inside:
            raise Refused(
                f"an input of the match is computed from its own `{node.name}`, which would make a cycle"
            )
        if node not in hoisted:
            hoisted.add(node)
            pending += [s for s in node.all_input_nodes if s >= anchor or s in inside]
    for node in hoisted:
        if not effects.is_pure(node):
            raise Refused(f"`{node.name}` has a side effect or is random, and would have to run earlier")
    if graph.barriers:
        for node in (*members, *hoisted):
            _check_move(graph, node, anchor, inside)
        since = rewrite.boundary.reads_since
        written = aliasing.written_buffers(graph.barriers_between(since, anchor)) if since else graph.written
        for node in set(rewrite.inputs.values()) - {s for member in members for s in member.all_input_nodes}:
            if not written.isdisjoint(aliasing.buffers(node)):
                raise Refused(f"the replacement reads `{node.name}`, and would cross a mutation of it")
    return Placement(anchor, sorted(hoisted))


def _check_move(graph: Graph, node: fx.Node, anchor: fx.Node, inside: set[fx.Node]) -> None:
    crossed = (
        graph.barriers_between(node, anchor) if node < anchor else graph.barriers_between(anchor.prev, node)
    )
    if not crossed or not effects.is_call(node):
        return
    touched = {buffer for each in (node, *node.all_input_nodes) for buffer in aliasing.buffers(each)}
    for barrier in crossed:
        if barrier in inside:
            continue
        if effects.is_opaque(barrier):
            raise Refused(
                f"it would cross the opaque call `{barrier.name}`, which may be a mutation of any operand"
            )
        if effects.is_random(node) and effects.is_random(barrier):
            raise Refused(f"it would change the order of the random draws `{node.name}` and `{barrier.name}`")
        if not touched.isdisjoint(aliasing.written_buffers([barrier])):
            raise Refused(
                f"it would cross the mutation `{barrier.name}`, which writes to an operand of `{node.name}`"
            )
