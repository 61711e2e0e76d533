"""Weights in a kernel library's own format, which can be neither copied nor saved and so are packed again."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfusion.errors import ConfigError, first_line
from fxfusion.ir.literals import exact_key
from fxfusion.ir.ops import op_name
from fxfusion.runtime.sharing import shared
from fxfusion.support.torch_internals import is_copy_on_write


@dataclass(frozen=True)
class Packer:
    """What a target says about an op that takes a plain weight and options, and gives the packed weight."""

    unpack: Callable[[torch.Tensor], torch.Tensor] | None  # None if the plain weight has to be kept
    deciding: slice  # calls on one weight share a packing if these of their options are equal


PACKERS: dict[str, Packer] = {}  # by the name of the op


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

    @property
    def keeps_weight(self) -> bool:
        return PACKERS[self.op].unpack is None

    @property
    def form(self) -> Hashable:
        """Equal weights in the same form need only one packing."""
        return self.op, exact_key(self.options[PACKERS[self.op].deciding])

    def run(self) -> torch.Tensor:
        return shared(self.weight, self.form, self._pack)

    def _pack(self) -> torch.Tensor:
        weight = self.weight.detach()
        try:
            # Packing asks for write access, which would take the seal off a watched weight.
            return self.function(weight.clone() if is_copy_on_write(weight) else weight, *self.options)
        except (AttributeError, RuntimeError) as error:
            raise ConfigError(
                f"{self.op} cannot pack a {self.weight.dtype} weight on this machine: {first_line(error)}. "
                "Optimise the model again here."
            ) from error


class PackedWeights(dict[str, torch.Tensor]):
    def __init__(self) -> None:
        super().__init__()
        self._recipes: dict[str, tuple[str, Any, tuple[Any, ...]]] = {}

    def add(self, name: str, packing: Packing) -> None:
        self[name] = packing.run()
        self._recipes[name] = packing.op, packing.weight if packing.keeps_weight else None, packing.options

    def recipe(self, name: str) -> Packing:
        op, weight, options = self._recipes[name]
        unpack = PACKERS[op].unpack
        return Packing(op, unpack(self[name]) if unpack else weight, options)


def pack_weights(graph: fx.Graph, attributes: dict[str, Any]) -> None:
    """Replaces each call that packs a weight with the packed weight."""
    done: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        weight = node.args[0] if node.op == "call_function" and op_name(node) in PACKERS else None
        if not (isinstance(weight, fx.Node) and weight.op == "get_attr" and len(node.all_input_nodes) == 1):
            continue
        packing = Packing(op_name(node), attributes[str(weight.target)], node.args[1:])
        key = weight, packing.form
        if key not in done:
            name = f"packed_{weight.name}_{len(done)}"
            attributes[name] = packing
            with graph.inserting_before(node):
                done[key] = graph.create_node("get_attr", name)
            done[key].meta = node.meta
        node.replace_all_uses_with(done[key])
        graph.erase_node(node)
        if not weight.users:
            del attributes[str(weight.target)]
            graph.erase_node(weight)
