"""Gives a kernel to each group from ``match.fuse()`` that no engine has taken: in training, in a branch, on a GPU.

A call that needs no gradient gets codegen's loops if codegen takes the group. All else goes to Inductor.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import fx

from fxfusion import Reject, Target, TensorDesc, Value
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import exact_key
from fxfusion.ir.ops import op_name
from fxfusion.pipeline.passes import PassContext
from fxfusion.pipeline.target_registry import find_target
from fxfusion.targets.codegen.runtime.compiler import why_no_compiler
from fxfusion.targets.inductor import allowed


class Groups(Target):
    """No run names it as its target. Equal groups share what is compiled."""

    guarded = False
    reads_every_size = True
    takes_unfrozen = True

    def __init__(self, context: PassContext) -> None:
        self.name, self.context = "fuse", context
        self._codegen = find_target("codegen").create(context)
        self._compiled: dict[Hashable, Any] = {}
        self._by_engine: dict[str, tuple[bool, bool]] = {}

    def supports(self, node: Value) -> Any:
        body: Graph = node.node.meta["attribute"]
        if reason := why_no_compiler():
            return Reject(reason)
        without_loops = "it is under autocast" if body.autocast else _obstacle(body, self._codegen.supports)
        without_inductor = _obstacle(body, allowed.supports)
        self._by_engine[node.name] = not without_loops, not without_inductor
        if without_inductor and (without_loops or body.trains):
            return Reject(without_loops or without_inductor)
        return True

    def compile(self, region: fx.GraphModule, inputs: Sequence[TensorDesc]) -> Any:
        from fxfusion.targets.inductor.trainable import TrainableRegion

        has_loops, has_inductor = self._by_engine[
            next(x.meta["group"] for x in region.graph.nodes if "group" in x.meta)
        ]
        if (key := _structure(region.graph)) not in self._compiled:
            loops = (self._codegen.compile(region, inputs) if has_loops else None) or None
            self._compiled[key] = (
                TrainableRegion(region, allowed.dynamic_axes(inputs), loops) if has_inductor else loops
            )
        return self._compiled[key] or Reject("codegen could not compile it")


def _obstacle(body: Graph, supports: Callable[[Value], Any]) -> str | None:
    for node in body.calls(None):
        if "fused" in node.meta and (reason := _obstacle(node.meta["attribute"], supports)):
            return reason
        if "fused" not in node.meta and node.target is not operator.getitem:
            verdict = supports(body.value(node)) if "val" in node.meta else Reject("its type is not known")
            if not verdict:
                return f"its {op_name(node)} stays in torch: {verdict.reason}"
    return None


def _structure(graph: fx.Graph) -> Hashable:
    places = {node: str(place) for place, node in enumerate(graph.nodes)}
    return tuple(
        exact_key(node.meta["val"])
        if node.op == "placeholder"
        else (node.target, exact_key(fx.map_arg((node.args, node.kwargs), places.__getitem__)))
        for node in graph.nodes
    )
