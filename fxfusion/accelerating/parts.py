"""Decides for each call to a module: run a graph, build one, or run the module's Python around its parts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fxfusion.accelerating import gate
from fxfusion.accelerating.adapter.output_hooks import is_collecting_outputs
from fxfusion.accelerating.building import Builder
from fxfusion.accelerating.calls import Call, Convention
from fxfusion.accelerating.graphs import BuiltGraph
from fxfusion.accelerating.nests import Postponed, Unfit, WhollyEager
from fxfusion.accelerating.postponed import Noted, Notes
from fxfusion.accelerating.report import PartReport
from fxfusion.accelerating.shared import Shared
from fxfusion.accelerating.states import State, States
from fxfusion.ir.overlap import OverlapError
from fxfusion.runtime.frozen_gradients import without_backward
from fxfusion.support.torch_internals import (
    any_autocast_enabled,
    has_global_hooks,
    is_observed,
)

_NO_GRADIENTS = (
    "This result came from a graph of fxfusion.accelerate, which has no gradients for the weights. "
    "Call train() on the accelerated model first, or use the original model."
)


class Ready(NamedTuple):
    call: Call
    graph: BuiltGraph
    holds: Callable[[], bool]  # for a later call of the same form


class Part:
    def __init__(self, module: nn.Module, path: str, shared: Shared) -> None:
        self.module, self.path, self._shared = module, path, shared
        self.settings, self.budget = shared.settings, shared.runner.budget
        self.report = PartReport(type(module).__name__)
        self.title = f"{path} ({self.report.name})" if path else self.report.name
        self._states = States(module)
        self.builder = Builder(module, self.title, shared, self._states, self.report)
        self._convention = Convention(module)

    @property
    def graphs(self) -> list[BuiltGraph]:
        return [graph for state in self._states.known[:1] for each in state.graphs.values() for graph in each]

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
            graph = state.fitting(call)[0]
            takes_mask = not call.respelt.adds_mask or state.takes_ones.get((call.key, call.is_prompt))
            if graph and takes_mask and graph.probation is None and not graph.writes_inputs:
                return Ready(call, graph, partial(self._still_holds, state, state.graphs, call))
        return None

    def _still_holds(self, state: State, graphs: object, call: Call) -> bool:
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
                self.builder.keep_sample(call)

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
            self.builder.note_eager_run(call)
            try:
                with torch.set_grad_enabled(noted.has_gradients):
                    self.builder.prepare(self._state_for(call)[0], call)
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
        self._states.check_watchable()

    def _state_for(self, call: Call) -> tuple[State, list[torch.Tensor]]:
        """With the weights that the call would give gradients for."""
        states, refusals = self._states.known, self.builder.refusals
        refusal = refusals.get(call.key) if refusals else None
        if refusal and not (states and states[0].graphs.get(call.key)):
            raise Unfit(refusal)
        _check_wants_only_results(call)
        state = self._states.current()
        trainable = [x for x in state.watch.tensors if x.requires_grad] if torch.is_grad_enabled() else []
        if trainable and call.caches:
            raise WhollyEager("its cache needs gradients; torch.no_grad() avoids that")
        return state, trainable

    def _run(self, call: Call) -> tuple[BuiltGraph, Any]:
        (state, trainable), has_gradients = self._state_for(call), torch.is_grad_enabled()
        graph, inputs = state.fitting(call)
        if graph is not None and graph.probation is not None:
            with gate.alone():
                if not graph.stays_in_budget(call, inputs):
                    state.graphs[call.key] = [each for each in state.graphs[call.key] if each is not graph]
                    graph.report.report.notes.append(
                        "Its ranges did not suit a later call, so it was built again."
                    )
                    graph = None
        if graph is None:
            graph, inputs = self.builder.prepare(state, call)
        if call.respelt and call.respelt.adds_mask and not self._takes_ones(state, graph, call):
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

    def _takes_ones(self, state: State, graph: BuiltGraph, call: Call) -> bool:
        if (is_alike := state.takes_ones.get(key := (call.key, call.is_prompt))) is None:
            self._shared.wholly_eager = True
            try:
                is_alike = gate.run_eagerly(graph.takes_ones, self.module, call)
            except Exception:  # the call itself will say so, if it is not the mask that the model refuses
                is_alike = False
            finally:
                self._shared.wholly_eager = False
            state.takes_ones[key] = is_alike
        return is_alike


def _check_wants_only_results(call: Call) -> None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors):
        raise WhollyEager("an input needs a gradient; torch.no_grad() avoids that")
    if is_collecting_outputs():
        raise WhollyEager("the model around it collects hidden states or attentions")
