"""Whether a replacement may make other writes and effects than the nodes that it replaces. Each check raises Refused.

It must make each matched write that anyone can still see, and may write to any operand that nobody reads again.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable

import torch
from torch import fx

from fxfusion.errors import Refused
from fxfusion.ir import aliasing, effects, versions
from fxfusion.ir.desc import identical_strides, same_size
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import exact_key
from fxfusion.ir.ops import arguments, op_name
from fxfusion.ir.overlap import Pairs, lie_apart, may_share
from fxfusion.ir.pieces import piece_of
from fxfusion.rewriting.placing import Placement
from fxfusion.rewriting.replacement import Rewrite, dropped_write

Writes = dict[fx.Node, fx.Node]  # each operand from outside that is written, and the first call that does so


def outside_sources(value: fx.Node, members: Collection[fx.Node]) -> set[fx.Node]:
    """The values outside the match that this one is, or may be a view of."""
    found, seen, pending = set(), set(), [value]
    while pending:
        if (node := pending.pop()) not in members:
            found.add(node)
        elif node not in seen:
            seen.add(node)
            pending += effects.aliased_operands(node)
    return found


def matched_writes(rewrite: Rewrite) -> Writes:
    members = rewrite.boundary.matched
    return {
        source: node
        for node in sorted(rewrite.boundary.effects, reverse=True)
        for operand in effects.written_operands(node)
        for source in outside_sources(operand, members)
    }


def new_writes(rewrite: Rewrite) -> Writes:
    found = {}
    for node in reversed(rewrite.body.barriers):
        for root in (root for operand in effects.written_operands(node) for root in aliasing.roots(operand)):
            if root.op == "get_attr" or (root.op == "placeholder" and effects.is_opaque(node)):
                raise Refused(f"the replacement's `{op_name(node)}` may mutate a value from outside it")
            if root.op == "placeholder":
                found[rewrite.inputs[root]] = node
    return found


def check_effects(rewrite: Rewrite) -> None:
    matched = next((node for node in sorted(rewrite.boundary.effects) if effects.is_collective(node)), None)
    if matched and not any(effects.is_collective(x) or effects.is_opaque(x) for x in rewrite.body.barriers):
        raise Refused(
            f"the replacement drops `{op_name(matched)}`, which has a side effect. If a custom op does that work, "
            "declare it with op.register_effect(torch.library.EffectType.ORDERED)"
        )


def check_functional_writes(rewrite: Rewrite) -> None:
    """They go to copies, but the pass was written for operands that lie apart. Inductor takes its inputs to."""
    for operand in sorted(rewrite.overwritten):
        if obstacle := _why_not_writable(operand) or _why_not_alone(rewrite, operand, {}):
            raise Refused(f"the replacement may mutate `{aliasing.label(operand)}`, {obstacle}")


def check_writes(rewrite: Rewrite, placement: Placement, old: Writes, new: Writes) -> None:
    anchor = placement.anchor
    for operand in sorted(old):
        if obstacle := _why_not_alone(rewrite, operand, placement.apart):
            raise Refused(
                f"`{old[operand].name}` is an in-place mutation of `{aliasing.label(operand)}`, {obstacle}"
            )
    for operand in sorted(old.keys() - new.keys()):
        if reader := _later_reader(rewrite, operand, min(anchor, old[operand])):
            raise dropped_write(old[operand], operand, reader)
    for operand in sorted(new.keys() - old.keys()):
        if obstacle := _why_not_free(rewrite, operand, anchor):
            raise Refused(
                f"the replacement's `{op_name(new[operand])}` may mutate `{aliasing.label(operand)}`, {obstacle}; "
                "give it a clone()"
            )
    for old_output, new_output in rewrite.pairs:
        if is_written_view(rewrite, old_output, new_output, old | new):
            _check_sharing(rewrite, old_output, new_output, anchor)


def is_written_view(rewrite: Rewrite, old: fx.Node, new: fx.Node, written: Writes) -> bool:
    """True for an output that lies, or will lie, in an operand that either side writes."""
    return bool(written) and not _sources(rewrite, old, new).isdisjoint(written)


def skip_needless_copies(rewrite: Rewrite, anchor: fx.Node) -> None:
    """A replacement that clones an operand, so as to write to it, gets the operand itself if that is free."""
    body, matched = rewrite.body, matched_writes(rewrite)
    for copy in body.calls("clone") if body.written else ():
        source = copy.all_input_nodes[0]
        if copy not in body.written or source not in rewrite.inputs or len(source.users) > 1:
            continue
        operand, family = rewrite.inputs[source], aliasing.views([copy])
        is_kept = any(effects.is_opaque(user) for view in family for user in view.users)
        is_alike = "val" in copy.meta and identical_strides(source.meta["val"], copy.meta["val"])
        is_watched = any(
            new in family and _is_watched(rewrite.graph, old, anchor) for old, new in rewrite.pairs
        )
        if is_alike and not (
            is_kept or is_watched or operand in matched or _why_not_free(rewrite, operand, anchor)
        ):
            copy.replace_all_uses_with(source)
            body.erase(copy)
            rewrite.pairs = [(old, source if new is copy else new) for old, new in rewrite.pairs]
            body.find_writes()


def is_unread(rewrite: Rewrite, operand: fx.Node) -> bool:
    """True if what is left in an operand does not matter."""
    return _later_reader(rewrite, operand, rewrite.boundary.members[0]) is None


def _why_not_free(rewrite: Rewrite, operand: fx.Node, anchor: fx.Node) -> str | None:
    graph, roots = rewrite.graph, aliasing.roots(operand)
    if reader := _later_reader(rewrite, operand, anchor):
        return f"which {reader}"
    if graph.trains:
        return "which a backward may need"
    if obstacle := _why_not_writable(operand):
        return obstacle
    if any(view in graph.stale for view in aliasing.views(roots) if view < operand):
        return "whose layout has just changed"
    return _why_not_alone(rewrite, operand, None)


def _why_not_writable(operand: fx.Node) -> str | None:
    path = [view for view in aliasing.views(aliasing.roots(operand)) if view <= operand]
    return None if all(map(_is_one_to_one, path)) else "whose elements may share memory"


def _why_not_alone(rewrite: Rewrite, operand: fx.Node, assumed: Pairs | None) -> str | None:
    """A pass is written for operands that lie apart. One kernel that is given a tensor twice answers for that."""
    members, bound = rewrite.boundary.matched, [value.node for value in rewrite.boundary.inputs]
    read = [
        source
        for node in rewrite.boundary.members
        if not versions.is_update(node)
        for source in node.all_input_nodes
    ]
    for other in dict.fromkeys([*read, *rewrite.inputs.values()]):
        if other is not operand and other not in members and may_share(operand, other, assumed):
            return f"which may share memory with its operand `{aliasing.label(other)}`"
    calls = [x for x in filter(effects.is_call, rewrite.new_nodes) if not effects.reads_no_element(x)]
    targets = [target for node in rewrite.boundary.effects for target in versions.targets(node)]
    is_kept = operand in rewrite.overwritten or operand in new_writes(rewrite)
    is_one_kernel = sum(not versions.is_update(x) for x in calls) == 1 and targets == [operand] and is_kept
    return "which it is given twice" if bound.count(operand) > 1 and not is_one_kernel else None


def _is_one_to_one(view: fx.Node) -> bool:
    if op_name(view) in ("unfold", "as_strided") or "val" not in view.meta:
        return False
    val = view.meta["val"]
    axes = zip(val.shape, val.stride()) if torch.is_tensor(val) else ()
    return not any(same_size(stride, 0) and not same_size(size, 1) for size, stride in axes)


def _later_reader(rewrite: Rewrite, operand: fx.Node, since: fx.Node) -> str | None:
    """Who can see the operand's memory from ``since`` on, other than through the match and its outputs."""
    members, roots = set(rewrite.boundary.members), aliasing.roots(operand)
    if any(aliasing.is_external(aliasing.buffer_of(x)) and not x.meta.get("scratch") for x in roots):
        return "outlives the call"
    pending, seen = list(roots), set(roots)
    while pending:
        view = pending.pop()
        if view is not operand and lie_apart(operand, view):
            continue
        for user in sorted(view.users.keys() - members - seen):
            if effects.is_opaque(user) or effects.reads_storage(user):
                return f"`{user.name}` may look into"
            if user >= since and not effects.reads_no_element(user):
                return "the caller gets" if user.op == "output" else f"`{user.name}` reads afterwards"
            if view in effects.aliased_operands(user):
                seen.add(user)
                pending.append(user)
    return None


