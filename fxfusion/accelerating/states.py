"""Keeps a part's graphs apart by the attributes and weights that they were built for."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fxfusion.accelerating import gate
from fxfusion.accelerating.adapter.output_hooks import has_effects
from fxfusion.accelerating.calls import Call
from fxfusion.accelerating.graphs import BuiltGraph
from fxfusion.accelerating.nests import Unfit, WhollyEager
from fxfusion.accelerating.surroundings import Surroundings
from fxfusion.accelerating.watching import Readable, Watch
from fxfusion.support.module_copies import TRACING_LOCK

MAX_STATES = 8  # of one part's attributes and weights


@dataclass
class State:
    """The graphs for one state of a module's attributes and weights, by the form of their calls."""

    watch: Watch
    structure: tuple[Any, ...]
    surroundings: Surroundings | None = None  # that its graphs were built in
    graphs: dict[Hashable, list[BuiltGraph]] = field(default_factory=dict)
    builds: int = 0
    # Whether a mask of ones stands in for none, by the form and by whether the call is a prompt.
    takes_ones: dict[Hashable, bool] = field(default_factory=dict)

    def holds(self) -> bool:
        return self.watch.holds() and (self.surroundings is None or self.surroundings.holds())

    def fitting(self, call: Call) -> tuple[BuiltGraph | None, Any]:
        """The first graph that takes the call, and its inputs."""
        for graph in self.graphs.get(call.key, ()):
            if (inputs := graph.admit(call)) is not None:
                return graph, inputs
        return None, None


class States:
    """Those that a module has had with its present weights."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.known: list[State] = []  # the current one first
        self._seen = 0
        self._given_up: Unfit | None = None
        self._hooks: tuple[dict[int, Any], str] = {}, ""

    def check_watchable(self) -> None:
        """Raises again what ``current`` has, for as long as that holds."""
        if self._given_up:
            raise type(self._given_up)(*self._given_up.args)
        if self._hooks[0] and has_effects(self._hooks[0]):
            raise Unfit(self._hooks[1])

    def current(self) -> State:
        known = self.known
        return known[0] if known and known[0].holds() else self._find()

    def _find(self) -> State:
        # A trace in any thread stands in for some of torch's functions meanwhile.
        with gate.between_builds(), TRACING_LOCK:
            if self.known and self.known[0].holds():
                return self.known[0]
            readable = Readable(self._module)
            if hooked := readable.hooked():
                self._hooks = hooked[1], f"a {type(hooked[0]).__name__} inside it has a hook"
                raise Unfit(self._hooks[1])
            if hidden := readable.hidden_state():
                self._give_up(Unfit(f"it can reach a {hidden}, whose state cannot be watched"))
            watch, structure = Watch(readable, readable.own_tensors()), readable.structure()
            alike = [s for s in self.known if s.watch.weights == watch.weights]
            state = next((each for each in alike if each.structure == structure), None)
            if state is None:
                if self._seen == MAX_STATES:
                    # The modules inside have the same weights, but perhaps not the attribute that changes.
                    kind, what = (Unfit, "attributes") if alike else (WhollyEager, "weights")
                    self._give_up(kind(f"its {what} have changed {MAX_STATES} times"))
                self._seen += 1
                state = State(watch, structure)
            elif state.surroundings is not None and not state.surroundings.holds():
                state.graphs, state.takes_ones, state.surroundings = {}, {}, None
            state.watch = watch
            self.known = [state, *(each for each in alike if each is not state)]
            return state

    def _give_up(self, why: Unfit) -> None:
        self._given_up, self.known = type(why)(*why.args), []
        raise why
