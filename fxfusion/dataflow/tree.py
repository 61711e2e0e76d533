"""The nodes that dataflow patterns add to the matcher's pattern tree."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from fxfusion.dataflow.composite import called_module
from fxfusion.ir import effects
from fxfusion.ir.ops import op_name, ordered_arguments
from fxfusion.patterns.forms import Inner
from fxfusion.patterns.outline import passes_through
from fxfusion.patterns.state import Site, State
from fxfusion.patterns.tree import Op, Pattern, Wrapper, show

Test = Callable[[State, Any], bool]


def _is_call(subject: Any) -> bool:
    return isinstance(subject, fx.Node) and effects.is_call(subject)


class Open(Pattern):
    """An argument that the pattern does not list."""

    remembers = False

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        yield state


OPEN = Open()


class Leaf(Pattern):
    """Binds whatever passes a test, and leaves it outside the match."""

    def __init__(self, text: str, test: Test, ops: Sequence[str] | None = None) -> None:
        self.text = text
        self.test = test
        self.ops = ops

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        if self.test(state, subject):
            yield state
        else:
            state.miss(site.node, lambda: f"expected {self}, found {show(subject)}")

    def root_ops(self) -> Sequence[str] | None:
        return self.ops

    def __str__(self) -> str:
        return self.text


class AnyCall(Inner):
    """A call to one op, whatever its arguments."""

    def __init__(self, name: str, accepts: Callable[[fx.Node], bool]) -> None:
        self.name = name
        self.accepts = accepts

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        if _is_call(subject) and op_name(subject) == self.name and self.accepts(subject):
            yield state.taking(subject)
        else:
            state.miss(site.node, lambda: f"expected {self}, found {show(subject)}")

    def root_ops(self) -> Sequence[str] | None:
        return [self.name]

    def __str__(self) -> str:
        return f"`{self.name}`"


class Call(Inner, Op):
    """A call that ``callee`` matches, with patterns for its first arguments and for some by name."""

    def __init__(
        self, callee: Pattern, operands: Sequence[Pattern] | None, keywords: dict[str, Pattern]
    ) -> None:
        super().__init__(str(callee), keywords)
        self.callee = callee
        self.operands = operands

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        if not _is_call(subject):
            state.miss(site.node, lambda: f"expected a call to {self}, found {show(subject)}")
            return
        # An op is no node, so one callee may serve several calls.
        if not any(True for _ in self.callee.match(subject, replace(state, bound={}))):
            return
        found = ordered_arguments(subject)
        listed = dict(zip(found, self.operands or ())) | self.expected
        wanted = len(self.operands or ()) + len(self.expected)
        if len(listed) != wanted or not listed.keys() <= found.keys() or self._has_more(found, listed):
            state.miss(subject, lambda: f"the pattern's arguments do not fit {show(subject)}")
            return
        call = Op(op_name(subject), dict.fromkeys(found, OPEN) | listed)
        yield from call.bind_arguments(subject, state.taking(subject))

    def _has_more(self, found: dict[str, Any], listed: dict[str, Pattern]) -> bool:
        """With no op named, the number of operands is all that tells a unary call from a binary one."""
        if self.operands is None or self.callee.root_ops() is not None:
            return False
        rest = effects.nodes_in([item for name, item in found.items() if name not in listed])
        return any(node.op != "get_attr" for node in rest)

    def root_ops(self) -> Sequence[str] | None:
        return self.callee.root_ops()

    def children(self) -> Sequence[Pattern]:
        return [*(self.operands or ()), *self.expected.values()]

    def __str__(self) -> str:
        return str(self.callee)


class Such(Inner, Wrapper):
    """What ``part`` matches, if it also passes a test."""

    def __init__(self, part: Pattern, condition: str, test: Test) -> None:
        super().__init__(part)
        self.condition = condition
        self.test = test

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        for bound in self.exactly(self.part, subject, state, site):
            if not self.test(bound, subject):
                bound.miss(subject if _is_call(subject) else site.node, lambda: f"expected {self}")
                return
            yield bound

    def __str__(self) -> str:
        return f"{self.part} with {self.condition}"


class Rooted(Wrapper):
    """A whole pattern. The node that it matches is part of the match even if only a wildcard bound it."""

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        for bound in self.part.match(subject, state, site):
            yield bound if subject in bound.nodes else bound.taking(subject)


class Dominates(Inner):
    """``child``, where one ``parent`` feeds it along paths of ``path`` nodes, and feeds nothing else."""

    def __init__(self, parent: Pattern, path: Pattern, child: Pattern) -> None:
        self.parent = parent
        self.path = path
        self.child = child
        self.steps = Open()  # the key under which a state keeps what each path node bound

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        if not _is_call(subject):
            state.miss(site.node, lambda: f"expected {self}, found {show(subject)}")
            return
        for below in self.exactly(self.child, subject, state, site):
            yield from self._regions(subject, below)

    def _regions(self, child: fx.Node, below: State) -> Iterator[State]:
        """Walks upstream, latest node first. Where the paths narrow to one node, it may be the parent."""
        inside = {child}
        listed = set(below.nodes)  # what the pattern spells out need not match the path as well
        frontier = self._sources(inside, inside)
        steps: list[dict[Pattern, Any]] = []
        while frontier:
            node = max(frontier)
            frontier.remove(node)
            if not all(user in inside for user in node.users):
                below.miss(node, lambda node=node: f"{show(node)} has a user outside the dominated paths")  # type: ignore[misc]
                return
            if not frontier:
                reached = replace(below, nodes=(*below.nodes, *sorted(inside))).binding(
                    self.steps, steps[::-1]
                )
                yield from self.parent.match(node, reached)
            step = next(self.path.match(node, replace(below, bound={}, nodes=())), None)
            if not _is_call(node) or (step is None and node not in listed and not passes_through(node)):
                return
            steps += [step.bound] if step else []
            taken = {node, *(step.nodes if step else ())}
            if any(user not in inside and user not in taken for each in taken for user in each.users):
                return
            inside |= taken
            frontier = (frontier - taken) | self._sources(taken, inside)

    @staticmethod
    def _sources(nodes: set[fx.Node], inside: set[fx.Node]) -> set[fx.Node]:
        read = {source for node in nodes for source in node.all_input_nodes}
        return {source for source in read - inside if source.op != "get_attr"}

    def root_ops(self) -> Sequence[str] | None:
        return self.child.root_ops()

    def children(self) -> Sequence[Pattern]:
        return [self.parent, self.child]

    def __str__(self) -> str:
        return f"{self.child} dominating {self.parent}"


def bindings(bound: dict[Pattern, Any]) -> Iterator[tuple[Pattern, Any]]:
    """Each pattern with each thing that it bound. A callee binds the submodule or the op that is called."""
    for part, subject in bound.items():
        if isinstance(part, Open):
            for step in subject:
                yield from bindings(step)
            continue
        yield part, subject
        if isinstance(part, Call):
            module = called_module(subject)
            yield part.callee, subject.target if module is None else module
