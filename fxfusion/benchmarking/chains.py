"""Finds the runs of small torch ops that one kernel could compute."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass

from torch import fx

from fxfusion.benchmarking.stopwatch import Row
from fxfusion.ir.ops import op_name
from fxfusion.ir.traits import ops
from fxfusion.support.torch_internals import OpOverload


@dataclass(frozen=True)
class Chain:
    """Ops that feed each other, each of which makes its own pass over memory."""

    ops: tuple[str, ...]  # in the order in which they run, without views
    count: int  # how often the graph has this chain
    seconds: float  # of all of those
    source: str  # of the slowest op of the first


def unfused_chains(
    graph: fx.Graph, rows: Iterable[Row], flops: Mapping[fx.Node, int], views: Set[fx.Node]
) -> list[Chain]:
    """The dearest first."""
    row_of = {row.node: row for row in rows}
    alike: defaultdict[tuple[str, ...], list[list[Row]]] = defaultdict(list)
    for group in _groups(graph, flops, views):
        # A target may have made an op work in place, where a pass sees the pure one.
        names = tuple(_pure(op_name(node)) for node in group if node not in views)
        if len(names) > 1:
            alike[names].append([row_of[node.name] for node in group if node.name in row_of])
    chains = [
        Chain(
            names,
            len(found),
            sum(row.seconds for row in itertools.chain(*found)),
            max(found[0], key=lambda row: row.seconds).source,
        )
        for names, found in alike.items()
    ]
    return sorted(chains, key=lambda chain: -chain.seconds)


def _pure(name: str) -> str:
    return name if name.endswith("__") else name.removesuffix("_")


def _groups(graph: fx.Graph, flops: Mapping[fx.Node, int], views: Set[fx.Node]) -> list[list[fx.Node]]:
    """A value with several readers joins only those before the next product, or all layers would be one chain."""
    group_of: dict[fx.Node, list[fx.Node]] = {}
    recent: set[fx.Node] = set()
    for node in graph.nodes:
        is_op = isinstance(node.target, OpOverload) and op_name(node) not in ops.WEIGHTED_SUM
        if node not in views and not (is_op and flops.get(node) == 0):
            if node in flops:
                recent.clear()
            continue
        group = group_of[node] = [node]
        for source in node.all_input_nodes:
            other = group_of.get(source, group)
            if other is not group and (len(source.users) == 1 or source in recent):
                group, smaller = sorted((group, other), key=len, reverse=True)
                group += smaller
                group_of.update(dict.fromkeys(smaller, group))
        recent.add(node)
    in_order: defaultdict[int, list[fx.Node]] = defaultdict(list)
    for node, group in group_of.items():
        in_order[id(group)].append(node)
    return list(in_order.values())
