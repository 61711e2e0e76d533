"""A region as plain data, which is what gets saved."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfusion.ir.graph import create_node
from fxfusion.ir.literals import SYMBOLIC, leaves
from fxfusion.ir.ops import parameters
from fxfusion.ir.provenance import source_line
from fxfusion.runtime.module import LazyModule, OptimizedModule
from fxfusion.shapes.symbols import example_value
from fxfusion.support.torch_internals import OpOverload


@dataclass(frozen=True)
class Type:
    """Sizes are ints or sympy expressions. Saved modules refer to this class by its name."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype


@dataclass
class Blueprint:
    """Saved modules refer to this class by its name. Its tables go by the names of the graph's nodes."""

    module: OptimizedModule  # takes the inputs and then the constants
    types: dict[str, Any]  # a Type, a list of them, or a size
    examples: dict[Any, int]  # the example's value for each symbol
    groups: dict[str, Any]  # equal for the calls of one match.fuse()
    sources: dict[str, str]  # the model's line. It holds a path, and so is not saved.
    threads: int = 2  # that the schedule is made for. It is right for any number.

    @staticmethod
    def of(region: fx.GraphModule) -> tuple[Blueprint, list[torch.Tensor]]:
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        read = region.graph.find_nodes(op="get_attr")
        for node in sorted(
            region.graph.nodes, key=lambda node: (node.op != "placeholder", node.op != "get_attr")
        ):
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            if isinstance(node.target, OpOverload):  # with the defaults that were left out
                args += tuple(each.default for each in parameters(node.target) if not each.keyword_only)[
                    len(args) :
                ]
            op, target = ("placeholder", node.name) if node.op == "get_attr" else (node.op, node.target)
            copies[node] = create_node(graph, op, target, args, kwargs, node.name)
        vals = {copy.name: node.meta["val"] for node, copy in copies.items() if "val" in node.meta}
        blueprint = Blueprint(
            LazyModule({}, graph),
            {name: described(val) for name, val in vals.items()},
            examples_in(leaves([*vals.values()])),
            {copy.name: node.meta["group"] for node, copy in copies.items() if "group" in node.meta},
            {copy.name: source_line(node) for node, copy in copies.items() if node.op == "call_function"},
            max(2, torch.get_num_threads()),
        )
        return blueprint, [operator.attrgetter(node.target)(region) for node in read]


def described(val: Any) -> Any:
    if isinstance(val, (tuple, list)):
        return [*map(described, val)]
    if isinstance(val, torch.Tensor):
        return Type(tuple(map(described, val.shape)), tuple(map(described, val.stride())), val.dtype)
    return val.node.expr if isinstance(val, SYMBOLIC) else val


def examples_in(vals: Sequence[Any]) -> dict[Any, int]:
    sizes = (size for val in vals for size in (val.shape if torch.is_tensor(val) else [val]))
    found: dict[Any, int] = {}
    formulas: dict[Any, Any] = {x.node.expr: x.node.shape_env for x in sizes if isinstance(x, SYMBOLIC)}
    for formula, env in formulas.items():
        for each in sorted(formula.free_symbols - found.keys(), key=operator.attrgetter("name")):
            found[each] = example_value(env.create_symintnode(each, hint=int(env.backed_var_to_val[each])))
    return found
