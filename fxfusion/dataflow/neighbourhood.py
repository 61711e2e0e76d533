"""Matches a pattern at one node of an ordinary fx graph.

Only the nodes that the pattern can reach are read, afresh for each call, so no edit can leave a stale answer.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.effect_analysis import prune
from fxfusion.capturing.recorder import Recorder
from fxfusion.dataflow.reading import Reader, replaying, was_dispatched
from fxfusion.dataflow.tree import Call, Dominates
from fxfusion.errors import ConfigError
from fxfusion.ir import effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves, map_leaves
from fxfusion.ir.ops import op_name
from fxfusion.ir.value import Value
from fxfusion.patterns.outline import passes_through
from fxfusion.patterns.state import PatternMatcherConfig, State
from fxfusion.patterns.tree import Pattern
from fxfusion.shapes.recorded import recorded_val
from fxfusion.support.torch_internals import OpOverload


def matches_node(pattern: Pattern, node: fx.Node | Value) -> bool:
    if isinstance(node, Value):
        graph, subject = node.graph, node.node
    elif not isinstance(node, fx.Node):
        raise ConfigError(f"match takes a node of a graph, not {type(node).__name__}")
    elif node.op == "output" and isinstance(node.args[0], fx.Node):
        return False  # it stands for a tuple of results, where there is one
    else:
        graph, subject = _read_around(node, pattern)
    return any(True for _ in pattern.match(subject, State(graph, PatternMatcherConfig())))


def _read_around(node: fx.Node, pattern: Pattern) -> tuple[Graph, Any]:
    """Reads further upstream until the pattern cannot reach a stand-in with anything but a leaf."""
    height, ops, depth = _height(pattern, {}), pattern.root_ops(), 2
    while True:
        graph, subject = _read(node, depth)
        hopeless = ops and isinstance(subject, fx.Node) and op_name(subject) not in ops
        if hopeless or _distance_to_edge(subject) >= height:
            return graph, subject
        depth *= 2


def _height(pattern: Pattern, known: dict[Pattern, float]) -> float:
    """How many calls deep the pattern can look. Even a leaf may ask what a call's arguments are."""
    if pattern not in known:
        below = max((_height(child, known) for child in pattern.children()), default=1)
        known[pattern] = math.inf if isinstance(pattern, Dominates) else below + isinstance(pattern, Call)
    return known[pattern]


def _distance_to_edge(subject: Any) -> float:
    level, distance = effects.nodes_in(subject), 0
    seen = set(level)
    while level:
        further: list[fx.Node] = []
        for node in level:
            if node.meta.get("stands_in") == "unread":
                return distance
            fresh = [source for source in node.all_input_nodes if source not in seen]
            seen.update(fresh)
            (level if passes_through(node) else further).extend(fresh)
        level, distance = further, distance + 1
    return math.inf


def _upstream(node: fx.Node, depth: int) -> set[fx.Node]:
    """The nodes within ``depth`` steps, and the in-place calls that changed them before ``node`` ran."""
    found = level = {node}
    for _ in range(depth):
        level = {source for each in level for source in each.all_input_nodes} - found
        level |= {user for each in level for user in each.users if user < node and _writes_to(user, each)}
        found = found | level
    return found


def _writes_to(user: fx.Node, operand: fx.Node) -> bool:
    if not user.args or user.args[0] is not operand:
        return False
    if user.op == "call_module":
        owner = user.graph.owning_module
        return owner is not None and getattr(owner.get_submodule(str(user.target)), "inplace", False)
    name = user.target if isinstance(user.target, str) else getattr(user.target, "__name__", "")
    return name.partition(".")[0].endswith("_") or user.kwargs.get("inplace") is True


def _read(root: fx.Node, depth: int) -> tuple[Graph, Any]:
    """The graph of the nodes near ``root``, and what ``root`` became in it."""
    owner, near = root.graph.owning_module, _upstream(root, depth)
    graph = Graph(None, frozen=True)
    recorder = Recorder(graph, "model")
    calls = [node.target for node in near if effects.is_call(node)]
    low_level = all(isinstance(target, OpOverload) or target is operator.getitem for target in calls)
    reader = Reader(recorder, owner, low_level and owner is not None and was_dispatched(owner))
    results = reader.results

    def stand_in(node: fx.Node, why: str | None) -> Value:
        value = recorder.placeholder(str(node.target) if why is None else node.name, recorded_val(node))
        value.node.meta |= {"stands_in": why} if why else {}
        return value

    def look_up(node: Any) -> Any:
        if not isinstance(node, fx.Node):
            return node
        if node not in results:
            if node.op == "placeholder":
                results[node] = stand_in(node, None)
            elif node.op in ("get_attr", "call_module") and owner is None:
                results[node] = stand_in(node, "ownerless")
            elif effects.is_call(node) and node not in near:
                results[node] = stand_in(node, "unread")
            else:
                results[node] = replay(node)
        return results[node]

    def replay(node: fx.Node) -> Any:
        args, kwargs = map_leaves((node.args, node.kwargs), look_up)
        if node.op == "output":
            return args[0]
        recorder.name = node.name
        result = getattr(reader, node.op)(node, args, kwargs)
        passed_on = isinstance(result, Value) and any(result is arg for arg in args)
        return stand_in(node, "no-op") if passed_on and node is root else result

    with replaying(recorder):
        for node in sorted(near):
            look_up(node)
        subject = map_leaves(results[root], lambda x: x.node if isinstance(x, Value) else x)
        if root.op == "output":
            subject = map_leaves(results[root], recorder.unwrap)
        shared = [result for node, result in results.items() if node is root or not near >= node.users.keys()]
        recorder.finish([leaf for leaf in leaves(shared) if isinstance(leaf, Value)])
    prune(graph, everything=False)
    _copy_vals(graph, results)
    graph.sealed = True
    return graph, _whole_call(subject) if effects.is_call(root) else subject


def _copy_vals(graph: Graph, results: dict[fx.Node, Any]) -> None:
    for node in graph.calls("get_attr"):
        if torch.is_tensor(node.meta["attribute"]):
            node.meta["val"] = node.meta["attribute"]
    for node, result in results.items():
        if isinstance(result, Value) and (val := recorded_val(node)) is not None:
            result.node.meta.setdefault("val", val)


def _whole_call(subject: Any) -> Any:
    """A call with several results is recorded as the tuple of its items."""
    first = subject[0] if isinstance(subject, tuple) and subject else None
    if not isinstance(first, fx.Node):
        return subject
    return first.args[0] if first.target is operator.getitem else first
