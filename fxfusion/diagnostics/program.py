"""Runs a few nodes of a graph on real tensors, leaving the model and the random generators as they were."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx, nn

from fxfusion.diagnostics.build_time import check_nodes, runs_python, watched
from fxfusion.ir import effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves
from fxfusion.runtime.emit import Emitter
from fxfusion.support.module_copies import structural_copy
from fxfusion.support.torch_internals import storage_id


class Program:
    """``nodes`` as a function from the values of ``inputs`` to those of ``outputs``."""

    def __init__(
        self,
        graph: Graph,
        inputs: Iterable[fx.Node],
        nodes: Sequence[fx.Node],
        outputs: Iterable[fx.Node],
        example_sizes: bool = True,
    ) -> None:
        inputs = list(inputs)
        emitter = Emitter(graph, example_sizes)
        emitter.run(inputs, nodes)
        self.autocast = graph.autocast
        self.nodes = nodes
        self.fx = emitter.fx
        self.attributes = emitter.attributes
        self.inputs = [emitter.emitted[node] for node in inputs]
        self.outputs = [emitter.emitted[node] for node in outputs]

    def __call__(
        self, values: Sequence[Any], watch: Callable[[fx.Node, Any], None] | None = None
    ) -> list[Any]:
        """``watch`` sees each call and its result."""
        check_nodes(self.nodes)
        known = dict(zip(self.inputs, values))
        with torch.no_grad(), ExitStack() as regions:
            if any(map(runs_python, self.nodes)):
                regions.enter_context(watched())
            for device_type, dtype in self.autocast.items():
                regions.enter_context(torch.autocast(device_type, dtype))
            for node in self.fx.nodes:
                if node.op != "placeholder":
                    known[node] = run_node(node, known, self.attributes)
                if watch and effects.is_call(node):
                    watch(node, known[node])
        return [known[node] for node in self.outputs]


def run_node(node: fx.Node, known: Mapping[fx.Node, Any], attributes: Mapping[str, Any]) -> Any:
    if node.op == "get_attr":
        return attributes[str(node.target)]
    args: Any
    args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    function: Any = attributes[str(node.target)] if node.op == "call_module" else node.target
    return function(*args, **kwargs)


class Copier:
    """Copies the model's tensors that the graph writes to. Views of one buffer stay views of one copy."""

    def __init__(self, graph: Graph) -> None:
        self._written = {buffer for part in graph.with_bodies() for buffer in part.written}
        self._memo: dict[Any, Any] = {}

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return copy.deepcopy(tensor.detach(), self._memo)

    def attribute(self, held: Any) -> Any:
        if isinstance(held, nn.Module):
            return structural_copy(held, self.attribute)
        return self.tensor(held) if torch.is_tensor(held) and storage_id(held) in self._written else held


@contextmanager
def draws_undone(nodes: Iterable[fx.Node]) -> Iterator[None]:
    """Puts back the generators that these nodes may draw from."""
    drawing = [node for node in nodes if not effects.is_pure(node)]
    vals = leaves([each.meta.get("val") for node in drawing for each in (node, *node.all_input_nodes)])
    devices = list({val.device for val in vals if torch.is_tensor(val) and val.device.type != "cpu"})
    device_type = devices[0].type if devices else "cpu"
    with torch.random.fork_rng(devices, enabled=bool(drawing), device_type=device_type):
        yield
