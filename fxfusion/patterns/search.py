"""Finds the matches of a compiled pattern in a graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import fx

from fxfusion.ir import effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import map_leaves
from fxfusion.ir.value import Value
from fxfusion.patterns.state import Miss, PatternMatcherConfig, State
from fxfusion.patterns.tree import Op, Pattern
from fxfusion.support.errors import did_you_mean
from fxfusion.support.torch_internals import GuardOnDataDependentSymNode, NewGuardError


class Undecidable(Exception):
    """A part of the pattern cannot be evaluated on what was bound, so this binding fails."""


@dataclass
class CompiledPattern:
    name: str
    outputs: Sequence[Pattern]
    parameters: dict[Any, Pattern]  # the boundary inputs, in order
    captured: dict[Any, Pattern] = field(default_factory=dict)

    @cached_property
    def size(self) -> int:
        return len({part for output in self.outputs for part in output.walk() if isinstance(part, Op)})

    @cached_property
    def _search_order(self) -> list[Pattern]:
        return sorted(self.outputs, key=lambda output: -len(output.walk()))

    def candidates(self, graph: Graph) -> list[fx.Node]:
        """The nodes at which a match can be rooted."""
        return _candidates(self._search_order[0], graph)

    def matches(
        self, graph: Graph, root: fx.Node, config: PatternMatcherConfig, misses: list[Miss] | None = None
    ) -> Iterator[Match]:
        """Every way to bind the pattern at this root."""
        first, *others = self._search_order
        for start in first.match(root, State(graph, config, misses)):
            for state in _match_others(others, start):
                distinct = len({state.bound[output] for output in self.outputs}) == len(set(self.outputs))
                if distinct and state.nodes and all(_holds(check, state, root) for check in state.checks):
                    yield Match(self, state, root)


def _holds(check: Any, state: State, root: fx.Node) -> bool:
    try:
        return check(state)
    except (Undecidable, NewGuardError, GuardOnDataDependentSymNode) as error:
        reason = str(error)
        return state.miss(root, lambda: reason)


def _candidates(pattern: Pattern, graph: Graph) -> list[fx.Node]:
    names = pattern.root_ops()
    return (
        graph.calls(None)
        if names is None
        else [node for name in dict.fromkeys(names) for node in graph.calls(name)]
    )


def _match_others(outputs: Sequence[Pattern], state: State) -> Iterator[State]:
    if not outputs:
        yield state
        return
    output, *rest = outputs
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
    level, depth = [output], 0
    while level:
        for part in level:
            if isinstance(anchor := state.bound.get(part), fx.Node):
                found = {anchor}
                for _ in range(depth + (depth > 0)):  # one more for a node that the pattern need not mention
                    found |= {user for node in found for user in node.users if effects.is_call(user)}
                return sorted(found)
        level, depth = list({child: None for part in level for child in part.children()}), depth + 1
    return _candidates(output, state.graph)


class Match:
    """One way in which a pattern binds. ``match[name]`` gives a parameter or a captured value."""

    def __init__(self, pattern: CompiledPattern, state: State, root: fx.Node) -> None:
        self.pattern = pattern
        self.state = state
        self.graph = state.graph
        self.root = root

    def __getitem__(self, name: Any) -> Any:
        part = self.pattern.parameters.get(name, self.pattern.captured.get(name, name))
        if part not in self.state.bound:
            known = [key for key in self.pattern.parameters | self.pattern.captured if isinstance(key, str)]
            raise KeyError(
                f"Pattern {self.pattern.name} binds {', '.join(known)}, not {name!r}.{did_you_mean(str(name), known)}"
            )
        return map_leaves(
            self.state.bound[part], lambda x: self.graph.value(x) if isinstance(x, fx.Node) else x
        )

    def __contains__(self, name: Any) -> bool:
        return self.pattern.parameters.get(name, self.pattern.captured.get(name, name)) in self.state.bound

    def get(self, name: Any, default: Any = None) -> Any:
        """For a name that only some of the pass's patterns have."""
        return self[name] if name in self else default  # noqa: SIM401

    @property
    def nodes(self) -> list[Value]:
        """The matched calls, in the order in which they run."""
        return [self.graph.value(node) for node in sorted(set(self.state.nodes))]

    @property
    def inputs(self) -> list[Value]:
        """The values that the parameters bound, in the parameters' order."""
        bound = [self.state.bound.get(part) for part in self.pattern.parameters.values()]
        return [self.graph.value(node) for node in effects.nodes_in(bound)]

    @property
    def outputs(self) -> list[Value]:
        return [self.graph.value(self.state.bound[output]) for output in self.pattern.outputs]

    def __repr__(self) -> str:
        return f"Match({self.pattern.name}: {', '.join(value.name for value in self.nodes)})"
