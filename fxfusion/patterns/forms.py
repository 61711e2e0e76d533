"""The nodes of the pattern tree for open calls, alternatives, repeats and conditions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from fxfusion.errors import Refused
from fxfusion.ir import effects
from fxfusion.ir.ops import OpType, op_name, ordered_arguments
from fxfusion.patterns.outline import Outline, fits, of_any, of_call, passes_through
from fxfusion.patterns.state import Check, Site, State
from fxfusion.patterns.tree import (
    NOWHERE,
    Pattern,
    Wrapper,
    match_all,
    operand_orders,
    place_of,
    show,
)
from fxfusion.support.reject import Reject
from fxfusion.support.torch_internals import GuardOnDataDependentSymNode, NewGuardError


def may_match(part: Pattern, subject: Any, state: State) -> bool:
    """Only explain wants to hear how far a part gets that cannot match."""
    return state.misses is not None or fits(subject, part.outline())


class Inner(Pattern):
    """Binds the very node that it describes, behind any ``contiguous`` or idle dropout."""

    def match(self, subject: Any, state: State, site: Site = NOWHERE) -> Iterator[State]:
        if site.node is not None and self not in state.bound and passes_through(subject):
            return self._match_behind(subject, state, site)
        return super().match(subject, state, site)

    def _match_behind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        yield from super().match(subject, state, site)
        while passes_through(subject):
            subject, state = subject.args[0], state.taking(subject)
            yield from super().match(subject, state, site)

    @staticmethod
    def exactly(part: Pattern, subject: Any, state: State, site: Site) -> Iterator[State]:
        """The ways in which ``part`` binds the subject itself, and not a node behind it."""
        for bound in part.match(subject, state, site):
            if not isinstance(subject, fx.Node) or bound.bound.get(part, subject) is subject:
                yield bound


class OpenCall(Inner):
    """A call to one of some ops, with patterns for its first arguments and for some by name."""

    is_op = True

    def __init__(
        self, title: str, kinds: Sequence[OpType], operands: Sequence[Pattern], keywords: dict[str, Pattern]
    ) -> None:
        self.title = title
        self.kinds: dict[str, list[OpType]] = {}
        for kind in kinds:
            self.kinds.setdefault(kind.name, []).append(kind)
        self.operands = operands
        self.keywords = keywords

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        name = op_name(subject) if isinstance(subject, fx.Node) else ""
        if not any(kind.accepts(subject) for kind in self.kinds.get(name, ())):
            state.miss(site.node, lambda: f"expected {self} as {place_of(site)}, found {show(subject)}")
            return
        found = ordered_arguments(subject)
        listed = dict(zip(found, self.operands)) | self.keywords
        if len(listed) != len(self.operands) + len(self.keywords) or not listed.keys() <= found.keys():
            state.miss(
                subject, lambda: f"the pattern's arguments do not fit {show(subject)}({', '.join(found)})"
            )
            return
        taken = state.taking(subject)
        for given in operand_orders(name, found, state) if listed else [found]:
            pairs = [(part, given[argument], Site(subject, argument)) for argument, part in listed.items()]
            for bound in match_all(pairs, taken):
                opened = effects.nodes_in([item for key, item in given.items() if key not in listed])
                yield bound.marking(opened=opened) if opened else bound

    def new_outline(self, depth: int) -> Outline | None:
        return of_call(self.kinds, (part.outline(depth - 1) for part in self.children()))

    def root_ops(self) -> Sequence[str] | None:
        return list(self.kinds)

    def children(self) -> Sequence[Pattern]:
        return [*self.operands, *self.keywords.values()]

    def __str__(self) -> str:
        return self.title


class Either(Inner):
    def __init__(self, *options: Pattern) -> None:
        self.options = options
        self.varies = not all(isinstance(unwrapped(arm), OpenCall) and _size(arm) == 1 for arm in options)
        self._arms: dict[str, list[Pattern]] = {}  # by the op that they can start with

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        state.effort.spend()
        for option in self.options if state.misses is not None else self._arms_for(subject):
            if may_match(option, subject, state):
                yield from self.exactly(option, subject, state, site)

    def _arms_for(self, subject: Any) -> Sequence[Pattern]:
        if not isinstance(subject, fx.Node) or passes_through(subject):
            return self.options
        if (name := op_name(subject)) not in self._arms:
            self._arms[name] = [x for x in self.options if (ops := x.outline()) is None or name in ops]
        return self._arms[name]

    def new_outline(self, depth: int) -> Outline | None:
        return of_any(option.outline(depth) for option in self.options)

    def root_ops(self) -> Sequence[str] | None:
        return _root_ops_of_any(self.options)

    def children(self) -> Sequence[Pattern]:
        return self.options

    def __str__(self) -> str:
        return " or ".join(map(str, self.options))


def unwrapped(part: Pattern) -> Pattern:
    """The part behind any conditions and marks."""
    while isinstance(part, Same):
        part = part.part
    return part


def _size(part: Pattern) -> int:
    return sum(each.is_op for each in part.walk())


def _root_ops_of_any(parts: Sequence[Pattern]) -> list[str] | None:
    each = [part.root_ops() for part in parts]
    return None if None in each else list({name: None for names in each for name in names or ()})


class Same(Inner, Wrapper):
    """What ``part`` matches, as one use of it."""

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        return self.exactly(self.part, subject, state, site)

    def new_outline(self, depth: int) -> Outline | None:
        return self.part.outline(depth)


class Outliving(Same):
    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        for bound in self.exactly(self.part, subject, state, site):
            yield bound.marking(outliving=effects.nodes_in(subject))


class Conditional(Same):
    """What ``part`` matches, if a user's function passes it."""

    def __init__(self, part: Pattern, test: Callable[[Any], Any]) -> None:
        super().__init__(part)
        self.test = test

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        verdict = None
        for bound in self.exactly(self.part, subject, state, site):
            verdict = self._verdict(subject, state) if verdict is None else verdict
            if verdict is False:
                node = subject if isinstance(subject, fx.Node) and effects.is_call(subject) else site.node
                bound.miss(node, partial(self._failure, subject))
                return
            yield bound if verdict is True else bound.marking(objections=[verdict])

    def _failure(self, subject: Any) -> str:
        test = getattr(self.test, "__name__", "<lambda>").replace("<lambda>", "its only_if")
        return f"{show(subject)} does not pass {test}"

    def _verdict(self, subject: Any, state: State) -> bool | str:
        try:
            answer = self.test(state.graph.wrap(subject))
            return answer.reason if isinstance(answer, Reject) else bool(answer)
        except Refused as refusal:
            return str(refusal)
        except (NewGuardError, GuardOnDataDependentSymNode) as error:
            assert state.graph.inference is not None
            return state.graph.inference.symbols.unproven(error)


