"""What a match in progress has bound so far."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import fx

from fxfusion.errors import ConfigError

if TYPE_CHECKING:
    from fxfusion.ir.graph import Graph
    from fxfusion.patterns.tree import Pattern

# Each commutative op doubles the ways in which a pattern can bind, so the search at one root has bounds.
MAX_BINDINGS = 1024
MAX_CHOICES = 20_000


@dataclass(frozen=True)
class PatternMatcherConfig:
    """How strictly a pass's patterns match.

    ``match_attrs`` compares options such as ``dim`` and ``stride``. ``match_constants`` compares the numbers and
    constant tensors that stand where a tensor could. ``commutative`` tries both orders of ``a + b``. ``rtol``
    is the relative difference that two floating-point literals may have.
    """

    match_attrs: bool = True
    match_constants: bool = True
    commutative: bool = True
    rtol: float = 1e-6

    def __post_init__(self) -> None:
        if not isinstance(self.rtol, (int, float)) or not 0 <= self.rtol < 1:
            raise ConfigError(f"rtol must be a number from 0 up to 1, not {self.rtol!r}")


class Site(NamedTuple):
    """The argument that a pattern is being compared with."""

    node: fx.Node | None = None
    argument: str = ""


class Miss(NamedTuple):
    """Why one way of binding failed, and how many ops had matched by then."""

    progress: int
    node: fx.Node | None
    reason: str


class Marks(NamedTuple):
    """What few matches have, kept apart so that a state stays cheap to copy."""

    opened: tuple[fx.Node, ...] = ()  # the tensors in arguments that the pattern left open
    outliving: tuple[fx.Node, ...] = ()  # matched nodes that stay in the graph if others read them
    objections: tuple[str, ...] = ()  # reasons to refuse the match, should the rest of it bind


NO_MARKS = Marks()


class TooManyBindings(Exception):
    """The search at one root has reached its bound."""


class Effort:
    """Counts the choices that the search at one root goes back on."""

    __slots__ = ("choices",)

    def __init__(self) -> None:
        self.choices = 0

    def spend(self) -> None:
        self.choices += 1
        if self.choices > MAX_CHOICES:
            raise TooManyBindings(f"the search gave up here after {MAX_CHOICES:,} choices")


@dataclass(slots=True)
class State:
    """Never changed once made, so backtracking is just going back to an earlier state."""

    graph: Graph
    config: PatternMatcherConfig
    misses: list[Miss] | None = None  # collected only for explain
    bound: dict[Pattern, Any] = field(default_factory=dict)
    nodes: tuple[fx.Node, ...] = ()
    checks: tuple[Check, ...] = ()  # run once every parameter is bound
    marks: Marks = NO_MARKS
    effort: Effort = field(default_factory=Effort)

    def _with(self, bound: dict[Pattern, Any], nodes: Any, checks: Any, marks: Marks) -> State:
        return State(self.graph, self.config, self.misses, bound, nodes, checks, marks, self.effort)

    def binding(self, pattern: Pattern, subject: Any) -> State:
        return self._with(self.bound | {pattern: subject}, self.nodes, self.checks, self.marks)

    def taking(self, node: fx.Node) -> State:
        return self._with(self.bound, (*self.nodes, node), self.checks, self.marks)

    def checking(self, check: Check) -> State:
        return self._with(self.bound, self.nodes, (*self.checks, check), self.marks)

    def marking(self, **more: Iterable[Any]) -> State:
        added = {name: (*getattr(self.marks, name), *items) for name, items in more.items()}
        return self._with(self.bound, self.nodes, self.checks, self.marks._replace(**added))

    def miss(self, node: fx.Node | None, reason: Callable[[], str]) -> bool:
        """Notes a failure. The reason is worded only if someone is listening."""
        if self.misses is not None:
            self.misses.append(Miss(len(self.nodes), node, reason()))
        return False


Check = Callable[[State], bool]
