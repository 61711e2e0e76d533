"""The type of a whole graph, and a listing of a graph with the type of every value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfusion.ir.desc import TensorDesc, describe
from fxfusion.ir.literals import SYMBOLIC, map_leaves
from fxfusion.support.torch_internals import OpOverload, pytree


@dataclass(frozen=True, repr=False)
class GraphSignature:
    """``nested_inputs`` has an item for each argument, and ``nested_outputs`` is nested as the result is."""

    nested_inputs: tuple[Any, ...]
    nested_outputs: Any

    @classmethod
    def of(cls, inputs: Any, outputs: Any) -> GraphSignature:
        """From inferred values. A dynamic size that is not a tensor's stands as its expression."""

        def typed(val: Any) -> Any:
            if isinstance(val, torch.Tensor):
                return TensorDesc.of(val)
            return describe(val) if isinstance(val, SYMBOLIC) else val

        return cls(*pytree.tree_map(typed, (tuple(inputs), outputs)))

    @property
    def inputs(self) -> list[TensorDesc]:
        return _descs(self.nested_inputs)

    @property
    def outputs(self) -> list[TensorDesc]:
        return _descs(self.nested_outputs)

    def __hash__(self) -> int:
        return hash((frozenset(self.inputs), frozenset(self.outputs)))

    def __str__(self) -> str:
        return f"({', '.join(map(describe, self.nested_inputs))}) -> {describe(self.nested_outputs)}"

    def __repr__(self) -> str:
        return f"GraphSignature({self})"


def _descs(tree: Any) -> list[TensorDesc]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, TensorDesc)]


def format_graph(graph: fx.Graph) -> str:
    inputs = ", ".join(f"{node.name}: {_type(node)}" for node in graph.find_nodes(op="placeholder"))
    body = [
        f"    {node.name}: {_type(node)} = {_expression(node)}"
        for node in graph.nodes
        if node.op not in ("placeholder", "output")
    ]
    output = graph.output_node()
    result = describe(fx.map_arg(output.args[0], _type))
    return "\n".join([f"def forward({inputs}) -> {result}:", *body, f"    return {_text(output.args[0])}"])


def _type(node: fx.Node) -> str:
    return describe(node.meta["val"]) if "val" in node.meta else "?"


def _text(argument: Any) -> str:
    return repr(map_leaves(argument, lambda leaf: leaf))


def _expression(node: fx.Node) -> str:
    if node.op == "get_attr":
        return f"self.{node.target}"
    args = [*map(_text, node.args), *(f"{name}={_text(item)}" for name, item in node.kwargs.items())]
    if node.op == "call_method":
        callee = f"{args.pop(0)}.{node.target}"
    elif node.op == "call_module":
        callee = f"self.{node.target}"
    elif isinstance(node.target, OpOverload):
        callee = str(node.target)
    else:
        callee = getattr(node.target, "__name__", repr(node.target))
    return f"{callee}({', '.join(args)})"