class Link(Pattern):
    """The argument of a chain's step."""

    chain: Chain

    def new_outline(self, depth: int) -> Outline | None:
        return of_any(part.outline(depth) for part in self.chain.children())

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        if isinstance(subject, fx.Node):
            yield state

    def root_ops(self) -> Sequence[str] | None:
        return []

    def __str__(self) -> str:
        return "the chain so far"


class Repeats(tuple[Any, ...]):
    """What a part of a chain's step bound at each link, from the first link to the last."""


class Chain(Pattern):
    """``step`` again and again on ``start``. ``own`` are the parts of the step, which bind anew at each link."""

    varies = True

    def __init__(
        self, start: Pattern, link: Link, step: Pattern, own: set[Pattern], at_least: int, at_most: int
    ) -> None:
        self.start, self.link, self.step, self.own = start, link, step, own
        self.at_least, self.at_most = at_least, at_most
        link.chain = self

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        # Depth first with an explicit stack, because a chain can be longer than Python's recursion allows.
        stack = [(subject, state, site, self._links(subject, state, site), 0)]
        links: list[dict[Pattern, Any]] = []
        # Many paths can lead to one node. Unless they bind a parameter, what failed there once fails again.
        dead_ends: set[tuple[Any, int]] = set()
        count = 0
        while stack:
            end, reached, place, further, count_before = stack[-1]
            if len(links) < self.at_most and (found := next(further, None)):
                own, longer = found
                source = own[self.link]
                if (source, len(links) + 1) in dead_ends:
                    continue
                links.append(own)
                at = Site(next(node for node in reversed(longer.nodes) if node in source.users), "input")
                stack.append((source, longer, at, self._links(source, longer, at), count))
                continue
            if len(links) >= self.at_least:
                for whole in self.start.match(end, reached, place):
                    count += 1
                    yield self._with_repeats(whole, links)
            if links and count == count_before and len(reached.bound) == len(state.bound):
                dead_ends.add((end, len(links)))
            stack.pop()
            del links[len(stack) - 1 :]

    def _links(self, subject: Any, state: State, site: Site) -> Iterator[tuple[dict[Pattern, Any], State]]:
        for reached in self.step.match(subject, state, site) if may_match(self.step, subject, state) else ():
            own = {part: item for part, item in reached.bound.items() if part in self.own}
            if len(reached.nodes) == len(state.nodes) or self.link not in own:
                continue
            state.effort.spend()
            shared = {part: item for part, item in reached.bound.items() if part not in own}
            late = [partial(_check_link, check, own) for check in reached.checks[len(state.checks) :]]
            yield own, replace(reached, bound=shared, checks=(*state.checks, *late))

    def _with_repeats(self, state: State, links: list[dict[Pattern, Any]]) -> State:
        repeats = {part: Repeats(own[part] for own in reversed(links) if part in own) for part in self.own}
        return replace(state, bound=state.bound | {part: items for part, items in repeats.items() if items})

    def root_ops(self) -> Sequence[str] | None:
        return _root_ops_of_any([self.step] if self.at_least else [self.step, self.start])

    def children(self) -> Sequence[Pattern]:
        return [self.step, self.start]

    def new_outline(self, depth: int) -> Outline | None:
        return (self.step if self.at_least else self.link).outline(depth)

    def __str__(self) -> str:
        return f"a chain of {self.step}"


def _check_link(check: Check, own: dict[Pattern, Any], final: State) -> bool:
    return check(replace(final, bound=final.bound | own))
