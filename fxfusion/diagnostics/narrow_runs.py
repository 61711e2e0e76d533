"""The same judgement for whole models."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from fxfusion.diagnostics.narrow import Roundings, Wide, is_as_near, is_narrow, is_within_rounding
from fxfusion.diagnostics.observation import Observation
from fxfusion.support.comparison import are_alike, difference, distance, drift_for, gain_error

_FEW = 16  # values. The norm of so few is their largest one.


class NarrowRuns:
    """``run(around=)`` calls the model in a context. ``results`` names what is compared."""

    def __init__(
        self, run: Callable[..., Observation], results: Callable[[Observation], dict[str, Any]]
    ) -> None:
        self._run, self._results = run, results

    @cached_property
    def _narrowest(self) -> dict[str, torch.dtype | None]:
        roundings = Roundings()
        seen = self._run(around=lambda: roundings)
        seen.outputs = [seen.returned] * len(seen.outputs)  # and not their copies
        return {name: roundings.of(result) for name, result in self._results(seen).items()}

    @cached_property
    def _wide(self) -> dict[str, Any]:
        with contextlib.suppress(Exception):  # a kernel may insist on its dtypes
            return self._results(self._run(around=Wide))
        return {}

    def excuses(self, name: str, expected: Any, actual: Any) -> bool:
        narrowest = self._narrowest.get(name) if are_alike(expected, actual) else None
        return is_within_rounding(expected, actual, narrowest, lambda: self._wide.get(name))

    def drift_problem(self, name: str, expected: Any, actual: Any, tolerance: float | None) -> str | None:
        """For a result that is narrow, or was on its way, and is within some tolerance but off as a whole."""
        if not are_alike(expected, actual) or not expected.is_floating_point():
            return None
        if is_narrow(expected.dtype):
            moved = distance(expected, actual) if expected.numel() >= _FEW else 0.0
        elif (
            2 * expected.numel() >= _FEW
            and difference(expected, actual, tolerance)
            and self._narrowest.get(name)
        ):
            moved = gain_error(expected, actual)
        else:
            return None
        if not moved:
            return None
        allowed = max(tolerance or 0.0, drift_for(self._narrowest.get(name) or expected.dtype))
        slack = max(tolerance or 0.0, drift_for(expected.dtype) if expected.element_size() > 1 else 0.0)
        if (
            moved <= allowed
            or name not in self._wide
            or is_as_near(expected, actual, self._wide[name], slack)
        ):
            return None
        return f"the error is {moved:.3g} of the reference in the L2 norm, which a run in float32 does not explain"
