"""Chooses which layers may be merged with each other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from fxfusion import Graph, Reject, SubgraphBoundary, SubgraphRewriter, Value

# A layer that fits none of the latest groups starts its own, which keeps the search linear in their number.
_GROUPS_TRIED = 4


class Siblings:
    """For one sweep over a graph. Every layer that is left out gets its reason in the report."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.rewriter = SubgraphRewriter(graph)

    def with_own_weights(self, layers: list[Value]) -> list[Value]:
        kept = []
        for layer in layers:
            if (verdict := self._owns_weights(layer)) is True:
                kept.append(layer)
            else:
                self.rewriter.reject(layer, verdict.reason)
        return kept

    def _owns_weights(self, layer: Value) -> Any:
        weight, bias = layer["weight"], layer["bias"]
        if weight.constant is None or (bias is not None and bias.constant is None):
            return Reject("the weights are not frozen constants")
        if bias is not None and bias.shape != weight.shape[:1]:
            return Reject("the bias is not one element for each output")
        if len(weight.node.users) > 1 or self._readers[weight.constant.data_ptr()] > 1:
            return Reject("the weight is also used elsewhere, so merging would store it twice")
        return True

    @cached_property
    def _readers(self) -> Counter[int]:
        """How many stored tensors start at each address. A tied weight may be read through a transpose."""
        stored = {value for node in self.graph.nodes for value in node.inputs if value.op == "get_attr"}
        return Counter(known.data_ptr() for value in stored if (known := value.constant) is not None)

    def groups(self, layers: list[Value]) -> Iterator[list[Value]]:
        """Sets of two or more that can run as one call."""
        if len(layers) < 2:
            return
        if self.rewriter.allows(SubgraphBoundary(layers)):
            yield layers
            return
        groups: list[list[Value]] = []
        reasons = {}
        for layer in layers:
            for group in reversed(groups[-_GROUPS_TRIED:]):
                verdict = self.rewriter.allows(SubgraphBoundary([*group, layer]))
                if not isinstance(verdict, Reject):
                    group.append(layer)
                    break
                reasons[layer] = reasons[group[0]] = verdict.reason
            else:
                groups.append([layer])
        for group in groups:
            if len(group) > 1:
                yield group
            else:
                self.rewriter.reject(group[0], reasons[group[0]])
