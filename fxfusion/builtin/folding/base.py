"""What the passes of this family have in common: try each candidate, and report why one stays."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from fxfusion import FusionBasePass, Graph, Reject, SubgraphBoundary, SubgraphRewriter, Value
from fxfusion.builtin.folding.numerics import CannotFold
from fxfusion.builtin.folding.sharing import Copies

Remake = Callable[[Value, Callable[[Any], Any]], Any]


class FoldingPass(FusionBasePass):
    roots: ClassVar[Iterable[str]]

    def __init__(self) -> None:
        self.copies = Copies()

    def run(self, graph: Graph) -> None:
        self.begin(graph)
        self.fold_each(graph.find(*self.roots))

    def begin(self, graph: Graph) -> None:
        self.rewriter = SubgraphRewriter(graph)
        self.copies.look_at(graph)

    def fold_each(self, nodes: Iterable[Value]) -> None:
        for node in nodes:
            if node.erased or not node.users or not node.is_tensor:
                continue
            try:
                self.fold(node)
            except CannotFold as refusal:
                self.rewriter.reject(node, str(refusal))

    def fold(self, node: Value) -> None:
        """Rewrites around one call to an op in ``roots``, or raises CannotFold."""
        raise NotImplementedError

    def rebuild(self, nodes: Iterable[Value], remake: Remake, outputs: list[Value] | None = None) -> bool:
        """Replaces each node, in order, with ``remake(node, new)``, where ``new`` maps old operands to new.

        Only ``outputs`` may be read from outside. Without them the caller vouches for every outside reader.
        """
        members = set(nodes)
        boundary = SubgraphBoundary(sorted(members, key=lambda value: value.node), outputs=outputs)

        def replacement(*inputs: Value) -> Any:
            made: dict[Value, Any] = {}
            try:
                for node in boundary.nodes:
                    if node in members:
                        made[node] = remake(node, lambda old: made.get(old, old))
            except CannotFold as refusal:
                return Reject(str(refusal))
            return [made[output] for output in boundary.outputs]

        return bool(self.rewriter.replace(boundary, replacement))