def _sources(rewrite: Rewrite, old: fx.Node, new: fx.Node) -> set[fx.Node]:
    after = {rewrite.inputs[root] for root in aliasing.roots(new) if root.op == "placeholder"}
    return outside_sources(old, rewrite.boundary.matched) | after


def _check_sharing(rewrite: Rewrite, old: fx.Node, new: fx.Node, anchor: fx.Node) -> None:
    """An output may become another view, a view or a tensor of its own, as long as nobody can tell."""
    before, after = (
        _view_path(rewrite.graph, old, rewrite.boundary.matched),
        _view_path(rewrite.body, new, set(rewrite.new_nodes)),
    )
    if before[0] is rewrite.inputs.get(after[0]) and before[1] == after[1]:
        return
    shares = any(
        other is not old
        and (aliasing.roots(other) & aliasing.roots(old) or aliasing.roots(its) & aliasing.roots(new))
        for other, its in rewrite.pairs
    )
    if (
        any(root.op == "get_attr" for root in aliasing.roots(new))
        or any(_later_reader(rewrite, source, anchor) for source in _sources(rewrite, old, new))
        or (shares and _is_watched(rewrite.graph, old, anchor))
    ):
        raise Refused(
            f"it would change the aliasing of `{aliasing.label(old)}`, whose memory is mutated or shared"
        )


def _is_watched(graph: Graph, output: fx.Node, anchor: fx.Node) -> bool:
    """True if it is written later or read by position, or if the caller gets it in memory that it shares."""
    family = aliasing.views([output])
    for user in (user for view in family for user in view.users if user >= anchor):
        if effects.reads_storage(user) or not family.keys().isdisjoint(effects.written_operands(user)):
            return True
    results = zip(effects.operands(graph.output), graph.output.meta.get("own_memory") or iter(bool, True))
    return any(result in family and not own for result, own in results)


def _view_path(graph: Graph, node: fx.Node, inside: Collection[fx.Node]) -> tuple[fx.Node, list[Hashable]]:
    """The value that a node is a view of, and the steps that lead from there."""
    steps: list[Hashable] = []
    while node in inside:
        if versions.is_update(node) or versions.is_in_place(node):
            node = node.all_input_nodes[0]
        elif (whole := versions.viewed_by(node)) is not None:
            piece = piece_of(graph.value(node))
            how = (
                (piece.axis, piece.start, piece.length)
                if piece
                else (op_name(node), _literals(arguments(node).values()))
            )
            steps.append(exact_key((how, tuple(getattr(node.meta.get("val"), "shape", ())))))
            node = whole
        else:
            break
    return node, steps


def _literals(given: Iterable[object]) -> list[object]:
    return [item for item in given if not isinstance(item, fx.Node)]
