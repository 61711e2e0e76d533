"""Writes steps out as an fx graph."""

from __future__ import annotations

import re
from typing import Any

from torch import fx

from fxfusion.editor.nodes import Step, map_leaves
from fxfusion.editor.proxies import OUT_OF_PLACE
from fxfusion.editor.runtime import address_of, call_in_mode
from fxfusion.errors import EditError
from fxfusion.support.safe_code import SafeGraph

_OPS = {
    "input": "placeholder",
    "attribute": "get_attr",
    "layer": "call_module",
    "function": "call_function",
    "method": "call_method",
    "output": "output",
}


def emit(steps: list[Step]) -> tuple[fx.Graph, dict[str, Step]]:
    """The graph, and the step behind each node name."""
    graph = SafeGraph()
    values: dict[Step, Any] = {}
    origins: dict[str, Step] = {}

    def emitted(value: Any) -> Any:
        return map_leaves(value, lambda leaf: values[leaf] if isinstance(leaf, Step) else leaf)

    unchecked: list[Step] = []
    for step in steps:
        while unchecked and step.kind != "input":  # placeholders must come first
            origins |= _emit_guards(graph, source := unchecked.pop(0), values[source])
        unchecked += [step] if step.guards else []
        if step.kind == "subnet":
            values[step] = emitted(step.result)
        else:
            values[step] = _emit_step(graph, step, emitted(step.args), emitted(step.kwargs))
            origins[values[step].name] = step
    return graph, origins


def _emit_guards(graph: fx.Graph, step: Step, value: Any) -> dict[str, Step]:
    origins = {}
    for guard, expected in step.guards:
        check = Step("function", guard.__name__, guard, only_when_training=step.only_when_training)
        origins[_emit_step(graph, check, (step.name, value, expected), {}).name] = step
    return origins


def _emit_step(graph: fx.Graph, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
    op, target = _OPS[step.kind], step.target
    if target in OUT_OF_PLACE and not isinstance(args[0], fx.Node):  # `2 += x` is not Python
        target = OUT_OF_PLACE[target]
    if step.only_when_training is not None and step.kind != "attribute":
        condition = (graph.create_node("get_attr", "training"), step.only_when_training)
        op, target, args = "call_function", call_in_mode, (*condition, _callee(graph, step), *args)
    return graph.create_node(op, target, args, kwargs, name=re.sub(r"\W", "_", step.name, flags=re.ASCII))


def _callee(graph: fx.Graph, step: Step) -> fx.Node | str:
    if step.kind == "layer":
        return graph.create_node("get_attr", step.target)
    address = step.target if step.kind == "method" else address_of(step.target)
    if address is None:
        raise EditError(f"{step} runs in one mode only, so its function must be importable by name")
    return address
