"""Decides for each call to a module: run a graph, build one, or run the module's Python around its parts."""

from __future__ import annotations

import logging
import threading
from collections.abc import Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from fxfusion.accelerating import gate
from fxfusion.accelerating.calls import Call, Convention
from fxfusion.accelerating.graphs import BuiltGraph, FailsInEager
from fxfusion.accelerating.masks import ones_mean_no_mask
from fxfusion.accelerating.nests import KeepsState, Unfit
from fxfusion.accelerating.report import PartReport
from fxfusion.accelerating.samples import Samples
from fxfusion.accelerating.sizes import Shapes
from fxfusion.accelerating.surroundings import Surroundings
from fxfusion.accelerating.watching import Readable, Watch, has_effects, is_collecting_outputs
from fxfusion.accelerating.wrapping import part_of
from fxfusion.driver.runner import PassRunner
from fxfusion.ir.overlap import OverlapError
from fxfusion.runtime.frozen_gradients import without_backward
from fxfusion.support.garbage_collection import release_memory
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
MANY_WEIGHTS = 1 << 22  # from here on, what a build leaves behind is worth a full collection
_NO_GRADIENTS = (
    "This result came from a graph of fxfusion.accelerate, which has no gradients for the weights. "
    "Call train() on the accelerated model first, or use the original model."
)


class WhollyEager(Unfit):
    """The call runs as in the original model. After any other Unfit, the modules inside get their turn."""


class Shared(threading.local):
    """What the parts of one model have in common, in each thread."""

    wholly_eager = False
    calibrating = False  # calls run eagerly, and each part keeps its inputs

    def __init__(self, settings: dict[str, Any], runner: PassRunner, progress: bool) -> None:
        self.settings, self.runner, self.progress = settings, runner, progress


@dataclass
class _State:
    """The graphs for one state of a module's attributes and weights, by the form of their calls."""

    watch: Watch
    structure: tuple[Any, ...]
    surroundings: Surroundings | None = None  # that its graphs were built in
    graphs: dict[Hashable, list[BuiltGraph]] = field(default_factory=dict)
    builds: int = 0
    need_no_mask: WeakSet[BuiltGraph] = field(default_factory=WeakSet)  # a mask of ones stands in for none

    def holds(self) -> bool:
        return self.watch.holds() and (self.surroundings is None or self.surroundings.holds())


@dataclass
class _History:
    """What is known of the calls of one form, in any state."""

    shapes: list[Shapes] = field(default_factory=list)  # of those that led to a build
    deferred: bool = False
    changed_state: bool = False
    samples: Samples = field(default_factory=Samples)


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
        if self._shared.wholly_eager:
            if self._shared.calibrating:
                self._keep_sample(args, kwargs)
            return type(self.module).forward(self.module, *args, **kwargs)
        try:
            call = self._take(args, kwargs)
            graph, flat = self._run(call)
        except Unfit as unfit:
            reason, wholly, suspect = str(unfit), isinstance(unfit, WhollyEager), None
        except FailsInEager as failure:
            reason, wholly, suspect = f"it fails apart from the model: {failure}", True, call.key
        else:
            graph.report.calls += 1
            return graph.outputs.deliver(call, flat)  # type: ignore[union-attr]
        # Outside the handlers, so that an error of the model's own stands alone.
        self._shared.wholly_eager = wholly
        try:
            result = gate.run_eagerly(type(self.module).forward, self.module, *args, **kwargs)
        finally:
            self._shared.wholly_eager = False
        self.report.eager[reason] += 1
        if suspect is not None:
            self._refusals[suspect] = reason
        return result

    def _keep_sample(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with suppress(Unfit):
            if not (call := Call(args, kwargs, self._convention)).caches:
                samples = self._histories.setdefault(call.key, _History()).samples
                samples.are_given = True
                samples.add(call.inputs)

    def _take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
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
        call = Call(args, kwargs, self._convention)
        if self._refusals and (refusal := self._refusals.get(call.key)):
            raise Unfit(refusal)
        if torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors):
            raise WhollyEager("an input needs a gradient; torch.no_grad() avoids that")
        if is_collecting_outputs():
            raise WhollyEager("the model around it collects hidden states or attentions")
        return call

    def _run(self, call: Call) -> tuple[BuiltGraph, Any]:
        states = self._states
        state = states[0] if states and states[0].holds() else self._find_state()
        has_gradients = torch.is_grad_enabled()
        trainable = [x for x in state.watch.tensors if x.requires_grad] if has_gradients else []
        if trainable and call.caches:
            raise WhollyEager("its cache needs gradients; torch.no_grad() avoids that")
        graph, inputs = self._fitting(state, call)
        if graph is not None and graph.probation is not None:
            with gate.alone():
                if not graph.stays_in_budget(call):
                    state.graphs[call.key] = [each for each in state.graphs[call.key] if each is not graph]
                    graph.report.report.notes.append(
                        "Its ranges did not suit a later call, so it was built again."
                    )
                    graph = None
        if graph is None:
            graph, inputs = self._prepare(state, call)
        if call.mask_is_added and graph not in state.need_no_mask:
            self._check_mask(call)
            state.need_no_mask.add(graph)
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

    def _check_mask(self, call: Call) -> None:
        self._shared.wholly_eager = True
        try:
            is_alike = gate.run_eagerly(ones_mean_no_mask, self.module, call.kwargs)
        except Exception:  # the call itself will say so, if it is not the mask that the model refuses
            is_alike = False
        finally:
            self._shared.wholly_eager = False
        if not is_alike:
            self._convention.adds_mask = False
            raise WhollyEager("no mask is not the same to it as a mask of ones")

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
                state.graphs, state.surroundings = {}, None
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
                if isinstance(unfit, KeepsState) and not history.changed_state:
                    history.changed_state = True
                    raise WhollyEager(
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
        if 1 in call.past_lengths:
            raise WhollyEager("its cache holds one token, and a longer one makes a better example")
        is_prompt = call.caches and not call.past_lengths
        if is_prompt and history.shapes and all(x.shape[-1:] == (1,) for x in call.tensors):
            raise WhollyEager("its prompt is one token, which is not worth a graph of its own")
        if is_prompt and not history.deferred:
            history.deferred = True
            raise WhollyEager("it is the first prompt, and the graph for the steps comes first")

    def _build(self, state: _State, call: Call, history: _History) -> BuiltGraph:
        shared = self._shared
        try:
            with (
                clock(f"fxfusion: optimising {self.title}", announce=True)
                if shared.progress
                else nullcontext()
            ):
                graph = BuiltGraph(self.module, call, history.shapes, shared.runner, history.samples)
        except Unfit:
            state.builds += 1
            raise
        finally:
            if sum(x.numel() for x in state.watch.tensors) > MANY_WEIGHTS:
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
