"""A graph as it stood at one moment, which runs in torch on inputs of any size that it takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import fx

from fxfusion.diagnostics.build_time import check_nodes
from fxfusion.diagnostics.program import Copier, run_node
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import map_leaves
from fxfusion.ir.ops import op_name
from fxfusion.ir.traits import ops
from fxfusion.ir.value import active_recorder
from fxfusion.runtime.emit import Emitter
from fxfusion.support.randomness import own_draws
from fxfusion.support.torch_internals import DisableTorchFunction

_PRODUCTS = ops.CONV | ["linear", "matmul", "scaled_dot_product_attention"]


@contextmanager
def for_real(seeded: bool = True) -> Iterator[None]:
    """Also inside a replacement, torch calls compute. If ``seeded``, they draw the same private numbers each time."""
    token = active_recorder.set(None)
    try:
        with DisableTorchFunction(), torch.no_grad(), own_draws() if seeded else nullcontext():
            yield
    finally:
        active_recorder.reset(token)


def _computed(node: fx.Node, known: Mapping[fx.Node, Any], attributes: Mapping[str, Any]) -> Any:
    """A 16-bit product is added up in float32 in any case, and on many CPUs torch is far faster if told so."""
    operands = {each: known[each] for each in node.all_input_nodes}
    dtypes = {x.dtype for x in operands.values() if torch.is_tensor(x) and x.dtype != torch.bool}
    if op_name(node) not in _PRODUCTS or dtypes not in ({torch.bfloat16}, {torch.float16}):
        return run_node(node, known, attributes)
    wide = {each: x.float() if getattr(x, "dtype", None) in dtypes else x for each, x in operands.items()}
    return run_node(node, wide, attributes).to(*dtypes)


class Replay:
    def __init__(self, graph: Graph) -> None:
        check_nodes(graph.fx.nodes)
        emitter = Emitter(graph)
        self.graph, self.outputs = graph, emitter.whole()
        self.attributes, self.inputs = emitter.attributes, emitter.fx.find_nodes(op="placeholder")
        self.by_name = {node.name: emitted for node, emitted in emitter.emitted.items()}
        self.calls = [node for node in emitter.fx.nodes if node.op != "placeholder"]
        self.has_effects = any(part.barriers for part in graph.with_bodies())
        last_reader = {source: node for node in self.calls for source in node.all_input_nodes}
        self.dying: dict[fx.Node, list[fx.Node]] = {}
        for source in last_reader.keys() - {each for each in self.outputs if isinstance(each, fx.Node)}:
            self.dying.setdefault(last_reader[source], []).append(source)


class Run:
    """The replay on one input, as far as it has been asked to go. It forgets what no later call reads.

    The values of the ``tapped`` nodes require a gradient.
    """

    def __init__(
        self, replay: Replay, inputs: Sequence[Any], forgets: bool = True, tapped: Iterable[fx.Node] = ()
    ) -> None:
        self.replay, self.inputs, self.forgets, self._tapped = replay, inputs, forgets, set(tapped)
        self._restart()

    def _restart(self) -> None:
        graph = self.replay.graph
        copier = Copier(graph)
        self._attributes = {name: copier.attribute(held) for name, held in self.replay.attributes.items()}
        inputs = map_leaves(
            [*self.inputs], lambda x: copier.tensor(x) if graph.written and torch.is_tensor(x) else x
        )
        self._known = dict(zip(self.replay.inputs, inputs))
        self._pending, self._done = iter(self.replay.calls), set(self._known)

    def _step(self, node: fx.Node, given: Mapping[fx.Node, Any]) -> None:
        value = given[node] if node in given else _computed(node, self._known, self._attributes)
        if node in self._tapped and torch.is_tensor(value) and value.is_floating_point():
            value = value if value.requires_grad else value.detach().requires_grad_()
        self._known[node] = value
        self._done.add(node)
        for dead in self.replay.dying.get(node, ()) if self.forgets else ():
            del self._known[dead]

    def value(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return self._attributes[str(node.target)]
        if node in self._done and node not in self._known:
            self._restart()
        while node not in self._known:
            self._step(next(self._pending), {})
        return self._known[node]

    def outputs(self, given: Mapping[fx.Node, Any] | None = None) -> list[Any]:
        """``given`` takes the place of what these calls compute."""
        for node in self._pending:
            self._step(node, given or {})
        return [*fx.map_arg(self.replay.outputs, self._known.__getitem__)]  # type: ignore[misc]

    def outputs_if(self, given: Mapping[fx.Node, Any]) -> list[Any]:
        """Of a finished run that forgets nothing. It computes again only what depends on ``given``."""
        if self.replay.has_effects:
            return Run(self.replay, self.inputs).outputs(given)
        known, changed = self._known | dict(given), set(given)
        for node in self.replay.calls:
            if node not in given and not changed.isdisjoint(node.all_input_nodes):
                known[node] = _computed(node, known, self._attributes)
                changed.add(node)
                for dead in self.replay.dying.get(node, ()):
                    del known[dead]
        return [*fx.map_arg(self.replay.outputs, known.__getitem__)]  # type: ignore[misc]
