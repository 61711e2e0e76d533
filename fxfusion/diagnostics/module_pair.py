"""A model and the module that was built from it, compared on one call at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from numbers import Number
from typing import Any

import torch
from torch import nn

from fxfusion.capturing.terms import Autograd
from fxfusion.diagnostics.build_time import MustNotRun, watched
from fxfusion.diagnostics.gradients import allowed_error, gradient_errors
from fxfusion.diagnostics.narrow_runs import NarrowRuns
from fxfusion.diagnostics.noise import MARGIN, RUNS, ExactOps, Noise
from fxfusion.diagnostics.observation import (
    Call,
    Observation,
    Subject,
    labelled,
    leaves_in,
    observe,
    observe_gradients,
    overlap_difference,
    stride_difference,
)
from fxfusion.diagnostics.twin import Twin
from fxfusion.errors import InputError, first_line
from fxfusion.support.comparison import are_alike, difference, largest_error, tolerance_for
from fxfusion.support.module_copies import has_hooks


class NotTaken(Exception):
    """The model fails on these inputs, or the module refuses them with an InputError."""


class ModulePair:
    """With ``thorough``, the first call is made twice, and has its strides and its sharing of memory compared.

    Otherwise the model is taken to magnify the error of a lossy rewrite as it would any other.
    """

    def __init__(
        self,
        model: Subject,
        module: Subject,
        tolerance: float,
        steps: int,
        thorough: bool,
        autograd: Autograd,
    ) -> None:
        self._observe = partial(observe, autograd=autograd)
        self._model, self._module = model, module
        self._tolerance, self._steps, self._thorough = tolerance, steps, thorough
        # Watching would disturb an engine, and only a user's code can hide an op from the graph.
        self._around_module = watched if runs_own_code(module.module) else nullcontext
        self._first: tuple[Observation, Observation] | None = None
        self.widened = 0.0  # the largest tolerance that rounding has excused
        self.random_results: dict[str, None] = {}  # those that could not be compared

    def difference(self, call: Call) -> str | None:
        is_first = self._thorough and self._first is None
        try:
            expected = self._observe(self._model, call, 2 if is_first else None, watched)
        except MustNotRun:
            raise
        except Exception as error:
            raise NotTaken(f"the model raises {type(error).__name__}: {first_line(error)}") from error
        try:
            actual = self._observe(self._module, call, len(expected.outputs), self._around_module)
        except MustNotRun:
            raise
        except InputError as error:
            raise NotTaken(f"the module refuses them: {first_line(error)}") from error
        except Exception as error:
            return f"the module raises {type(error).__name__}: {first_line(error)}"
        if found := self._value_difference(call, expected, actual):
            return found
        if is_first:
            self._first = expected, actual
            return stride_difference(expected, actual) or overlap_difference(expected, actual)
        return None

    def gradient_difference(self, call: Call) -> str | None:
        """Raises NotTaken if either side has no backward, which it says itself to whoever asks for one."""
        model, module = (Twin(side.module, alone=True) for side in (self._model, self._module))
        try:
            (expected, draws), (actual, other_draws) = (observe_gradients(x, call) for x in (model, module))
        except Exception as error:
            raise NotTaken(first_line(error)) from error
        wrong = {
            name: error
            for name, error in gradient_errors(expected, actual).items()
            if error > max(self._tolerance, allowed_error(expected[name].dtype))
        }
        if wrong and draws != other_draws:
            raise NotTaken("the module draws its random numbers in another way")
        # Noise of some rounding errors surely moves values across a kink, where the module may have moved one.
        least = max(self._tolerance, MARGIN**2 * torch.finfo().eps)
        for seed in range(RUNS) if wrong else ():
            with contextlib.suppress(Exception):  # noise can push a value out of an op's domain
                moved = gradient_errors(
                    expected, observe_gradients(model, call, partial(Noise, seed, least, True))[0]
                )
                wrong = {name: error for name, error in wrong.items() if error > MARGIN * moved[name]}
        return next(
            (f"the gradient of {name} is off by {wrong[name]:.3g} of its norm" for name in wrong), None
        )

    def overwritten(self) -> str | None:
        """How later calls have changed what the module returned from the first."""
        if self._first is None:
            return None
        expected, actual = (
            difference(_outputs(seen.outputs[0]), _outputs(seen.returned)) for seen in self._first
        )
        return None if expected else actual

    def _value_difference(self, call: Call, expected: Observation, actual: Observation) -> str | None:
        if (names := list(_outputs(actual.outputs[0]))) != (own := list(_outputs(expected.outputs[0]))):
            return f"the results are {', '.join(names)}, not {', '.join(own)}"
        state = self._shared_state(expected, actual)
        wanted, found = _results(expected, list(state)), _results(actual, list(state.values()), list(state))
        differing = {
            name: problem
            for name in wanted
            if (problem := difference(wanted[name], found.get(name), self._tolerance, self._steps))
        }
        if differing and expected.draws and actual.draws and expected.draws != actual.draws:
            redrawn = _results(self._observe(self._model, call, len(expected.outputs), seed=1), list(state))
            random = [name for name in differing if difference(wanted[name], redrawn.get(name))]
            self.random_results |= dict.fromkeys(random)
            differing = {name: problem for name, problem in differing.items() if name not in random}
        narrow = NarrowRuns(
            partial(self._observe, self._model, call, len(expected.outputs)),
            partial(_results, state=list(state)),
        )
        differing = {x: why for x, why in differing.items() if not narrow.excuses(x, wanted[x], found.get(x))}
        if not differing:
            return None
        exact = _results(self._observe(self._model, call, len(expected.outputs), ExactOps), list(state))
        noisy: dict[float, list[dict[str, Any]]] = {}
        for name, problem in differing.items():
            if not are_alike(wanted[name], found.get(name)):
                return f"{name}: {problem}"
            # An argmax or a comparison turns a rounding error into another integer, but only now and then.
            is_exact = not tolerance_for(wanted[name].dtype)
            least = self._tolerance if is_exact or not self._thorough else 0.0
            least = max(least, MARGIN * torch.finfo().eps) if is_exact else least
            if least not in noisy:
                noisy[least] = [_results(seen, list(state)) for seen in self._noisy(call, expected, least)]
            runs = [run[name] for run in noisy[least] if are_alike(wanted[name], run.get(name))]
            # The exact run takes eager's own path, which the noisy ones may leave.
            pairs = [(runs[0], other) for other in runs[1:]]
            pairs += [(wanted[name], exact[name])] if are_alike(wanted[name], exact.get(name)) else []
            if not self._is_rounding(wanted[name], found[name], pairs):
                return f"{name}: {problem}"
        return None

    def _shared_state(self, expected: Observation, actual: Observation) -> dict[str, str]:
        """The module's name for each parameter and buffer that either side has written to."""
        model = self._model.module
        names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
        return {
            name: other
            for name in names
            for other in (name.replace(".", "_"), name)
            if name in expected.state and other in actual.state
            if name in expected.changed or other in actual.changed
        }

    def _noisy(self, call: Call, expected: Observation, least: float) -> Iterator[Observation]:
        """The first run has no noise."""
        for seed in (None, *range(RUNS)):
            with contextlib.suppress(Exception):  # noise can push a value out of an op's domain
                yield self._observe(
                    self._model, call, len(expected.outputs), partial(Noise, seed, least, True)
                )

    def _is_rounding(
        self, wanted: torch.Tensor, found: torch.Tensor, pairs: list[tuple[torch.Tensor, torch.Tensor]]
    ) -> bool:
        """Only rounding sets the two of each pair apart."""
        if not tolerance_for(wanted.dtype):
            flips = max((int((one != other).sum()) for one, other in pairs), default=0)
            return int((wanted != found).sum()) <= MARGIN * flips
        errors = [largest_error(*pair) for pair in pairs]
        if errors and not any(scale for _, scale in errors):  # all terms cancel, and only rounding is left
            return found.isfinite().all() and largest_error(wanted, found)[0] <= MARGIN * max(errors)[0]  # type: ignore[return-value]
        share = MARGIN * max((error / scale for error, scale in errors if scale), default=0.0)
        if difference(wanted, found, self._tolerance + share):
            return False
        self.widened = max(self.widened, self._tolerance + share)
        return True


def runs_own_code(module: nn.Module) -> bool:
    return any(
        has_hooks(part) or type(part).__module__.partition(".")[0] not in ("torch", "fxfusion")
        for part in module.modules()
    )


def _outputs(nest: Any) -> dict[str, Any]:
    """An object that cannot be looked into is known by its class."""
    plain = torch.Tensor, Number, str, torch.dtype, torch.device
    leaves = leaves_in("output", nest)
    return {name: item if isinstance(item, plain) else type(item) for name, item in leaves.items()}


def _results(seen: Observation, state: list[str], titles: list[str] | None = None) -> dict[str, Any]:
    results = _outputs(seen.outputs[0])
    for later in seen.outputs[1:]:
        results |= {f"{name} of a second call": item for name, item in _outputs(later).items()}
    results |= {f"{name} after the call": tensor for name, tensor in labelled(seen.inputs).items()}
    return results | {
        f"{title} after the call": seen.state[name] for name, title in zip(state, titles or state)
    }
