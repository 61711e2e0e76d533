"""Captures the graphs that torch.compile hands over, whose nodes carry fake tensors of its own."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.effect_analysis import seal
from fxfusion.capturing.inputs import Leaf
from fxfusion.capturing.interface import Argument
from fxfusion.capturing.interpreter import Interpreter
from fxfusion.capturing.model import Capturable, Captured
from fxfusion.capturing.recorder import Recorder
from fxfusion.capturing.regions import Autocast
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import SYMBOLIC, leaves
from fxfusion.ir.value import Value
from fxfusion.shapes.inference import ShapeInference
from fxfusion.shapes.symbols import example_value
from fxfusion.support.module_copies import TRACING_LOCK
from fxfusion.support.torch_internals import FakeTensor, pytree


def fake_of(node: fx.Node) -> Any:
    """What Dynamo, or AOTAutograd after it, has inferred for a node."""
    return node.meta.get("example_value", node.meta.get("val"))


def inference_of(graph: fx.Graph) -> ShapeInference:
    """Shape inference on the graph's own fake mode."""
    fakes = (leaf for node in graph.nodes for leaf in leaves(fake_of(node)) if isinstance(leaf, FakeTensor))
    return ShapeInference(next((fake.fake_mode for fake in fakes), None))


def add_input(recorder: Recorder, node: fx.Node) -> Any:
    """A placeholder for a node's result. Gives what the graph sees: a value, or a dynamic size."""
    assert recorder.graph.inference
    fake = fake_of(node)
    if isinstance(fake, torch.Tensor):
        return recorder.placeholder(node.name, recorder.graph.inference.fake(fake), "tensor")
    value = recorder.placeholder(node.name, fake if isinstance(fake, SYMBOLIC) else None)
    return fake if isinstance(fake, torch.SymInt) and fake.node.hint is not None else value


class CompiledInterpreter(Interpreter):
    """Takes from torch.compile what it knows and we cannot infer."""

    def step(self, node: fx.Node) -> None:
        fake = fake_of(node)
        if isinstance(fake, torch.SymFloat) and fake.node.expr.is_number:
            # With dynamic=True a Python float arrives in a tensor, even where a guard has fixed its value.
            self.results[node] = float(fake.node.expr)
            return
        super().step(node)
        result, inference = self.results[node], self.recorder.graph.inference
        if inference and isinstance(result, Value) and result.graph is self.recorder.graph:
            meta = result.node.meta
            if isinstance(fake, torch.SymFloat) and fake.node.hint is not None:
                meta["val"] = fake
            elif "val" not in meta and _is_backed(fake) and (val := inference.fake(fake)) is not None:
                meta["val"] = val


def _is_backed(fake: Any) -> bool:
    return torch.is_tensor(fake) and None not in map(example_value, fake.shape)


@dataclass
class CompiledGraph(Capturable):
    """A Dynamo graph. The result takes its inputs, but for the ``weights``, which are built in as constants."""

    module: fx.GraphModule
    examples: Sequence[Any]
    autocast: Autocast
    weights: Mapping[int, torch.Tensor] | None = None  # by position; None if nothing is frozen
    trains: bool = False

    def capture(self) -> Captured:
        weights = self.weights or {}
        recorder = Recorder(Graph(inference_of(self.module.graph), self.weights is not None), "model")
        recorder.graph.autocast = self.autocast
        placeholders = self.module.graph.find_nodes(op="placeholder")
        state = {placeholders[position].name.strip("_"): held for position, held in weights.items()}
        recorder.state = {id(held): (name, True) for name, held in state.items()}
        seen, found = {}, []
        for position, (node, example) in enumerate(zip(placeholders, self.examples)):
            if position not in weights:
                seen[position] = add_input(recorder, node)
                example = example.node.hint if isinstance(example, SYMBOLIC) else example
                val = recorder.graph.placeholders[-1].meta.get("val")
                found.append(Leaf(node.name, example, val=val, is_input=True))
        seen |= {position: recorder.wrap(recorder.tensor(held)) for position, held in weights.items()}
        with TRACING_LOCK, recorder.active():
            results = CompiledInterpreter(recorder, self.module).run([seen[i] for i in range(len(seen))])
            flat, spec = pytree.tree_flatten(results)
            recorder.finish(flat)
        seal(recorder.graph)
        arguments = [
            Argument(leaf.label, "POSITIONAL_OR_KEYWORD", inspect.Parameter.empty, pytree.treespec_leaf())
            for leaf in found
        ]
        captured = Captured(recorder.graph, arguments, found, spec, state, set(), training=False)
        captured.set_trains(self.trains)
        return captured
