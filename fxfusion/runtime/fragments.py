"""Runs a few nodes of a graph on their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxfusion.ir.constants import constant_of
from fxfusion.ir.graph import Graph
from fxfusion.runtime.emit import Emitter
from fxfusion.runtime.module import OptimizedModule
from fxfusion.runtime.packing import pack_weights
from fxfusion.shapes.symbols import example_value


def fragment(
    graph: Graph, nodes: Sequence[fx.Node], outputs: Sequence[fx.Node], example_sizes: bool
) -> tuple[OptimizedModule, list[fx.Node]]:
    """A module for these nodes with their constants built in, and the nodes whose values it takes."""
    inside = set(nodes)
    wanted = dict.fromkeys([*(source for node in nodes for source in node.all_input_nodes), *outputs])
    read = [node for node in wanted if node not in inside]
    constants = {node: known for node in read if (known := constant_of(graph, node)) is not None}
    inputs = [node for node in read if node not in constants]
    emitter = Emitter(graph, example_sizes)
    emitter.run(inputs, ())
    for index, (node, known) in enumerate(constants.items()):
        emitter.attributes[f"constant_{index}"] = known
        emitter.emitted[node] = emitter.fx.get_attr(f"constant_{index}")
    emitter.run((), nodes)
    results = tuple(emitter.emitted[node] for node in outputs)
    pack_weights(emitter.fx, emitter.attributes)
    return emitter.module(results), inputs


def sample_like(val: Any, generator: torch.Generator) -> Any:
    """A real value with the example's sizes and strides. Integers are 0, which is a valid index."""
    if not isinstance(val, torch.Tensor):
        return example_value(val)
    shape, strides = ([example_value(size) for size in sizes] for sizes in (val.shape, val.stride()))
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) if all(shape) else 0
    data = torch.rand(extent, generator=generator) + 0.5 if val.is_floating_point() else torch.zeros(extent)
    return data.to(val.device, val.dtype).as_strided(shape, strides)
