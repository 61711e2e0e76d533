"""``match.fuse()``: some nodes of a graph as one call, which holds them as a graph of its own."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import fx

from fxfusion.capturing.bodies import symbols_in
from fxfusion.capturing.effect_analysis import pin_operands, prune
from fxfusion.capturing.recorder import replacement_in_progress
from fxfusion.ir import aliasing, effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves
from fxfusion.ir.meta import CACHED_KEYS
from fxfusion.ir.value import Value
from fxfusion.shapes.propagation import refresh_strides


def record_fused(members: Sequence[Value], outputs: Sequence[Value]) -> Any:
    """Gives one value for each output, and for each result of an output that has several."""
    recorder, host = replacement_in_progress("match.fuse()"), members[0].graph
    nodes = [value.node for value in members]
    inside = set(nodes)
    operands = list(
        {source: None for node in nodes for source in node.all_input_nodes if source not in inside}
    )
    sizes = symbols_in(host, leaves([(node.args, node.kwargs) for node in nodes]))
    body = _body(host, operands, sizes, nodes, [value.node for value in outputs])
    results = effects.operands(body.output)
    viewed = {root for result in results for root in aliasing.roots(result)}
    meta: dict[str, Any] = {
        "attribute": body,
        "fused": True,
        "bodies": [body],
        "kind": "tensor" if len(results) == 1 else "tensors",
        "views_of": [place for place, node in enumerate(body.placeholders) if node in viewed],
    }
    if all("val" in result.meta for result in results):
        vals = tuple(result.meta["val"] for result in results)
        meta["val"] = vals[0] if len(vals) == 1 else vals
    if body.barriers:
        meta["random"] = True
    args = (*(recorder.unwrap(host.value(node)) for node in operands), *sizes)
    call = recorder.graph.create("call_module", "fused", args, {}, meta)
    if len(results) == 1:
        return recorder.graph.value(call)
    return tuple(
        recorder.add("call_function", operator.getitem, (call, index), {}, {"kind": "tensor"})
        for index in range(len(results))
    )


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


def notes_on_fused(graph: Graph, why: Callable[[str], str | None] | None) -> list[str]:
    """``why`` gives the reason for which the group of that name is no kernel, if an engine was offered it."""
    groups = Counter(
        (
            node.meta["made_by"][0],
            (part is graph and why and why(node.name)) or "it lies in a branch, or the run stopped early",
        )
        for part in graph.with_bodies()
        for node in part.calls("fused")
    )
    return [
        f"{name} fused {count} of its matches. Each runs the same ops in one call: no kernel is generated, as {reason}."
        for (name, reason), count in groups.items()
    ]


def _body(
    host: Graph, operands: list[fx.Node], sizes: list[Any], nodes: list[fx.Node], outputs: list[fx.Node]
) -> Graph:
    body = Graph(host.inference, host.frozen, parent=host)
    copies: dict[fx.Node, fx.Node] = {}
    for node in operands:
        meta: dict[str, Any] = {key: node.meta[key] for key in ("val", "kind") if key in node.meta}
        copies[node] = body.create("placeholder", node.name, (), {}, meta)
    for size in sizes:
        body.create("placeholder", str(size), (), {}, {"val": size})
    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        meta = {key: item for key, item in node.meta.items() if key not in CACHED_KEYS}
        copies[node] = body.create(node.op, node.target, tuple(args), dict(kwargs), meta, node.name)
    results = [result for node in outputs for result in _results(body, node, copies[node])]
    body.create("output", "output", (tuple(results),), {}, {})
    prune(body, everything=False)
    # An earlier rewrite may have changed an operand's strides, which the nodes have not heard of yet.
    body.stale = set(body.placeholders)
    refresh_strides(body)
    pin_operands(body.output)
    body.find_writes()
    return body


def _results(body: Graph, original: fx.Node, copy: fx.Node) -> list[fx.Node]:
    vals = copy.meta.get("val")
    if not isinstance(vals, (tuple, list)) and copy.meta.get("kind") != "tensors":
        return [copy]
    read: list[Any] = [user.args[1] for user in original.users if user.target is operator.getitem]
    metas = [{"kind": "tensor"}] * (max(read, default=-1) + 1) if vals is None else [{"val": v} for v in vals]
    return [
        body.create("call_function", operator.getitem, (copy, i), {}, meta) for i, meta in enumerate(metas)
    ]
