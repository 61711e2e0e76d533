"""A fold over any number of paths, which no pattern describes: its nodes are collected, then remade at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from fxfusion import SubgraphBoundary, SubgraphRewriter, Value
from fxfusion.builtin.folding.layers import Layer
from fxfusion.errors import Refused


class Span:
    """Constants, the layers that take them in, and the ops between. Whoever collects them vouches for all users."""

    def __init__(self) -> None:
        self.removed: dict[Value, Value] = {}  # the multiplies and adds that go, with their operands
        self.links: set[Value] = set()  # the ops that the constants pass through
        self.layers: dict[Value, Layer] = {}
        self._made: dict[Value, Any] = {}

    def replace(self, rewriter: SubgraphRewriter) -> bool:
        boundary = SubgraphBoundary(sorted([*self.removed, *self.links, *self.layers], key=lambda v: v.node))

        def replacement(*inputs: Value) -> Any:
            for node in boundary.nodes:
                if node in self.removed:
                    self._made[node] = self.new(self.removed[node])
                elif layer := self.layers.get(node):
                    self._made[node] = layer.call(self.new(layer.input), *self.new_weights(layer))
                elif node in self.links:
                    self._made[node] = node.with_args(**self.new_arguments(node))
            return [self._made[output] for output in boundary.outputs]

        return bool(rewriter.replace(boundary, replacement))

    def new(self, operand: Any) -> Any:
        return self._made.get(operand, operand)

    def new_arguments(self, link: Value) -> dict[str, Any]:
        return {"input": self.new(link["input"])}

    def new_weights(self, layer: Layer) -> tuple[Any, Any]:
        raise NotImplementedError


def fold_each(rewriter: SubgraphRewriter, nodes: Iterable[Value], fold: Callable[[Value], Any]) -> None:
    for node in nodes:
        if not node.erased and node.users and node.is_tensor:
            try:
                fold(node)
            except Refused as refusal:
                rewriter.reject(node, str(refusal))
