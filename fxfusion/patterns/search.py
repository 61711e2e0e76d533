"""Finds the matches of a compiled pattern in a graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from torch import fx

from fxfusion.ir import effects, versions
from fxfusion.ir.graph import Graph
from fxfusion.patterns.effects import written_by
from fxfusion.patterns.forms import Chain, Either, OpenCall, Same, unwrapped
from fxfusion.patterns.match import Match
from fxfusion.patterns.outline import fits
from fxfusion.patterns.state import MAX_BINDINGS, Check, Miss, PatternMatcherConfig, State, TooManyBindings
from fxfusion.patterns.tree import Op, Parameter, Pattern
from fxfusion.support.torch_internals import GuardOnDataDependentSymNode, NewGuardError


class Undecidable(Exception):
    """A part of the pattern cannot be evaluated on what was bound, so this binding fails."""


@dataclass
class CompiledPattern:
    name: str
    outputs: Sequence[Pattern]
    parameters: dict[Any, Pattern]  # the boundary inputs, in order
    captured: dict[Any, list[Pattern]] = field(default_factory=dict)  # several arms may use one name
    longest_first: bool = False  # otherwise alternatives come in the order in which they are written
    hidden: Sequence[Pattern] = ()  # the ends of its effects that lead to no output
    effects: Sequence[Pattern] = ()  # the calls that it names with their writes or other effects
    # Parameters, and their last versions if not returned.
    written: dict[Pattern, Pattern] = field(default_factory=dict)
    checks: tuple[Check, ...] = ()

    @property
    def ends(self) -> list[Pattern]:
        return [*self.outputs, *self.hidden]

    @cached_property
    def parts(self) -> list[Pattern]:
        return list({part: None for end in self.ends for part in end.walk()})

    @cached_property
    def size(self) -> int:
        return sum(part.is_op for part in self.parts)

    @cached_property
    def has_chain(self) -> bool:
        return any(isinstance(part, Chain) for part in self.parts)

    @cached_property
    def has_constants(self) -> bool:
        return any(isinstance(part, Parameter) and part.constant for part in self.parameters.values())

    @cached_property
    def shared(self) -> list[Pattern]:
        """The parameters that siblings have in common."""
        return [part for part in self.parameters.values() if not (isinstance(part, Parameter) and part.each)]

    @property
    def has_siblings(self) -> bool:
        return len(self.shared) < len(self.parameters)

    @cached_property
    def _search_order(self) -> list[Pattern]:
        return sorted(self.ends, key=lambda end: (_may_be_none(end), -len(end.walk())))

    @cached_property
    def _root_ops(self) -> Sequence[str] | None:
        return self._search_order[0].root_ops()

    def looking_at(self, graph: Graph) -> AbstractContextManager[None]:
        """Goes around all matching and rewriting."""
        return versions.shown(graph) if self.effects else nullcontext()

    def candidates(self, graph: Graph) -> list[fx.Node]:
        """The nodes at which a match can be rooted."""
        root, found = unwrapped(self._search_order[0]), _calls(self._root_ops, graph)
        # No op of an open call is a better root than another, so they come in the graph's order.
        unranked = isinstance(root, OpenCall) or (isinstance(root, Either) and not root.varies)
        return sorted(found) if unranked else found

    def is_ruled_out(self, graph: Graph) -> bool:
        """True if the graph lacks an op that every match has, so that no root is worth trying."""

        @cache
        def possible(part: Pattern) -> bool:
            if isinstance(part, Either):
                return any(map(possible, part.options))
            if isinstance(part, Chain):
                return possible(part.start) and (not part.at_least or possible(part.step))
            if type(part) in (Op, OpenCall):  # their subclasses also match other spellings, or nothing
                return any(map(graph.calls, part.root_ops() or ())) and all(map(possible, part.children()))
            return not isinstance(part, Same) or possible(part.part)

        return not all(map(possible, self.ends))

    def matches(
        self, graph: Graph, root: fx.Node, config: PatternMatcherConfig, misses: list[Miss] | None = None
    ) -> Iterator[Match]:
        """Every way to bind the pattern at this root. After the last that it tries, may raise TooManyBindings."""
        if misses is None and not fits(root, self._search_order[0].outline()):
            return iter(())
        found = self._bindings(graph, root, config, misses)
        return _longest_first(found) if self.longest_first else found

    def _bindings(
        self, graph: Graph, root: fx.Node, config: PatternMatcherConfig, misses: list[Miss] | None
    ) -> Iterator[Match]:
        first, *others = self._search_order
        count = 0
        for start in first.match(root, State(graph, config, misses, checks=self.checks)):
            for state in _match_others(others, start):
                if (count := count + 1) > MAX_BINDINGS:
                    raise TooManyBindings(f"the search gave up here after {MAX_BINDINGS:,} ways to bind")
                ends = {*self.outputs, *(end for end in self.hidden if not _is_none(end, state))}
                results = {state.bound.get(end) for end in ends}
                whole = len(results) == len(ends) and all(node in state.nodes for node in results)
                if whole and all(_holds(check, state, root) for check in state.checks):
                    yield Match(self, state, versions.writer_of(root))


def _may_be_none(end: Pattern) -> bool:
    return isinstance(part := written_by(end), Parameter) and "none" in (part.kinds or ())


def _is_none(end: Pattern, state: State) -> bool:
    """True for the write to an optional operand that the call was not given."""
    return (part := written_by(end)) is not None and state.bound.get(part, part) is None


def _longest_first(matches: Iterator[Match]) -> Iterator[Match]:
    found: list[Match] = []
    try:
        found.extend(matches)
    except TooManyBindings:
        yield from sorted(found, key=_rank)
        raise
    yield from sorted(found, key=_rank)


def _rank(match: Match) -> tuple[int, fx.Node]:
    """Of equally long matches the one that starts first, so that the order of ``a + b`` does not decide."""
    return -length(match), min(match.state.nodes)


def length(match: Match) -> int:
    return len(set(match.state.nodes))


def _holds(check: Any, state: State, root: fx.Node) -> bool:
    try:
        return check(state)
    except (Undecidable, NewGuardError, GuardOnDataDependentSymNode) as error:
        reason = str(error)
        return state.miss(root, lambda: reason)


def _calls(names: Sequence[str] | None, graph: Graph) -> list[fx.Node]:
    if names is None:
        return graph.calls(None)
    return [node for name in dict.fromkeys(names) for node in graph.calls(name)]


def _match_others(outputs: Sequence[Pattern], state: State) -> Iterator[State]:
    if not outputs:
        yield state
        return
    output, *rest = outputs
    if _is_none(output, state):
        yield from _match_others(rest, state)
        return
    found = False
    for node in _reachable(output, state):
        for extended in output.match(node, state):
            found = True
            yield from _match_others(rest, extended)
    if not found:
        state.miss(
            state.nodes[0] if state.nodes else None,
            lambda: f"found no {output} for the pattern's other result",
        )


def _reachable(output: Pattern, state: State) -> list[fx.Node]:
    """The nodes that a further output can bind: those as far downstream of a bound node as it is in the pattern."""
    if isinstance(bound := state.bound.get(output), fx.Node):
        return [bound]
    if not any(part.varies for part in output.walk()):
        level, depth = [output], 0
        while level:
            for part in level:
                if isinstance(anchor := state.bound.get(part), fx.Node):
                    # One more for a node that the pattern need not mention.
                    return _downstream({anchor}, depth + 1)
            level, depth = list({child: None for part in level for child in part.children()}), depth + 1
    elif anchors := {node for part in output.walk() if isinstance(node := state.bound.get(part), fx.Node)}:
        ops = sum(part.is_op for part in output.walk())
        links = max((part.at_most for part in output.walk() if isinstance(part, Chain)), default=1)
        return _downstream(anchors, ops * links + 1)
    return _calls(output.root_ops(), state.graph)


def _downstream(found: set[fx.Node], steps: int) -> list[fx.Node]:
    level = found
    while level and (steps := steps - 1) >= 0:
        level = {user for node in level for user in node.users if effects.is_call(user)} - found
        found = found | level
    return sorted(found)
