"""Builds a replacement as a small graph of its own, inferring each op as it is recorded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.effect_analysis import prune, purify
from fxfusion.capturing.interpreter import Interpreter
from fxfusion.capturing.recorder import Recorder
from fxfusion.ir import effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves
from fxfusion.ir.value import Value
from fxfusion.rewriting.boundary import SubgraphBoundary
from fxfusion.rewriting.reject import Reject
from fxfusion.shapes.propagation import refresh_strides
from fxfusion.support.errors import Refused


@dataclass
class Rewrite:
    """A replacement that has been built, and not yet spliced in."""

    boundary: SubgraphBoundary
    body: Graph
    inputs: dict[
        fx.Node, fx.Node
    ]  # each placeholder of the body that is used, and the node that it stands for
    pairs: list[tuple[fx.Node, fx.Node]]  # each old output, and the node of the body that takes its place

    @property
    def graph(self) -> Graph:
        return self.boundary.graph

    @property
    def new_nodes(self) -> list[fx.Node]:
        return [node for node in self.body.fx.nodes if node.op not in ("placeholder", "output")]


def replacement_recorder(boundary: SubgraphBoundary) -> Recorder:
    host = boundary.graph
    body = Graph(host.inference, host.frozen, parent=host)
    body.sealed = True
    # torch.randn is a draw for each call where the old nodes drew too, and otherwise a new weight.
    return Recorder(body, "replacement", keeps_draws=any(map(effects.is_random, boundary.members)))


def replay_on_boundary(
    recorder: Recorder, module: fx.GraphModule, boundary: SubgraphBoundary
) -> tuple[Any, Interpreter]:
    wanted = len(module.graph.find_nodes(op="placeholder"))
    if wanted != len(boundary.inputs):
        raise Refused(f"the replacement takes {wanted} inputs where the boundary has {len(boundary.inputs)}")
    interpreter = Interpreter(recorder, module)
    recorder.inside_torch += 1
    try:
        return interpreter.run(boundary.inputs), interpreter
    finally:
        recorder.inside_torch -= 1


def build(boundary: SubgraphBoundary, make: Callable[[], Any]) -> Rewrite:
    recorder = replacement_recorder(boundary)
    body = recorder.graph
    with recorder.active():
        result = make()
        if isinstance(result, Reject):
            raise Refused(result.reason)
        if isinstance(result, fx.GraphModule):
            result, _ = replay_on_boundary(recorder, result, boundary)
        results = leaves(result)
        if not all(isinstance(item, (Value, torch.Tensor)) for item in results):
            raise TypeError(
                f"the replacement must be a value, a tuple of values, a GraphModule or Reject(why), not {result!r}"
            )
        pairs = boundary.pair_with(results)
        recorder.finish([new for _, new in pairs])
    prune(body, everything=True)
    if body.barriers:
        purify(body)
        refresh_strides(body)
        body.find_writes()
    inputs = {inner: outer for outer, inner in recorder.lifted.items() if inner.users}
    return Rewrite(boundary, body, inputs, list(zip([old for old, _ in pairs], body.output.args[0])))  # type: ignore[arg-type]
