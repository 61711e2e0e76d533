"""Decides for each call to a module: run a graph, build one, or run the module's Python around its parts."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fxfusion.accelerating import gate
from fxfusion.accelerating.adapter.masks import ones_mean_no_mask
from fxfusion.accelerating.adapter.output_hooks import has_effects, is_collecting_outputs
from fxfusion.accelerating.calls import Call, Convention
from fxfusion.accelerating.graphs import BuiltGraph, FailsInEager, is_large
from fxfusion.accelerating.nests import KeepsState, Unfit
from fxfusion.accelerating.postponed import Noted, Notes
from fxfusion.accelerating.report import PartReport
from fxfusion.accelerating.samples import Samples
from fxfusion.accelerating.sizes import Hints, Shapes
from fxfusion.accelerating.surroundings import Surroundings
from fxfusion.accelerating.watching import Readable, Watch
from fxfusion.accelerating.wrapping import part_of
from fxfusion.driver.runner import PassRunner
from fxfusion.ir.overlap import OverlapError
from fxfusion.runtime.frozen_gradients import without_backward
from fxfusion.support.garbage_collection import release_memory, without_full_collections
from fxfusion.support.module_copies import TRACING_LOCK
from fxfusion.support.progress import clock
from fxfusion.support.torch_internals import (
    any_autocast_enabled,
    has_global_hooks,
    is_observed,
    without_dispatch_modes,
)

logger = logging.getLogger("fxfusion")

MAX_GRAPHS_OF_FORM = 4  # for calls that differ only in sizes and numbers
MAX_BUILDS = 12  # of one part in one state, failed ones included
MAX_STATES = 8  # of one part's attributes and weights
_NO_GRADIENTS = (
    "This result came from a graph of fxfusion.accelerate, which has no gradients for the weights. "
    "Call train() on the accelerated model first, or use the original model."
)


class WhollyEager(Unfit):
    """The call runs as in the original model. After any other Unfit, the modules inside get their turn."""


class Postponed(WhollyEager):
    """What can be built is built once the call has run."""


class Shared(threading.local):
    """What the parts of one model have in common, in each thread."""

    wholly_eager = False
    calibrating = False  # calls run eagerly, and each part keeps its inputs
    notes: Notes | None = None  # while a postponed call runs

    def __init__(self, settings: dict[str, Any], runner: PassRunner, progress: bool, dynamic: bool) -> None:
        self.settings, self.runner, self.progress, self.dynamic = settings, runner, progress, dynamic


@dataclass
class _State:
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


@dataclass
class _History:
    """What is known of the calls of one form, in any state."""

    shapes: list[Shapes] = field(default_factory=list)  # of those that led to a build
    has_run: bool = False  # eagerly, so that what only a first call does is done
    samples: Samples = field(default_factory=Samples)


class Ready(NamedTuple):
    call: Call
    graph: BuiltGraph
    holds: Callable[[], bool]  # for a later call of the same form


class Part:
    def __init__(self, module: nn.Module, path: str, shared: Shared) -> None:
        self.module, self.path, self._shared = module, path, shared
        self.settings, self.budget = shared.settings, shared.runner.budget
        self.report = PartReport(type(module).__name__)
        self._histories: dict[Hashable, _History] = {}
        self._refusals: dict[Hashable, str] = {}  # why calls of a form are never captured
        self._states: list[_State] = []  # the current one first
        self._states_seen = 0
        self._given_up: Unfit | None = None
        self._hooks: tuple[dict[int, Any], str] = {}, ""
        self._convention = Convention(module)

    @property
    def graphs(self) -> list[BuiltGraph]:
        return [graph for state in self._states[:1] for each in state.graphs.values() for graph in each]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shared = self._shared
        if shared.wholly_eager:
            return self._inside_eager_call(args, kwargs)
        try:
            call, graph, flat = self._answer(args, kwargs)
        except Unfit as unfit:
            reason, kind = str(unfit), type(unfit)
        else:
            graph.report.calls += 1
            return graph.outputs.deliver(call, flat)  # type: ignore[union-attr]
        # Outside the handlers, so that an error of the model's own stands alone.
        notes = Notes(self, self._calls(args, kwargs) or ()) if kind is Postponed else None
        shared.wholly_eager, shared.notes = issubclass(kind, WhollyEager), notes
        try:
            result = gate.run_eagerly(type(self.module).forward, self.module, *args, **kwargs)
        finally:
            shared.wholly_eager, shared.notes = False, None
        self.report.eager[reason] += 1
        if notes:
            self._catch_up(notes.outermost)
        return result

    def ready(self, kwargs: dict[str, Any]) -> Ready | None:
        """The graph that has nothing left to check on this call of a decoder, if there is one."""
        with suppress(Unfit):
            self._check_modes()
            call = next(self._convention.calls((), kwargs))
            if call.respelt is None or self._shared.wholly_eager or torch.is_grad_enabled():
                return None
            state = self._state_for(call)[0]
            graph = self._fitting(state, call)[0]
            takes_mask = not call.respelt.adds_mask or state.takes_ones.get((call.key, call.is_prompt))
            if graph and takes_mask and graph.probation is None and not graph.writes_inputs:
                return Ready(call, graph, partial(self._still_holds, state, state.graphs, call))
        return None

    def _still_holds(self, state: _State, graphs: object, call: Call) -> bool:
        try:
            self._check_modes()
        except Unfit:
            return False
        is_as_called = not torch.is_grad_enabled() and torch.get_default_dtype() is call.default_dtype
        # A state that has been found again has a new watch, and may have lost its graphs.
        return is_as_called and state.holds() and state.graphs is graphs

    def _inside_eager_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._shared.calibrating:
            self._keep_sample(args, kwargs)
        notes = self._shared.notes
        with notes.inside(self, self._calls(args, kwargs)) if notes else nullcontext():
            return type(self.module).forward(self.module, *args, **kwargs)

    def _keep_sample(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with suppress(Unfit):
            if not (call := next(self._convention.calls(args, kwargs))).caches:
                samples = self._histories.setdefault(call.key, _History()).samples
                samples.are_given = True
                samples.add(call.inputs)

    def _calls(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Call] | None:
        """The ways in which a graph might take the call. None if it would run wholly eagerly."""
        try:
            self._check_modes()
            calls = [*self._convention.calls(args, kwargs)]
            _check_wants_only_results(calls[0])
        except Unfit as unfit:
            return None if isinstance(unfit, WhollyEager) else []
        return calls

    def _catch_up(self, noted: Noted) -> None:
        """Builds what the same call would build if it came again."""
        for call in noted.calls:
            self._histories.setdefault(call.key, _History()).has_run = True
            try:
                with torch.set_grad_enabled(noted.has_gradients):
                    self._prepare(self._state_for(call)[0], call)
                return
            except WhollyEager:
                return
            except Unfit:
                continue
        for inner in noted.inner:
            inner.part._catch_up(inner)

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, BuiltGraph, Any]:
        self._check_modes()
        for call in self._convention.calls(args, kwargs):
            try:
                return call, *self._run(call)
            except Unfit as unfit:
                if call.respelt is None or isinstance(unfit, WhollyEager):
                    raise
        raise AssertionError("the last way is the caller's own")

    def _check_modes(self) -> None:
        if self.module.training:
            raise WhollyEager("it is in training mode")
        if any_autocast_enabled():
            raise WhollyEager("autocast is on")
        if is_observed() or has_global_hooks():
            raise WhollyEager("a tracer, a mode or a global hook is watching")
        if self._given_up:
            raise type(self._given_up)(*self._given_up.args)
        if self._hooks[0] and has_effects(self._hooks[0]):
            raise Unfit(self._hooks[1])

    def _state_for(self, call: Call) -> tuple[_State, list[torch.Tensor]]:
        """With the weights that the call would give gradients for."""
        states = self._states
        refusal = self._refusals.get(call.key) if self._refusals else None
        if refusal and not (states and states[0].graphs.get(call.key)):
            raise Unfit(refusal)
        _check_wants_only_results(call)
        state = states[0] if states and states[0].holds() else self._find_state()
        trainable = [x for x in state.watch.tensors if x.requires_grad] if torch.is_grad_enabled() else []
        if trainable and call.caches:
            raise WhollyEager("its cache needs gradients; torch.no_grad() avoids that")
        return state, trainable

    def _run(self, call: Call) -> tuple[BuiltGraph, Any]:
        (state, trainable), has_gradients = self._state_for(call), torch.is_grad_enabled()
        graph, inputs = self._fitting(state, call)
        if graph is not None and graph.probation is not None:
            with gate.alone():
                if not graph.stays_in_budget(call, inputs):
                    state.graphs[call.key] = [each for each in state.graphs[call.key] if each is not graph]
                    graph.report.report.notes.append(
                        "Its ranges did not suit a later call, so it was built again."
                    )
                    graph = None
        if graph is None:
            graph, inputs = self._prepare(state, call)
        if call.respelt and call.respelt.adds_mask and not self._takes_ones(state, call):
            raise Unfit("no mask is not the same to it as a mask of ones")
        try:
            if has_gradients:
                with torch.no_grad():
                    flat = graph.run(*inputs)
            else:
                flat = graph.run(*inputs)
        except Exception as error:
            if graph.writes_inputs and not isinstance(error, OverlapError):
                raise  # eager would make its writes again
            # The graph has had no effect. Eager gives the model's own error, or the answer.
            raise WhollyEager(f"its graph failed: {type(error).__name__}") from error
        if trainable:
            places = [
                i
                for i, x in enumerate(flat)
                if torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())
            ]
            flat = without_backward(flat, places, trainable, _NO_GRADIENTS)
        return graph, flat

    def _takes_ones(self, state: _State, call: Call) -> bool:
        if (is_alike := state.takes_ones.get(key := (call.key, call.is_prompt))) is None:
            self._shared.wholly_eager = True
            try:
                is_alike = gate.run_eagerly(ones_mean_no_mask, self.module, call.respelt)
            except Exception:  # the call itself will say so, if it is not the mask that the model refuses
                is_alike = False
            finally:
                self._shared.wholly_eager = False
            state.takes_ones[key] = is_alike
        return is_alike

    def _find_state(self) -> _State:
        # A trace in any thread stands in for some of torch's functions meanwhile.
        with gate.between_builds(), TRACING_LOCK:
            if self._states and self._states[0].holds():
                return self._states[0]
            readable = Readable(self.module)
            if hooked := readable.hooked():
                self._hooks = hooked[1], f"a {type(hooked[0]).__name__} inside it has a hook"
                raise Unfit(self._hooks[1])
            if hidden := readable.hidden_state():
                self._give_up(Unfit(f"it can reach a {hidden}, whose state cannot be watched"))
            watch, structure = Watch(readable, readable.own_tensors()), readable.structure()
            alike = [s for s in self._states if s.watch.weights == watch.weights]
            state = next((each for each in alike if each.structure == structure), None)
            if state is None:
                if self._states_seen == MAX_STATES:
                    # The modules inside have the same weights, but perhaps not the attribute that changes.
                    kind, what = (Unfit, "attributes") if alike else (WhollyEager, "weights")
                    self._give_up(kind(f"its {what} have changed {MAX_STATES} times"))
                self._states_seen += 1
                state = _State(watch, structure)
            elif state.surroundings is not None and not state.surroundings.holds():
                state.graphs, state.takes_ones, state.surroundings = {}, {}, None
            state.watch = watch
            self._states = [state, *(each for each in alike if each is not state)]
            return state

    def _give_up(self, why: Unfit) -> None:
        self._given_up, self._states = type(why)(*why.args), []
        raise why

    def _fitting(self, state: _State, call: Call) -> tuple[BuiltGraph | None, Any]:
        for graph in state.graphs.get(call.key, ()):
            if (inputs := graph.admit(call)) is not None:
                return graph, inputs
        return None, None

    def _prepare(self, state: _State, call: Call) -> tuple[BuiltGraph, Any]:
        if self._fitting(state, call)[0] is None:
            self._check_worth_building(state, call)
        with gate.alone(), without_dispatch_modes():  # such as own_draws, which is for real tensors
            history = self._histories.setdefault(call.key, _History())
            graph, inputs = self._fitting(state, call)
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
                self._refusals[call.key] = str(unfit)
                logger.info("%s stays eager: %s", self.title, unfit)
                raise
            return graph, graph.admit(call)

    def _check_worth_building(self, state: _State, call: Call) -> None:
        call.check_tensors()
        if state.builds >= MAX_BUILDS or (
            call.key not in self._histories and len(self._histories) > 4 * MAX_BUILDS
        ):
            raise WhollyEager("no graph fits the call, and it has had too many other kinds")
        if len(state.graphs.get(call.key, ())) >= MAX_GRAPHS_OF_FORM:
            raise Unfit(f"none of its {MAX_GRAPHS_OF_FORM} graphs fits the call's sizes and numbers")
        if call.key in self._refusals:
            raise Unfit(self._refusals[call.key])
        history = self._histories.setdefault(call.key, _History())
        if call.respelt:
            return
        if 1 in call.past_lengths:
            raise WhollyEager("its cache holds one token, and a longer one makes a better example")
        if call.is_prompt and history.shapes and all(x.shape[-1:] == (1,) for x in call.tensors):
            raise WhollyEager("its prompt is one token, which is not worth a graph of its own")

    def _build(self, state: _State, call: Call, history: _History) -> BuiltGraph:
        shared = self._shared
        was_refused = any(each.cache_forms == call.cache_forms for each in state.graphs.get(call.key, ()))
        hints = Hints(history.shapes, shared.dynamic, only_steps=was_refused)
        try:
            with (
                without_full_collections(),
                clock(f"fxfusion: optimising {self.title}", announce=True)
                if shared.progress
                else nullcontext(),
            ):
                graph = BuiltGraph(self.module, call, hints, shared.runner, history.samples)
        except Unfit as unfit:
            state.builds += not isinstance(unfit, FailsInEager)
            raise
        finally:
            if is_large(self.module):
                release_memory()
        if history.samples.are_given:
            self._drop_inner_samples()
        state.builds += 1
        history.shapes.append([x.shape for x in call.inputs])
        with TRACING_LOCK:
            state.surroundings = Surroundings(
                [*(state.surroundings.runs if state.surroundings else ()), call.reads]
            )
        state.graphs[call.key] = [*state.graphs.get(call.key, ()), graph]  # the most special first
        self.report.graphs.append(graph.report)
        logger.info(
            "A graph of %s:\n%s", self.title, graph.report.report, extra={"report": graph.report.report}
        )
        return graph

    def _drop_inner_samples(self) -> None:
        """The parts inside a graph get no calls, and their inputs are most of the model's activations."""
        for part in filter(None, map(part_of, self.module.modules())):
            for history in part._histories.values() if part is not self else ():
                history.samples = Samples()

    @property
    def title(self) -> str:
        return f"{self.path} ({self.report.name})" if self.path else self.report.name


def _check_wants_only_results(call: Call) -> None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors):
        raise WhollyEager("an input needs a gradient; torch.no_grad() avoids that")
    if is_collecting_outputs():
        raise WhollyEager("the model around it collects hidden states or attentions")
