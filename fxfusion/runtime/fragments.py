"""Runs a few nodes of a graph on their own."""

from __future__ import annotations

import copy
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxfusion.ir.constants import constant_of
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import SYMBOLIC, leaves
from fxfusion.runtime.addresses import extent
from fxfusion.runtime.emit import Emitter
from fxfusion.runtime.module import OptimizedModule
from fxfusion.runtime.packing import pack_weights
from fxfusion.runtime.pickling import self_contained
from fxfusion.shapes.symbols import example_value, solve_linear


class Region(fx.GraphModule):
    """What an engine compiles. It is saved as our own modules are, where a GraphModule would be traced again."""

    def __reduce__(self) -> tuple[Any, ...]:
        read = [str(node.target) for node in self.graph.nodes if node.op in ("get_attr", "call_module")]
        attributes = {path: operator.attrgetter(path)(self) for path in read}
        return load_region, (self_contained(OptimizedModule(attributes, copy.deepcopy(self.graph))),)


def load_region(saved: OptimizedModule) -> Region:
    """Saved files refer to this function by its name."""
    return Region(saved, saved.graph)


def own_copy(constant: torch.Tensor) -> torch.Tensor:
    """An expanded one stays so."""
    return copy.deepcopy(constant) if 0 in constant.stride() else constant.clone()


def symbols_in(nodes: Sequence[fx.Node], with_shapes: bool = False) -> set[Any]:
    """The dynamic sizes that stand in the arguments of these calls, and if asked, in their operands' shapes."""
    given = leaves([(node.args, node.kwargs) for node in nodes])
    if with_shapes:
        vals = leaves([each.meta.get("val") for each in given if isinstance(each, fx.Node)])
        given += [size for val in vals if torch.is_tensor(val) for size in val.shape]
    return {symbol for leaf in given if isinstance(leaf, SYMBOLIC) for symbol in leaf.node.expr.free_symbols}


def size_sources(nodes: Sequence[fx.Node]) -> dict[Any, fx.Node]:
    """For each dynamic size that can be read off one of these tensors, the first such."""
    return {
        linear[0]: node
        for node in reversed(nodes)
        for size in getattr(node.meta.get("val"), "shape", ())
        if isinstance(size, SYMBOLIC) and (linear := solve_linear(size.node.expr))
    }


def fragment(
    graph: Graph,
    nodes: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
    example_sizes: bool,
    sources: Mapping[Any, fx.Node] | None = None,
    with_constants: bool = True,
) -> tuple[OptimizedModule, list[fx.Node]]:
    """A module for these nodes with their constants built in, and the nodes whose values it takes.

    Where none of its operands has a dynamic size that it needs, it takes that size's node in ``sources`` too.
    """
    inside = set(nodes)
    wanted = dict.fromkeys([*(source for node in nodes for source in node.all_input_nodes), *outputs])
    read = [node for node in wanted if node not in inside]
    constants = {
        node: known for node in read if with_constants and (known := constant_of(graph, node)) is not None
    }
    inputs = [node for node in read if node not in constants]
    for symbol, source in (sources or {}).items():
        inputs += [] if symbol in size_sources(inputs) else [source]
    emitter = Emitter(graph, example_sizes, is_lazy=True)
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
    count = extent(shape, strides)
    data = torch.rand(count, generator=generator) + 0.5 if val.is_floating_point() else torch.zeros(count)
    return data.to(val.device, val.dtype).as_strided(shape, strides)
