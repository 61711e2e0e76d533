"""Decides whether a call that no graph takes is worth a new one, and builds it."""

from __future__ import annotations

import logging
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fxfusion.accelerating import gate
from fxfusion.accelerating.calls import Call
from fxfusion.accelerating.graphs import BuiltGraph, FailsInEager, is_large
from fxfusion.accelerating.nests import KeepsState, Postponed, Unfit, WhollyEager
from fxfusion.accelerating.report import PartReport
from fxfusion.accelerating.samples import Samples
from fxfusion.accelerating.shared import Shared
from fxfusion.accelerating.sizes import Hints, Shapes
from fxfusion.accelerating.states import State, States
from fxfusion.accelerating.surroundings import Surroundings
from fxfusion.accelerating.wrapping import part_of
from fxfusion.support.deep_calls import calls_deeply
from fxfusion.support.garbage_collection import releasing_memory, without_full_collections
from fxfusion.support.module_copies import TRACING_LOCK
from fxfusion.support.progress import clock
from fxfusion.support.torch_internals import without_dispatch_modes

logger = logging.getLogger("fxfusion")

MAX_GRAPHS_OF_FORM = 4  # for calls that differ only in sizes and numbers
MAX_BUILDS = 12  # of one part in one state, failed ones included


@dataclass
class _History:
    """What is known of the calls of one form, in any state."""

    shapes: list[Shapes] = field(default_factory=list)  # of those that led to a build
    has_run: bool = False  # eagerly, so that what only a first call does is done
    samples: Samples = field(default_factory=Samples)


class Builder:
    """For one part."""

    def __init__(
        self, module: nn.Module, title: str, shared: Shared, states: States, report: PartReport
    ) -> None:
        self._module, self._title, self._shared = module, title, shared
        self._states, self._report = states, report
        self._histories: dict[Hashable, _History] = {}
        self.refusals: dict[Hashable, str] = {}  # why calls of a form are never captured

    def _history(self, call: Call) -> _History:
        return self._histories.setdefault(call.key, _History())

    def note_eager_run(self, call: Call) -> None:
        self._history(call).has_run = True

    def keep_sample(self, call: Call) -> None:
        samples = self._history(call).samples
        samples.are_given = True
        samples.add(call.inputs)

    def prepare(self, state: State, call: Call) -> tuple[BuiltGraph, Any]:
        """A graph for the call, and its inputs."""
        if state.fitting(call)[0] is None:
            self._check_worth_building(state, call)
        with gate.alone(), without_dispatch_modes():  # such as own_draws, which is for real tensors
            history = self._history(call)
            graph, inputs = state.fitting(call)
            if graph is not None:  # another thread has built it meanwhile
                return graph, inputs
            self._check_worth_building(state, call)
            try:
                graph = self._build(state, call, history)
            except Unfit as unfit:
                if isinstance(unfit, FailsInEager) and not history.has_run:
                    raise Postponed(*unfit.args) from None  # the call itself may fail, and a later one not
                if isinstance(unfit, KeepsState) and not history.has_run:
                    raise Postponed(
                        "its first call has an effect, such as a new attribute or a warning"
                    ) from None
                self.refusals[call.key] = str(unfit)
                logger.info("%s stays eager: %s", self._title, unfit)
                raise
            return graph, graph.admit(call)

    def _check_worth_building(self, state: State, call: Call) -> None:
        call.check_tensors()
        if state.builds >= MAX_BUILDS or (
            call.key not in self._histories and len(self._histories) > 4 * MAX_BUILDS
        ):
            raise WhollyEager("no graph fits the call, and it has had too many other kinds")
        if len(state.graphs.get(call.key, ())) >= MAX_GRAPHS_OF_FORM:
            raise Unfit(f"none of its {MAX_GRAPHS_OF_FORM} graphs fits the call's sizes and numbers")
        if call.key in self.refusals:
            raise Unfit(self.refusals[call.key])
        history = self._history(call)
        if call.respelt:
            return
        if 1 in call.past_lengths:
            raise WhollyEager("its cache holds one token, and a longer one makes a better example")
        if call.is_prompt and history.shapes and all(x.shape[-1:] == (1,) for x in call.tensors):
            raise WhollyEager("its prompt is one token, which is not worth a graph of its own")

    @calls_deeply
    def _build(self, state: State, call: Call, history: _History) -> BuiltGraph:
        shared = self._shared
        was_refused = any(each.cache_forms == call.cache_forms for each in state.graphs.get(call.key, ()))
        hints = Hints(history.shapes, shared.dynamic, only_steps=was_refused)
        try:
            with (
                without_full_collections(),
                releasing_memory(self._owner()) if is_large(self._module) else nullcontext(),
                clock(f"fxfusion: optimising {self._title}", announce=True)
                if shared.progress
                else nullcontext(),
            ):
                graph = BuiltGraph(self._module, call, hints, shared.runner, history.samples)
        except Unfit as unfit:
            state.builds += not isinstance(unfit, FailsInEager)
            raise
        if history.samples.are_given:
            self._drop_inner_samples()
        state.builds += 1
        history.shapes.append([x.shape for x in call.inputs])
        with TRACING_LOCK:
            state.surroundings = Surroundings(
                [*(state.surroundings.runs if state.surroundings else ()), call.reads]
            )
        state.graphs[call.key] = [*state.graphs.get(call.key, ()), graph]  # the most special first
        self._report.graphs.append(graph.report)
        logger.info(
            "A graph of %s:\n%s", self._title, graph.report.report, extra={"report": graph.report.report}
        )
        return graph

    def _owner(self) -> object:
        """For ``releasing_memory``: the same in all parts of a model, unless this one has dropped a graph."""
        held = sum(len(each) for state in self._states.known for each in state.graphs.values())
        return self._shared.identity if held == len(self._report.graphs) else object()

    def _drop_inner_samples(self) -> None:
        """The parts inside a graph get no calls, and their inputs are most of the model's activations."""
        for part in filter(None, map(part_of, self._module.modules())):
            for history in part.builder._histories.values() if part.builder is not self else ():
                history.samples = Samples()
