"""What a pattern has bound, as hooks see it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import fx

from fxfusion.capturing.fusing import record_fused
from fxfusion.errors import did_you_mean
from fxfusion.ir.effects import nodes_in
from fxfusion.ir.literals import exact_key
from fxfusion.ir.value import Value
from fxfusion.patterns.forms import Repeats
from fxfusion.patterns.state import State
from fxfusion.patterns.tree import Pattern

if TYPE_CHECKING:
    from fxfusion.patterns.search import CompiledPattern


class Match:
    """One way in which a pattern binds. ``match[name]`` gives a parameter or a captured value."""

    def __init__(self, pattern: CompiledPattern, state: State, root: fx.Node) -> None:
        self.pattern = pattern
        self.state = state
        self.graph = state.graph
        self.root = root

    def _part(self, name: Any) -> Pattern | None:
        named = [self.pattern.parameters[name]] if name in self.pattern.parameters else None
        parts = named or self.pattern.captured.get(name, [name])
        return next((part for part in reversed(parts) if part in self.state.bound), None)

    def __getitem__(self, name: Any) -> Any:
        if (part := self._part(name)) is None:
            raise self._absence(name)
        return self._wrap(self.state.bound[part])

    def _wrap(self, bound: Any) -> Any:
        return [*map(self._wrap, bound)] if isinstance(bound, Repeats) else self.graph.wrap(bound)

    def _absence(self, name: Any) -> KeyError:
        known = [key for key in self.pattern.parameters | self.pattern.captured if isinstance(key, str)]
        if name in known:
            return KeyError(
                f"{name!r} is in an arm of pattern {self.pattern.name} that this match did not take. "
                f"Use match.get({name!r}), or ask {name!r} in match."
            )
        return KeyError(
            f"Pattern {self.pattern.name} binds {', '.join(known)}, not {name!r}.{did_you_mean(str(name), known)}"
        )

    def __contains__(self, name: Any) -> bool:
        return self._part(name) is not None

    def get(self, name: Any, default: Any = None) -> Any:
        """For a name that only some of the pass's patterns, or only some arms of one, have."""
        return self[name] if name in self else default  # noqa: SIM401

    @property
    def states(self) -> Sequence[State]:
        return [self.state]

    @property
    def shared_key(self) -> Hashable:
        """Equal for siblings."""
        return exact_key([self.state.bound.get(part, ...) for part in self.pattern.shared])

    @property
    def nodes(self) -> list[Value]:
        """The matched calls, in the order in which they run."""
        return [*map(self.graph.value, self._taken)]

    @cached_property
    def _taken(self) -> list[fx.Node]:
        return sorted({node for state in self.states for node in state.nodes})

    @property
    def inputs(self) -> list[Value]:
        """The values that the parameters bound, in the parameters' order, and then those left open."""
        bound = nodes_in([self._bound(part) for part in self.pattern.parameters.values()])
        opened = {node: None for state in self.states for node in state.marks.opened}
        if opened:
            known = {*bound, *self._taken}
            bound += [node for node in opened if node not in known]
        return [*map(self.graph.value, bound)]

    def _bound(self, parameter: Pattern) -> Any:
        return self.state.bound.get(parameter)

    @property
    def outputs(self) -> list[Value]:
        return [self.graph.value(state.bound[part]) for state in self.states for part in self.pattern.outputs]

    @property
    def effects(self) -> list[fx.Node]:
        """The matched calls whose writes or other effects the pattern names."""
        return nodes_in([state.bound.get(part) for state in self.states for part in self.pattern.effects])

    @property
    def written(self) -> dict[fx.Node, fx.Node]:
        """The last version of each operand that the pattern writes and does not return, and that operand."""
        return {
            state.bound[last]: state.bound[part]
            for state in self.states
            for part, last in self.pattern.written.items()
            if isinstance(state.bound.get(last), fx.Node) and part in state.bound
        }

    @property
    def replaced(self) -> list[Value]:
        """The matched calls, without those that outlive the match and what these are computed from."""
        outliving = {node for state in self.states for node in state.marks.outliving}
        if not outliving:
            return self.nodes
        taken, outputs = set(self._taken), {value.node for value in self.outputs}
        staying: set[fx.Node] = set()
        for node in reversed(self._taken):
            needed = node in outliving and not taken.issuperset(node.users)
            if node not in outputs and (needed or not staying.isdisjoint(node.users)):
                staying.add(node)
        return [self.graph.value(node) for node in self._taken if node not in staying]

    def fuse(self) -> Any:
        """In a replacement: one call that computes the outputs as the matched nodes do."""
        return record_fused(self.replaced, self.outputs)

    def __repr__(self) -> str:
        return f"Match({self.pattern.name}: {', '.join(value.name for value in self.nodes)})"


class SiblingsMatch(Match):
    """Matches that share the parameters that are not marked ``Each``. All else is a list, in graph order."""

    def __init__(self, siblings: Sequence[Match]) -> None:
        super().__init__(siblings[0].pattern, siblings[0].state, siblings[0].root)
        self.siblings = siblings

    def __getitem__(self, name: Any) -> Any:
        if name not in self:
            raise self._absence(name)
        if self.pattern.parameters.get(name) in self.pattern.shared:
            return self.siblings[0][name]
        return [sibling.get(name) for sibling in self.siblings]

    def __contains__(self, name: Any) -> bool:
        return any(name in sibling for sibling in self.siblings)

    @property
    def states(self) -> Sequence[State]:
        return [sibling.state for sibling in self.siblings]

    def _bound(self, parameter: Pattern) -> Any:
        states = [self.state] if parameter in self.pattern.shared else self.states
        return [state.bound.get(parameter) for state in states]
