"""Runs a few nodes of a graph on real tensors, leaving the model as it was."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import fx, nn

from fxfusion.diagnostics.build_time import check_nodes, runs_python, watched
from fxfusion.ir import effects
from fxfusion.ir.graph import Graph
from fxfusion.runtime.emit import Emitter
from fxfusion.support.module_copies import isolated_copy, structural_copy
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
        kept = {id(node.meta["attribute"]) for node in nodes if "kept" in node.meta}
        self._kept = [name for name, held in self.attributes.items() if id(held) in kept]
        self.inputs = [emitter.emitted[node] for node in inputs]
        self.outputs = [emitter.emitted[node] for node in outputs]

    def __call__(
        self,
        values: Sequence[Any],
        watch: Callable[[fx.Node, Any], None] | None = None,
        gradients: bool = False,
    ) -> list[Any]:
        """``watch`` sees each call and its result."""
        check_nodes(self.nodes)
        known, attributes = dict(zip(self.inputs, values)), dict(self.attributes)
        with torch.set_grad_enabled(gradients), ExitStack() as regions:
            if any(map(runs_python, self.nodes)):
                regions.enter_context(watched())
            for name in self._kept:  # the user's own object, which may count its calls or gather statistics
                attributes[name] = regions.enter_context(isolated_copy(attributes[name], _own)).module
            for device_type, dtype in self.autocast.items():
                regions.enter_context(torch.autocast(device_type, dtype))
            for node in self.fx.nodes:
                if node.op != "placeholder":
                    known[node] = run_node(node, known, attributes)
                if watch and effects.is_call(node):
                    watch(node, known[node])
        return [known[node] for node in self.outputs]


def _own(tensor: torch.Tensor) -> torch.Tensor:
    twin = tensor.detach().clone()
    return nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin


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
