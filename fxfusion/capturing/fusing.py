"""``match.fuse()``: some nodes of a graph as one call, which holds them as a graph of its own."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import fx

from fxfusion.capturing.bodies import symbols_in
from fxfusion.capturing.effect_analysis import pin_operands, prune
from fxfusion.capturing.recorder import Recorder, replacement_in_progress
from fxfusion.errors import Refused
from fxfusion.ir import aliasing, effects, versions
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves
from fxfusion.ir.meta import CACHED_KEYS
from fxfusion.ir.value import Value
from fxfusion.shapes.propagation import refresh_strides


def record_fused(members: Sequence[Value], outputs: Sequence[Value]) -> Any:
    """Gives one value for each output, and for each result of an output that has several."""
    recorder, host = replacement_in_progress("match.fuse()"), members[0].graph
    if host.functional:
        raise Refused("the replacement holds a group, which Inductor's graph cannot: it fuses by itself")
    nodes = [value.node for value in members]
    inside = set(nodes)
    operands = list(
        {source: None for node in nodes for source in node.all_input_nodes if source not in inside}
    )
    sizes = symbols_in(host, leaves([(node.args, node.kwargs) for node in nodes]))
    body, results = copied_graph(host, operands, sizes, nodes, [value.node for value in outputs])
    passed_on = set_outputs([(body, results)])
    vals = tuple(result.meta.get("val") for result in effects.operands(body.output))
    meta = effects_of([body]) | {
        "attribute": body,
        "fused": True,
        "kind": "tensor" if len(vals) == 1 else "tensors",
    }
    if all(val is not None for val in vals):
        meta["val"] = vals[0] if len(vals) == 1 else vals
    args: tuple[Any, ...] = (*(recorder.unwrap(host.value(node)) for node in operands), *sizes)
    call = recorder.graph.create("call_module", "fused", args, {}, meta)
    given = call_results(
        recorder, call, len(results), {place: args[index] for place, index in passed_on.items()}
    )
    return given[0] if len(given) == 1 else tuple(given)


def effects_of(bodies: list[Graph], first_operand: int = 0) -> dict[str, Any]:
    """The meta of a call that runs one of these graphs."""

    def places(values_in: Callable[[Graph], list[fx.Node]]) -> list[int]:
        roots = {root for body in bodies for value in values_in(body) for root in aliasing.roots(value)}
        return sorted(
            {
                first_operand + i
                for body in bodies
                for i, node in enumerate(body.placeholders)
                if node in roots
            }
        )

    barriers = [node for body in bodies for node in body.barriers]
    meta: dict[str, Any] = {"bodies": bodies, "views_of": places(lambda body: effects.operands(body.output))}
    if written := places(lambda body: [x for node in body.barriers for x in effects.written_operands(node)]):
        meta["writes_to"] = written
    if any(map(effects.is_collective, barriers)):
        meta["ordered"] = True
    if any(map(effects.is_random, barriers)):
        meta["random"] = True
    return meta


def call_results(recorder: Recorder, call: fx.Node, count: int, passed_on: dict[int, fx.Node]) -> list[Value]:
    """``passed_on`` has the results that are operands, which the call has written and does not give."""
    recorder.show_writes(call)
    indices = itertools.count()
    return [
        recorder.graph.value(recorder.unwrap(recorder.graph.value(passed_on[place])))
        if place in passed_on
        else recorder.graph.value(call)
        if call.meta["kind"] == "tensor"
        else recorder.add("call_function", operator.getitem, (call, next(indices)), {}, {"kind": "tensor"})
        for place in range(count)
    ]


@contextmanager
def seeing_constants(fused: fx.Node) -> Iterator[None]:
    """Inside, an operand that is a constant is one in the group too. At other times a pass would fold it there."""
    host, body = Graph.owning(fused), fused.meta["attribute"]
    pairs = zip(body.placeholders, fused.args)
    known = {inner: outer for inner, outer in pairs if isinstance(outer, fx.Node) and "fixed" in outer.meta}
    added = [inner for inner in known if host and "fixed" not in inner.meta]
    for inner in added:
        inner.meta |= {"fixed": True, "outer": host.value(known[inner])}  # type: ignore[union-attr]
    try:
        yield
    finally:
        for inner in added:
            for key in (*CACHED_KEYS, "outer"):
                inner.meta.pop(key, None)


def notes_on_fused(graph: Graph, why: Callable[[str], str]) -> list[str]:
    """``why`` gives the reason for which the group of that name is no kernel."""
    groups = Counter(
        (node.meta.get("made_by", ["A pass"])[0], why(node.name))
        for part in graph.with_bodies()
        for node in part.calls("fused")
    )
    return [
        f"{name} fused {count} of its matches. Each runs the same ops in one call: no kernel is generated, as {reason}."
        for (name, reason), count in groups.items()
    ]


def copied_graph(
    host: Graph,
    operands: Sequence[fx.Node],
    sizes: list[Any],
    nodes: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
) -> tuple[Graph, list[fx.Node]]:
    """The nodes as a graph that has no output yet, and its results."""
    body = Graph(host.inference, host.frozen, parent=host)
    copies: dict[fx.Node, fx.Node] = {}
    for node in operands:
        meta: dict[str, Any] = {key: node.meta[key] for key in ("val", "kind") if key in node.meta}
        copies[node] = body.create("placeholder", node.name, (), {}, meta)
    for size in sizes:
        body.create("placeholder", str(size), (), {}, {"val": size})
    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        meta = {key: item for key, item in node.meta.items() if key not in (*CACHED_KEYS, "carried_over")}
        if versions.is_update(node) and "views_of" in meta:
            copies[node] = args[0]  # type: ignore[assignment]
        elif node.op == "get_attr":
            copies[node] = body.attribute(meta["attribute"], str(node.target), fixed=False)
        else:
            target = body.unique_name(str(node.target)) if node.op == "call_module" else node.target
            copies[node] = body.create(node.op, target, tuple(args), dict(kwargs), meta, node.name)
            if "operand_layouts" not in meta:
                pin_operands(copies[node])
    return body, [result for node in outputs for result in _results(body, node, copies[node])]


def set_outputs(sides: list[tuple[Graph, list[fx.Node]]]) -> dict[int, int]:
    """Finishes graphs that give alike results. One that is the same operand in all is left out: gives their places."""
    passed_on = {}
    for place, alike in enumerate(zip(*(results for _, results in sides))):
        firsts = [(body.placeholders, versions.oldest(result)) for (body, _), result in zip(sides, alike)]
        indices = {inputs.index(first) if first in inputs else None for inputs, first in firsts}
        if len(indices) == 1 and (index := indices.pop()) is not None:
            passed_on[place] = index
    for body, results in sides:
        body.create(
            "output", "output", (tuple(x for i, x in enumerate(results) if i not in passed_on),), {}, {}
        )
        prune(body, everything=False)
        body.find_writes()
        body.pinned = set(body.written)
        # An earlier rewrite may have changed an operand's strides, which the nodes have not heard of yet.
        body.stale = set(body.placeholders)
        refresh_strides(body)
        pin_operands(body.output)
    return passed_on


def _results(body: Graph, original: fx.Node, copy: fx.Node) -> list[fx.Node]:
    vals = copy.meta.get("val")
    if not isinstance(vals, (tuple, list)) and copy.meta.get("kind") != "tensors":
        return [copy]
    read: list[Any] = [user.args[1] for user in original.users if user.target is operator.getitem]
    metas = [{"kind": "tensor"}] * (max(read, default=-1) + 1) if vals is None else [{"val": v} for v in vals]
    return [
        body.create("call_function", operator.getitem, (copy, i), {}, meta) for i, meta in enumerate(metas)
    ]
