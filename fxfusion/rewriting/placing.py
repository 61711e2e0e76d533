"""Where in the graph a replacement goes. Raises Refused if there is no such place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import fx

from fxfusion.errors import Refused
from fxfusion.ir import aliasing, effects, versions
from fxfusion.ir.graph import Graph
from fxfusion.ir.overlap import may_share
from fxfusion.rewriting.replacement import Rewrite


@dataclass
class Placement:
    anchor: fx.Node  # the new nodes go in front of this one
    hoisted: list[fx.Node] = field(default_factory=list)  # nodes that must first move in front of it too
    apart: dict[tuple[fx.Node, fx.Node], None] = field(default_factory=dict)  # inputs that must not overlap


def place(rewrite: Rewrite) -> Placement:
    """Finds a place after every input and before every user, such that no value crosses a write to it."""
    members = rewrite.boundary.members
    inside = set(members)
    last = min(
        [members[-1].next, *(user for old, _ in rewrite.pairs for user in old.users if user not in inside)]
    )
    # Where the match has effects, the rest of it may come to one of them.
    anchors = [last, *sorted((node for node in rewrite.boundary.effects if node < last), reverse=True)]
    refusals = []
    for assumes in (False, True) if rewrite.boundary.effects else (False,):
        for anchor in anchors:
            try:
                return _Mover(rewrite, anchor, assumes).checked()
            except Refused as refusal:
                refusals.append(refusal)
    raise refusals[0]


class _Mover:
    """With ``assumes``, inputs that lie apart in the example do so in every call, which the result will check."""

    def __init__(self, rewrite: Rewrite, anchor: fx.Node, assumes: bool) -> None:
        self.rewrite, self.anchor, self.assumes = rewrite, anchor, assumes
        self.graph: Graph = rewrite.graph
        self.inside = set(rewrite.boundary.members)
        self.placement = Placement(anchor)

    def checked(self) -> Placement:
        graph, rewrite = self.graph, self.rewrite
        read = {
            source for node in self.inside for source in node.all_input_nodes if source not in self.inside
        }
        self.placement.hoisted = self._hoisted(read | set(rewrite.inputs.values()))
        if not graph.barriers:
            return self.placement
        for node in (*rewrite.boundary.members, *self.placement.hoisted):
            self._check_move(node)
        since = rewrite.boundary.reads_since
        written = (
            aliasing.written_buffers(graph.barriers_between(since, self.anchor)) if since else graph.written
        )
        for node in set(rewrite.inputs.values()) - read - self.inside:
            if not written.isdisjoint(aliasing.buffers(node)):
                raise Refused(f"the replacement reads `{node.name}`, and would cross a mutation of it")
        return self.placement

    def _hoisted(self, read: set[fx.Node]) -> list[fx.Node]:
        hoisted: set[fx.Node] = set()
        pending = [node for node in read if node >= self.anchor]
        while pending:
            node = pending.pop()
            if node in self.inside:
                raise Refused(
                    f"an input of the match is computed from its own `{aliasing.label(node)}`, which would make a cycle"
                )
            if node not in hoisted:
                hoisted.add(node)
                pending += [s for s in node.all_input_nodes if s >= self.anchor or s in self.inside]
        for node in hoisted:
            if not effects.is_pure(node):
                raise Refused(f"`{node.name}` has a side effect or is random, and would have to run earlier")
        return sorted(hoisted)

    def _check_move(self, node: fx.Node) -> None:
        if not effects.is_call(node) or versions.is_update(node):
            return
        first, last = (node, self.anchor) if node < self.anchor else (self.anchor.prev, node)
        for barrier in self.graph.barriers_between(first, last):
            if barrier not in self.inside:
                self._check_crossing(node, barrier)
            elif node not in self.inside and self._touches(barrier, node):
                raise Refused(f"`{node.name}` would have to run before the mutation `{barrier.name}`")
        if effects.written_operands(node):
            other = first.next
            while other < last:
                if other not in self.inside and self._touches(node, other):
                    raise Refused(
                        f"the mutation `{node.name}` would cross `{other.name}`, which reads that tensor"
                    )
                other = other.next

    def _check_crossing(self, node: fx.Node, barrier: fx.Node) -> None:
        if effects.is_opaque(barrier):
            raise Refused(
                f"it would cross the opaque call `{barrier.name}`, which may be a mutation of any operand"
            )
        if effects.is_random(node) and effects.is_random(barrier):
            raise Refused(f"it would change the order of the random draws `{node.name}` and `{barrier.name}`")
        if effects.is_collective(node) and effects.is_collective(barrier):
            raise Refused(f"it would change the order of the side effects `{node.name}` and `{barrier.name}`")
        is_view = self.rewrite.boundary.effects and effects.reads_no_element(node)
        touched = node.all_input_nodes if is_view else (node, *node.all_input_nodes)
        if self._overlap(barrier, touched):
            raise Refused(
                f"it would cross the mutation `{barrier.name}`, which writes to an operand of `{node.name}`"
            )

    def _touches(self, writer: fx.Node, reader: fx.Node) -> bool:
        return not effects.reads_no_element(reader) and self._overlap(writer, reader.all_input_nodes)

    def _overlap(self, writer: fx.Node, values: Sequence[fx.Node]) -> bool:
        if not self.rewrite.boundary.effects or writer.op == "call_module":
            return any(aliasing.buffers(value) & aliasing.written_buffers([writer]) for value in values)
        assumed = self.placement.apart if self.assumes else None
        return any(
            may_share(target, value, assumed)
            for target in effects.written_operands(writer)
            for value in values
        )
