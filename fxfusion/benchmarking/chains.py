"""Finds the runs of small torch ops that one kernel could compute."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass

from torch import fx

from fxfusion.benchmarking.chain_patterns import Recipe, is_left_out, pure_name, recipe_for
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
    pattern: str  # the source of a pass that fuses it


def unfused_chains(
    graph: fx.Graph, rows: Iterable[Row], flops: Mapping[fx.Node, int], views: Set[fx.Node]
) -> list[tuple[Chain, Recipe]]:
    """The dearest first."""
    row_of = {row.node: row for row in rows}
    links = views | set(filter(is_left_out, graph.nodes))
    alike: defaultdict[Recipe, list[list[fx.Node]]] = defaultdict(list)
    for group in _groups(graph, flops, links):
        if sum(node not in links for node in group) > 1:
            alike[recipe_for(group)].append(group)
    found = []
    for recipe, groups in alike.items():
        timed = [[row_of[node.name] for node in group if node.name in row_of] for group in groups]
        names = tuple(pure_name(node) for node in groups[0] if node not in links)
        seconds = sum(row.seconds for row in itertools.chain(*timed))
        found.append((names, len(groups), seconds, max(timed[0], key=lambda row: row.seconds).source, recipe))
    found.sort(key=lambda each: -each[2])
    return [
        (Chain(*each[:4], each[4].source(f"Chain{place}")), each[4]) for place, each in enumerate(found, 1)
    ]


def _groups(graph: fx.Graph, flops: Mapping[fx.Node, int], links: Set[fx.Node]) -> list[list[fx.Node]]:
    """Each has the ops that compute, and the views between them. The products cut the graph into stretches."""
    stretch, stretches = 0, {}
    for node in graph.nodes:
        stretch += node in flops and node not in links and not _is_small(node, flops)
        stretches[node] = stretch
    group_of: dict[fx.Node, list[fx.Node]] = {}
    for node in (node for node in graph.nodes if node not in links and _is_small(node, flops)):
        group = group_of[node] = [node]
        for operand in node.all_input_nodes:
            *between, source = _way_back(operand, links)
            other = group_of.get(source)
            if other is None or not _joins(other, source, node, links, stretches):
                continue
            more = [link for link in between if group_of.get(link) not in (group, other)]
            if other is not group:
                group, smaller = sorted((group, other), key=len, reverse=True)
                more += smaller
            group += more
            group_of.update(dict.fromkeys(more, group))
    return [sorted(set(group)) for group in {id(group): group for group in group_of.values()}.values()]


def _is_small(node: fx.Node, flops: Mapping[fx.Node, int]) -> bool:
    is_op = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    return is_op and op_name(node) not in ops.WEIGHTED_SUM and flops.get(node) == 0


def _way_back(node: fx.Node, links: Set[fx.Node]) -> list[fx.Node]:
    way = [node]
    while way[-1] in links and way[-1].all_input_nodes:
        way.append(way[-1].all_input_nodes[0])
    return way


def _readers(node: fx.Node, links: Set[fx.Node]) -> list[fx.Node]:
    return [reader for user in node.users for reader in (_readers(user, links) if user in links else [user])]


def _joins(
    group: list[fx.Node],
    source: fx.Node,
    reader: fx.Node,
    links: Set[fx.Node],
    stretches: Mapping[fx.Node, int],
) -> bool:
    if stretches[source] != stretches[reader]:  # then nothing else may lie between the two
        inside = {*group, reader}
        return all(inside.issuperset(_readers(node, links)) for node in group if node not in links)
    # A value that later layers read in the same way is a table that they share.
    later = [other for other in _readers(source, links) if stretches[other] > stretches[reader]]
    return len(later) < 2 and all(
        pure_name(other) != pure_name(reader) or pure_name(other) == "add" for other in later
    )
