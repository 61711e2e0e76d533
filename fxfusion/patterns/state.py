"""What a match in progress has bound so far."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import fx

from fxfusion.support.errors import ConfigError

if TYPE_CHECKING:
    from fxfusion.ir.graph import Graph
    from fxfusion.patterns.tree import Pattern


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


@dataclass(slots=True)
class State:
    """Never changed once made, so backtracking is just going back to an earlier state."""

    graph: Graph
    config: PatternMatcherConfig
    misses: list[Miss] | None = None  # collected only for explain
    bound: dict[Pattern, Any] = field(default_factory=dict)
    nodes: tuple[fx.Node, ...] = ()
    checks: tuple[Callable[[State], bool], ...] = ()  # run once every parameter is bound

    def binding(self, pattern: Pattern, subject: Any) -> State:
        return State(
            self.graph, self.config, self.misses, self.bound | {pattern: subject}, self.nodes, self.checks
        )

    def taking(self, node: fx.Node) -> State:
        return State(self.graph, self.config, self.misses, self.bound, (*self.nodes, node), self.checks)

    def checking(self, check: Callable[[State], bool]) -> State:
        return State(self.graph, self.config, self.misses, self.bound, self.nodes, (*self.checks, check))

    def miss(self, node: fx.Node | None, reason: Callable[[], str]) -> bool:
        """Notes a failure. The reason is worded only if someone is listening."""
        if self.misses is not None:
            self.misses.append(Miss(len(self.nodes), node, reason()))
        return False
