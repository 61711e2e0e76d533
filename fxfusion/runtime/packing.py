"""Weights in a kernel library's own format, which can be neither copied nor saved and so are packed again."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfusion.ir.literals import exact_key
from fxfusion.ir.ops import op_name

PACKING_OPS = frozenset(
    {
        "mkldnn::_reorder_convolution_weight",
        "mkldnn::_reorder_linear_weight",
        "mkl::_mkl_reorder_linear_weight",
    }
)


@dataclass
class Packing:
    """A plain weight, and the call that packs it."""

    op: str
    weight: torch.Tensor
    options: tuple[Any, ...]

    @property
    def function(self) -> Any:
        namespace, name = self.op.split("::")
        return getattr(getattr(torch.ops, namespace), name)

    def run(self) -> torch.Tensor:
        return self.function(self.weight.detach(), *self.options)


class PackedWeights(dict[str, torch.Tensor]):
    def __init__(self) -> None:
        super().__init__()
        self._recipes: dict[str, tuple[str, torch.Tensor | None, tuple[Any, ...]]] = {}

    def add(self, name: str, packing: Packing) -> None:
        self[name] = packing.run()
        # oneDNN can give the plain weight back. MKL cannot, and its kernel needs the plain one anyway.
        self._recipes[name] = (
            packing.op,
            packing.weight if packing.op.startswith("mkl::") else None,
            packing.options,
        )

    def recipe(self, name: str) -> Packing:
        op, weight, options = self._recipes[name]
        return Packing(op, self[name].to_dense() if weight is None else weight, options)


def pack_weights(graph: fx.Graph, attributes: dict[str, Any]) -> None:
    """Replaces each call that packs a weight with the packed weight."""
    done: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        weight = node.args[0] if node.op == "call_function" and op_name(node) in PACKING_OPS else None
        if not (isinstance(weight, fx.Node) and weight.op == "get_attr" and len(node.all_input_nodes) == 1):
            continue
        # A layer that is called on several sizes keeps the packing for the first, so its weight is held once.
        is_mkl = op_name(node).startswith("mkl::")
        key = node.target, weight, exact_key(node.args[1:] if is_mkl else node.args[4:5])
        if key not in done:
            name = f"packed_{weight.name}_{len(done)}"
            attributes[name] = Packing(op_name(node), attributes[str(weight.target)], node.args[1:])
            with graph.inserting_before(node):
                done[key] = graph.create_node("get_attr", name)
            done[key].meta = node.meta
        node.replace_all_uses_with(done[key])
        graph.erase_node(node)
        if not weight.users:
            del attributes[str(weight.target)]
            graph.erase_node(weight)
