"""Keeps built-in passes from undoing what a user's pass did."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from fxfusion.errors import Refused
from fxfusion.ir import effects
from fxfusion.ir.ops import op_name
from fxfusion.ir.traits import ops
from fxfusion.rewriting.replacement import Rewrite


@dataclass(frozen=True, eq=False)
class UserRewrite:
    """Kept in ``meta["user_rewrite"]`` of the nodes that one rewrite by a user's pass made."""

    pass_name: str
    removed_ops: frozenset[str]
    decomposes: bool


def mark_for(rewrite: Rewrite, pass_name: str, builtin: bool) -> UserRewrite | None:
    earlier = [node.meta["user_rewrite"] for node in rewrite.boundary.members if "user_rewrite" in node.meta]
    if builtin:
        return earlier[0] if earlier else None
    made = [
        node
        for node in rewrite.new_nodes
        if effects.is_call(node) and "fixed" not in node.meta and op_name(node) != "updated"
    ]
    removed = {op_name(node) for node in rewrite.boundary.members} - {op_name(node) for node in made}
    removed = removed.union(*(mark.removed_ops for mark in earlier)) - {
        *ops.RESHAPE,
        "getitem",
        "contiguous",
        "updated",
    }
    return UserRewrite(pass_name, frozenset(removed), len(made) > 1)


def check_builtin(rewrite: Rewrite, fusing: bool) -> None:
    """Clean-up and lowering may work on a user's nodes one at a time. Fusion leaves a decomposition alone."""
    marked = [
        node for node in rewrite.boundary.members if "user_rewrite" in node.meta and "fixed" not in node.meta
    ]
    if not marked:
        return
    old_ops = {op_name(node) for node in rewrite.boundary.members}
    new_ops = {op_name(node) for node in rewrite.new_nodes} - old_ops
    marks = Counter(node.meta["user_rewrite"] for node in marked if op_name(node) != "getitem")
    for mark, count in marks.items():
        if count > 1 or (fusing and mark.decomposes) or not mark.removed_ops.isdisjoint(new_ops):
            raise Refused(f"it would undo what the pass {mark.pass_name} made of these nodes")
