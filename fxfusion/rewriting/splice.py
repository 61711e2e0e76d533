"""Puts a checked replacement into the graph. Nothing here can fail."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.effect_analysis import pin_operands
from fxfusion.ir import aliasing, effects
from fxfusion.ir.constants import mark_if_computable
from fxfusion.ir.desc import identical_strides, same_strides
from fxfusion.ir.graph import Graph
from fxfusion.ir.meta import CACHED_KEYS, SOURCE_KEYS
from fxfusion.ir.ops import op_name
from fxfusion.ir.regions import choose
from fxfusion.rewriting.placing import Placement
from fxfusion.rewriting.replacement import Rewrite


def splice(
    rewrite: Rewrite, placement: Placement, marks: dict[str, Any], drops_collectives: bool
) -> tuple[list[fx.Node], list[fx.Node]]:
    """Gives the new outputs and all the new nodes. ``marks`` go into the meta of every new node.

    ``drops_collectives`` is for a rewrite that every rank makes alike, which ours on frozen weights need not be.
    """
    graph, boundary = rewrite.graph, rewrite.boundary
    root = boundary.root
    marks = {key: root.meta[key] for key in SOURCE_KEYS if key in root.meta} | marks
    for node in placement.hoisted:
        placement.anchor.prepend(node)
    users = [list(old.users) for old, _ in rewrite.pairs]
    copied = dict(rewrite.inputs)
    with graph.fx.inserting_before(_after_shared_attributes(rewrite, placement.anchor)):
        for node in rewrite.new_nodes:
            copied[node] = _copy(graph, node, copied, marks, root.name)
        results = _separate(rewrite, copied, marks)
    written = aliasing.written_buffers(copied[node] for node in rewrite.body.barriers)
    _forget_writes(graph, aliasing.written_buffers(boundary.effects) - written, set(boundary.members))
    graph.written |= written
    graph.pinned |= written
    graph.apart |= placement.apart
    for buffer in written:
        if isinstance(buffer, fx.Node):
            buffer.meta.setdefault("keeps_layout", "same")
    inside = set(boundary.members)
    for (old, _), new, old_users in zip(rewrite.pairs, results, users):
        if new is old:
            continue
        for user in old_users:
            if user not in inside:
                user.replace_input_with(old, new)
        _carry_layout(graph, old, new)
    sources = [source for node in boundary.members for source in node.all_input_nodes if source not in inside]
    for node in reversed(boundary.members):
        if not node.users:
            graph.erase(node)
    graph.erase_unused(sources, drops_collectives)
    if drops_collectives:
        graph.erase_unused([*filter(effects.is_functional_collective, results)], collectives=True)
    return results, [copied[node] for node in rewrite.new_nodes if copied[node] in graph]


def _forget_writes(graph: Graph, buffers: set[Any], members: set[fx.Node]) -> None:
    """Of the buffers that only the replaced nodes wrote."""
    for root in (buffer for buffer in buffers if not aliasing.is_external(buffer)):
        family = aliasing.views([root])
        users = [user for view in family for user in view.users if user not in members]
        if not any(family.keys() & effects.written_operands(user) for user in users):
            graph.written.discard(root)
            if sum(user.op == "output" for user in users) < 2 and not any(map(effects.reads_storage, users)):
                graph.pinned.discard(root)


def _copy(
    graph: Graph, node: fx.Node, copied: dict[fx.Node, fx.Node], marks: dict[str, Any], name: str
) -> fx.Node:
    if node.op == "get_attr":
        kind = "body" if isinstance(node.meta["attribute"], Graph) else "constant"
        new = graph.attribute(node.meta["attribute"], f"{name}_{kind}", "fixed" in node.meta)
        if not new.users:
            new.meta |= marks
        return new
    args, kwargs = fx.map_arg((node.args, node.kwargs), copied.__getitem__)
    target = graph.unique_name(str(node.target)) if node.op == "call_module" else node.target
    meta = {key: item for key, item in node.meta.items() if key not in CACHED_KEYS}
    name = args[0].name if op_name(node) == "updated" else None  # type: ignore[union-attr,assignment]
    new = graph.create(node.op, target, tuple(args), dict(kwargs), meta, name)
    if "carried_over" not in meta:  # one that the replacement only read is still the model's own
        new.meta |= marks
        pin_operands(new)
        for inner in meta["bodies"][0].calls(None) if node.target is choose else ():
            inner.meta |= marks
    mark_if_computable(new)
    return new


def _after_shared_attributes(rewrite: Rewrite, anchor: fx.Node) -> fx.Node:
    """The graph may read one of the replacement's tensors already, but only later on. Gives the new anchor."""
    for node in rewrite.new_nodes:
        existing = rewrite.graph.reader_of(node.meta["attribute"]) if node.op == "get_attr" else None
        if existing is anchor:
            anchor = anchor.next
        elif existing is not None and existing > anchor:
            anchor.prepend(existing)
    return anchor


def _separate(rewrite: Rewrite, copied: dict[fx.Node, fx.Node], marks: dict[str, Any]) -> list[fx.Node]:
    """Copies an output whose memory is watched, if the replacement cut it from a buffer that holds another.

    So too if the replacement has written it in another layout, which could not be restored before that write.
    """
    graph, pairs = rewrite.graph, [(old, copied[new]) for old, new in rewrite.pairs]
    if not graph.pinned or (len(pairs) < 2 and not rewrite.body.barriers):
        return [new for _, new in pairs]
    operands = {buffer for node in rewrite.inputs.values() for buffer in aliasing.buffers(node)}
    owners = Counter(buffer for _, new in pairs for buffer in aliasing.buffers(new) - operands)
    written = aliasing.written_buffers(copied[node] for node in rewrite.body.barriers)
    results = []
    for old, new in pairs:
        buffers = aliasing.buffers(new)
        is_shared, is_moved = (
            any(owners[b] > 1 for b in buffers),
            bool(written & buffers) and _is_moved(old, new),
        )
        if (is_shared or is_moved) and not graph.pinned.isdisjoint(aliasing.buffers(old)):
            meta = marks | {"kind": "tensor"}
            if graph.inference and "val" in new.meta:
                meta["val"], _ = graph.inference.infer(
                    torch.ops.aten.clone.default, (new.meta["val"],), {}, {}, False
                )
            new = graph.create("call_function", torch.ops.aten.clone.default, (new,), {}, meta)
        results.append(new)
    return results


def _is_moved(old: fx.Node, new: fx.Node) -> bool:
    before, after = old.meta.get("val"), new.meta.get("val")
    return (
        torch.is_tensor(before)
        and torch.is_tensor(after)
        and (before.ndim != after.ndim or not same_strides(before, after))
    )


def _carry_layout(graph: Graph, old: fx.Node, new: fx.Node) -> None:
    before: Any = old.meta.get("val")
    after: Any = new.meta.get("val")
    changed = torch.is_tensor(before) and torch.is_tensor(after) and not identical_strides(before, after)
    moved = changed and _is_moved(old, new)
    watched = aliasing.buffers(old) & graph.pinned if graph.pinned else set()
    if changed and not (watched and moved):
        graph.stale.add(new)
    if not watched:
        return
    buffers = aliasing.buffers(new)
    graph.pinned |= buffers
    if not graph.written.isdisjoint(watched):
        graph.written |= buffers
    new.meta["keeps_layout"] = "restore" if moved or old.meta.get("keeps_layout") == "restore" else "same"
    if moved:
        new.meta["val"] = before
