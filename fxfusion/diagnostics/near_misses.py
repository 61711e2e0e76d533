"""Finds the places where a pass's patterns almost match."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from torch import fx

from fxfusion.ir import aliasing, versions
from fxfusion.ir.graph import Graph
from fxfusion.ir.ops import op_name
from fxfusion.patterns.match import Match
from fxfusion.patterns.search import CompiledPattern
from fxfusion.patterns.state import Miss, PatternMatcherConfig, State, TooManyBindings
from fxfusion.patterns.tree import Pattern, show
from fxfusion.pipeline.passes import PatternFusionPass
from fxfusion.rewriting.records import Rejection, source_meta


@dataclass
class NearMiss(Rejection):
    """A place where the pass did not fire, and the first thing that stood in its way."""

    matched: int = 0  # how many ops of the pattern were found
    size: int = 0  # how many it has; 0 where all of it matched
    # By their names in the model's own graph.
    involved: frozenset[str] = field(default=frozenset(), repr=False)

    @property
    def nearness(self) -> tuple[float, int]:
        return self.matched / self.size if self.size else 2, self.matched


def original_names(node: fx.Node) -> set[str]:
    """The node's name, and the names of the model's nodes that it was made from."""
    origin = node.meta.get("origin")
    return {node.name, *(origin.nodes if origin else ())}


def near_misses(instance: PatternFusionPass, graph: Graph) -> list[NearMiss]:
    """For each node at which no pattern matches, the way of binding that got furthest."""
    best: dict[fx.Node, NearMiss] = {}
    matched: set[fx.Node] = set()
    alone: list[NearMiss] = []
    for compiled in instance.compiled_patterns:
        with compiled.looking_at(graph):
            attempts, found_whole = _attempts(compiled, graph, instance.config)
            matched.update(node for match in found_whole for node in match.state.nodes)
            alone += _without_siblings(found_whole, compiled) if compiled.has_siblings else ()
            for root, miss in attempts:
                found = _worded(root := versions.writer_of(root), miss, compiled.size)
                if root not in best or found.nearness > best[root].nearness:
                    best[root] = found
    return [found for root, found in best.items() if root not in matched] + alone


def _attempts(
    compiled: CompiledPattern, graph: Graph, config: PatternMatcherConfig
) -> tuple[list[tuple[fx.Node, Miss]], list[Match]]:
    """The furthest miss at each root that has no match, and the matches."""
    attempts, matches = list(_without_last_op(compiled, graph, config)), []
    for root in compiled.candidates(graph):
        misses: list[Miss] = []
        with suppress(TooManyBindings):  # the report has it as a refusal
            if match := next(compiled.matches(graph, root, config, misses), None):
                matches.append(match)
            elif misses:
                # A wrong argument of the right op is nearer than a wrong op.
                attempts.append(
                    (root, max(misses, key=lambda miss: (miss.progress, " with " in miss.reason)))
                )
    return attempts, matches


def _without_siblings(matches: list[Match], compiled: CompiledPattern) -> Iterator[NearMiss]:
    shared = ", ".join(map(str, compiled.shared))
    counts = Counter(match.shared_key for match in matches)
    for match in matches:
        if counts[match.shared_key] == 1:
            reason = "it has no sibling: nothing else matches" + (
                f" with the same {shared}" if shared else ""
            )
            yield _worded(match.root, Miss(compiled.size, None, reason), compiled.size)


def _without_last_op(
    compiled: CompiledPattern, graph: Graph, config: PatternMatcherConfig
) -> Iterator[tuple[fx.Node, Miss]]:
    """Matching starts at the pattern's last op, so it never comes to a place that lacks only that."""
    for last in (call for output in compiled.outputs for call in _first_calls(output)):
        wanted = last.root_ops() or ()
        for part in last.children():
            for node in (node for name in dict.fromkeys(part.root_ops() or ()) for node in graph.calls(name)):
                if any(op_name(user) in wanted for user in node.users):
                    continue
                with suppress(TooManyBindings):
                    if (state := next(part.match(node, State(graph, config)), None)) and state.nodes:
                        user = min(node.users, default=graph.output)
                        found = "the graph's output" if user.op == "output" else show(user)
                        reason = f"expected {last} after {show(node)}, found {found}"
                        miss = Miss(len(state.nodes), node if user.op == "output" else user, reason)
                        yield node, miss


def _first_calls(part: Pattern) -> list[Pattern]:
    """The calls at which a match of this part can be rooted."""
    if part.is_op:
        return [part]
    return [call for child in part.children() for call in _first_calls(child)] if part.root_ops() else []


def _worded(root: fx.Node, miss: Miss, size: int) -> NearMiss:
    node = versions.writer_of(miss.node or root)
    node = node.all_input_nodes[0] if aliasing.label(node) != node.name else node
    named = [source for source in node.all_input_nodes if f"({source.name})" in miss.reason]
    reason = miss.reason
    if made := next((each for each in (*named, node) if "made_by" in each.meta), None):
        reason += f"; an earlier pass, {made.meta['made_by'][0]}, made `{aliasing.label(made)}`"
    involved = frozenset(name for each in (root, node) for name in original_names(each))
    return NearMiss(node.name, source_meta(node), reason, min(miss.progress, size), size, involved)
