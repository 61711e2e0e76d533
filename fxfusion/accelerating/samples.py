"""The calls on which the error budget of an accelerated part is measured."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fxfusion.accelerating.calls import Call
from fxfusion.budget.error import HELD_OUT_MARGIN, Measure, Squares, error_of
from fxfusion.driver.runner import PassRunner

FIRST_CALLS = 8  # without calibration=, so many different ones are compared with eager


@dataclass
class Samples:
    """For the calls of one form."""

    inputs: list[list[torch.Tensor]] = field(default_factory=list)
    are_given: bool = False  # they come from calibration=

    def add(self, inputs: Sequence[torch.Tensor]) -> None:
        self.inputs.append([x.detach().clone() for x in inputs])

    def holds(self, inputs: Sequence[torch.Tensor]) -> bool:
        return any(all(map(torch.equal, inputs, each)) for each in self.inputs)

    def probation(self, examples: Sequence[torch.Tensor], runner: PassRunner) -> Probation | None:
        """For a graph that is about to be built."""
        if runner.budget is None or self.are_given or len(self.inputs) >= FIRST_CALLS:
            return None
        if not self.holds(examples):
            self.add(examples)
        return Probation(self, runner.budget.max_error)

    def runner_for(self, call: Call, runner: PassRunner) -> PassRunner:
        if runner.budget is None:
            return runner
        own = copy.copy(runner)
        # The steps of generate() wait for the weights, and the prompts share those with them.
        own.options = {"only_weights": bool(call.caches)} | runner.options
        count = len(self.inputs)
        own.budget = replace(
            runner.budget,
            calibration=[(inputs,) for inputs in self.inputs],
            described=None
            if self.are_given
            else "its first call"
            if count == 1
            else f"its first {count} calls",
            skips_misfits=True,
            shows_progress=False,
            of_scores=bool(call.caches),
        )
        return own


@dataclass
class Probation:
    """One call says little of the ranges in others, and a blank one nothing."""

    samples: Samples
    max_error: float
    squares: list[list[Squares]] = field(default_factory=list)

    @property
    def is_over(self) -> bool:
        return len(self.samples.inputs) >= FIRST_CALLS

    @property
    def is_blank(self) -> bool:
        """Ranges cannot be taken from such calls, so their graph stays in float32."""
        return all(x.eq(x.flatten()[:1]).all() for inputs in self.samples.inputs for x in inputs)

    def is_new(self, inputs: Sequence[torch.Tensor]) -> bool:
        return not self.samples.holds(inputs) and not any(x.isnan().any() for x in inputs)

    def passes(self, inputs: Sequence[torch.Tensor], expected: Any, actual: Any, measure: Measure) -> bool:
        self.samples.add(inputs)
        self.squares.append(measure(expected, actual))
        return error_of(self.squares) <= HELD_OUT_MARGIN * self.max_error
