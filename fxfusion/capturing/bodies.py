"""The graphs inside torch.cond and inside no-grad and autocast regions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols

from fxfusion.capturing.binding import kind_of
from fxfusion.capturing.effect_analysis import seal
from fxfusion.capturing.recorder import Recorder
from fxfusion.capturing.regions import Autocast
from fxfusion.ir import effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import SYMBOLIC, leaves, map_leaves
from fxfusion.ir.regions import choose
from fxfusion.ir.value import Value


class Body:
    """A graph that is recorded on its own, with a placeholder for each operand."""

    def __init__(self, host: Recorder, operands: Sequence[Any], autocast: Autocast) -> None:
        self.host = host
        self.graph = Graph(host.graph.inference, host.graph.frozen, parent=host.graph)
        self.graph.autocast = autocast
        self.recorder = Recorder(self.graph, "model")
        self.recorder.state, self.recorder.source = host.state, host.source
        self.operands = list(operands)
        self.inputs = [self._input(operand) for operand in operands]
        self._inner = dict(zip(map(id, self.operands), self.inputs))
        self._outer = dict(zip(map(id, self.inputs), self.operands))
        # Neither an operand of shape [a * b] nor a rewrite that is yet to come says which sizes it will need.
        self.sizes = input_sizes(host.graph)
        for size in self.sizes:
            self.recorder.placeholder(str(size), size)

    def _input(self, operand: Any) -> Any:
        if not isinstance(operand, Value):
            self.recorder.placeholder("size", operand)
            return operand
        source = self.host.unwrap(operand)
        inner = self.recorder.placeholder(source.name, source.meta.get("val"), kind_of(source))
        if source.op in ("get_attr", "placeholder") and "fixed" in source.meta:
            inner.node.meta |= {"fixed": True, "outer": self.host.graph.value(source)}
        return inner

    def inner(self, item: Any) -> Any:
        """What stands for an operand inside the body. Anything else stays as it is."""
        return self._inner.get(id(item), item)

    def outer(self, value: Value) -> Value | None:
        """The operand that a value of the body stands for, if there is one."""
        return self._outer.get(id(value))

    def finish(self, outputs: list[Any]) -> None:
        self.recorder.finish(outputs)
        seal(self.graph)

    @property
    def is_functional(self) -> bool:
        """True if it writes nothing that can be observed, and reads no weight but through its operands."""
        held = [node for node in self.graph.calls("get_attr") if torch.is_tensor(node.meta["attribute"])]
        return all("fixed" in node.meta for node in held) and not any(
            effects.is_opaque(node) or effects.written_operands(node) for node in self.graph.barriers
        )


def input_sizes(graph: Graph) -> list[torch.SymInt]:
    """The dynamic sizes that the graph's inputs bring in."""
    vals = [node.meta.get("val") for node in graph.placeholders]
    return symbols_in(graph, leaves([list(val.shape) if torch.is_tensor(val) else val for val in vals]))


def symbols_in(graph: Graph, items: list[Any]) -> list[torch.SymInt]:
    """The dynamic sizes of the model's inputs that any of these items is computed from."""
    if graph.inference is None or not graph.inference.is_dynamic:
        return []
    env = graph.inference.symbols.env
    symbols = free_symbols([item for item in items if isinstance(item, SYMBOLIC)])
    return [
        env.create_symintnode(symbol, hint=int(env.backed_var_to_val[symbol]))  # type: ignore[misc]
        for symbol in sorted(symbols, key=str)
        if symbol in env.backed_var_to_val
    ]


def call_bodies(function: Any, settings: Sequence[Any], bodies: list[Body], count: int | None = None) -> Any:
    """Records the higher-order op that runs these bodies, which share their operands."""
    host, graphs = bodies[0].host, [body.graph for body in bodies]
    held = [host.graph.value(host.graph.attribute(graph, "body", False)) for graph in graphs]
    operands = (*bodies[0].operands, *bodies[0].sizes)
    args = (
        *settings,
        *held,
        *([operands] if function in (torch.ops.higher_order.cond, choose) else operands),
    )
    meta: dict[str, Any] = {"bodies": graphs, "kind": "tensors"}
    if barriers := [barrier for graph in graphs for barrier in graph.barriers]:
        meta["opaque" if any(map(effects.has_side_effect, barriers)) else "random"] = True
    results = host.add("call_function", function, map_leaves(args, host.unwrap), {}, meta)
    if isinstance(results, Value) and count is not None:
        return [host.call(operator.getitem, (results, index), {}) for index in range(count)]
    return results
