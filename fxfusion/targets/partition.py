"""Groups the calls that an engine takes into as few regions as there can be.

Torch and the engine take turns: torch has the even ones and the engine the odd ones. Each call runs in the first
turn of its side that is no earlier than what it must follow. So between any two regions lies a path through a call
that stays in torch, and the order in which the model made its calls does not matter.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Collection, Hashable

from torch import fx

from fxfusion.ir import aliasing, effects
from fxfusion.ir.graph import Graph


def gather_regions(graph: Graph, taken: Collection[fx.Node]) -> list[list[fx.Node]]:
    """Reorders the graph so that each region's calls stand together, and gives the regions in order."""
    turns = _earliest_turns(graph, taken)
    _delay_views(turns, taken)
    regions = defaultdict(list)
    for node in sorted(turns, key=turns.__getitem__):
        graph.output.prepend(node)
        if node in taken:
            regions[turns[node]].append(node)
    return list(regions.values())


def watched_buffers(graph: Graph) -> dict[fx.Node, set[Hashable]]:
    """For each node, the memory that it may point into and that is written, shared or read by position."""
    watched: dict[fx.Node, set[Hashable]] = {}
    for node in graph.fx.nodes:
        sources = effects.aliased_operands(node) if graph.pinned else []
        own = {aliasing.buffer_of(node)} if not sources or effects.is_opaque(node) else set()
        watched[node] = (own & graph.pinned).union(*map(watched.__getitem__, sources))
    return watched


def _earliest_turns(graph: Graph, taken: Collection[fx.Node]) -> dict[fx.Node, int]:
    watched, barriers = watched_buffers(graph), set(graph.barriers)
    turns: dict[fx.Node, int] = {}
    last_read: dict[Hashable, int] = defaultdict(int)
    last_write: dict[Hashable, int] = defaultdict(int)
    last_barrier = last_opaque = latest = 0
    for node in graph.calls(None):
        read = {buffer for operand in node.all_input_nodes for buffer in watched[operand]}
        written = {buffer for operand in effects.written_operands(node) for buffer in watched[operand]}
        turn = max(
            latest if effects.is_opaque(node) else last_opaque,
            last_barrier if node in barriers else 0,
            *(turns.get(operand, 0) for operand in node.all_input_nodes),
            *(last_write[buffer] for buffer in read),
            *(last_read[buffer] for buffer in written),
        )
        turns[node] = turn = turn + (turn % 2 != (node in taken))
        latest = max(latest, turn)
        last_barrier = turn if node in barriers else last_barrier
        last_opaque = turn if effects.is_opaque(node) else last_opaque
        last_read.update({buffer: max(last_read[buffer], turn) for buffer in read})
        last_write.update(dict.fromkeys(written, turn))
    return turns


def _delay_views(turns: dict[fx.Node, int], taken: Collection[fx.Node]) -> None:
    """A view that only later regions read joins the first of them. As a result it would have to be copied."""
    for node in reversed(turns):
        if node in taken and node.target is not operator.getitem and effects.aliased_operands(node):
            first_use = min((turns.get(user, math.inf) for user in node.users), default=math.inf)
            if first_use != math.inf and first_use % 2:
                turns[node] = int(first_use)
