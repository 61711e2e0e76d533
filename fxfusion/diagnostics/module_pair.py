"""A model and the module that was built from it, compared on one call at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from numbers import Number
from typing import Any

import torch
from torch import nn

from fxfusion.diagnostics.build_time import MustNotRun, watched
from fxfusion.diagnostics.checkpoint import Checkpoint
from fxfusion.diagnostics.noise import MARGIN, RUNS, Noise
from fxfusion.diagnostics.observation import (
    Call,
    Observation,
    labelled,
    leaves_in,
    observe,
    overlap_difference,
    stride_difference,
)
from fxfusion.support.comparison import difference, largest_error, tolerance_for
from fxfusion.support.errors import InputError, first_line
from fxfusion.support.module_copies import has_hooks


class NotTaken(Exception):
    """The model fails on these inputs, or the module refuses them with an InputError."""


class ModulePair:
    """The model itself is run, and not a copy, which could share a fault with the copy that was captured."""

    def __init__(self, model: nn.Module, module: nn.Module, tolerance: float, steps: int = 0) -> None:
        self._model, self._module = Checkpoint(model), Checkpoint(module)
        self._tolerance, self._steps = tolerance, steps
        # Watching would disturb an engine, and only a user's code can hide an op from the graph.
        self._around_module = watched if any(map(_runs_own_code, module.modules())) else nullcontext
        self._first: tuple[Observation, Observation] | None = None
        self.widened = 0.0  # the largest tolerance that rounding has excused
        self.random_results: dict[str, None] = {}  # those that could not be compared

    def difference(self, call: Call) -> str | None:
        """The first call also has its strides and its sharing of memory compared, and is made twice."""
        is_first = self._first is None
        try:
            expected = _observe(self._model, call, 2 if is_first else None, watched)
        except MustNotRun:
            raise
        except Exception as error:
            raise NotTaken(f"the model raises {type(error).__name__}: {first_line(error)}") from error
        try:
            actual = _observe(self._module, call, len(expected.outputs), self._around_module)
        except MustNotRun:
            raise
        except InputError as error:
            raise NotTaken(f"the module refuses them: {first_line(error)}") from error
        except Exception as error:
            return f"the module raises {type(error).__name__}: {first_line(error)}"
        if found := self._value_difference(call, expected, actual):
            return found
        if self._first is None:
            self._first = expected, actual
            return stride_difference(expected, actual) or overlap_difference(expected, actual)
        return None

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
            redrawn = _results(_observe(self._model, call, len(expected.outputs), _other_draws), list(state))
            random = [name for name in differing if difference(wanted[name], redrawn.get(name))]
            self.random_results |= dict.fromkeys(random)
            differing = {name: problem for name, problem in differing.items() if name not in random}
        noisy: dict[float, list[dict[str, Any]]] = {}
        for name, problem in differing.items():
            if not _are_alike(wanted[name], found.get(name)):
                return f"{name}: {problem}"
            # An argmax or a comparison turns a rounding error into another integer, but only now and then.
            is_exact = not tolerance_for(wanted[name].dtype)
            least = max(self._tolerance, MARGIN * torch.finfo().eps) if is_exact else 0.0
            if least not in noisy:
                noisy[least] = [_results(seen, list(state)) for seen in self._noisy(call, expected, least)]
            runs = [run[name] for run in noisy[least] if _are_alike(wanted[name], run.get(name))]
            if not self._is_rounding(wanted[name], found[name], runs):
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
                yield _observe(self._model, call, len(expected.outputs), partial(Noise, seed, least, True))

    def _is_rounding(self, wanted: torch.Tensor, found: torch.Tensor, runs: list[torch.Tensor]) -> bool:
        if not tolerance_for(wanted.dtype):
            flips = max((int((runs[0] != other).sum()) for other in runs[1:]), default=0)
            return int((wanted != found).sum()) <= MARGIN * flips
        errors = [largest_error(runs[0], other) for other in runs[1:]]
        share = MARGIN * max((error / scale for error, scale in errors if scale), default=0.0)
        if difference(wanted, found, self._tolerance + share):
            return False
        self.widened = max(self.widened, self._tolerance + share)
        return True


def _observe(checkpoint: Checkpoint, call: Call, calls: int | None, around: Any) -> Observation:
    """Leaves out what capture warns of: an encoder's padded positions, and changes to a list or dict of inputs."""

    @contextlib.contextmanager
    def as_captured() -> Iterator[None]:
        for part in checkpoint.module.modules():
            if isinstance(part, nn.TransformerEncoder):
                part.use_nested_tensor = False  # the checkpoint puts it back
        with around():
            yield

    seen = observe(checkpoint, call, calls, as_captured)
    return replace(seen, inputs=seen.passed)


def _runs_own_code(module: nn.Module) -> bool:
    return has_hooks(module) or type(module).__module__.partition(".")[0] not in ("torch", "fxfusion")


@contextlib.contextmanager
def _other_draws() -> Iterator[None]:
    torch.rand(1)
    if accelerator := torch.accelerator.is_available() and torch.accelerator.current_accelerator():
        torch.rand(1, device=accelerator)
    yield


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


def _are_alike(wanted: Any, found: Any) -> bool:
    return (
        torch.is_tensor(wanted)
        and torch.is_tensor(found)
        and (wanted.shape, wanted.dtype, wanted.device) == (found.shape, found.dtype, found.device)
    )
