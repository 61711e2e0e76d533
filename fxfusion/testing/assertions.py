"""Asserts what a pass does to a given model."""

from __future__ import annotations

import re
from typing import Any

from fxfusion.capturing.inputs import as_arguments
from fxfusion.driver.runner import PassRunner, RunResult
from fxfusion.errors import ConfigError
from fxfusion.pipeline.loading import load_configured_passes
from fxfusion.pipeline.registry import PassInfo, lookup, registered_passes
from fxfusion.rewriting.records import PassReport
from fxfusion.testing.equivalence import difference_from_eager
from fxfusion.testing.resizing import at_other_sizes


def assert_fires(
    pass_or_name: Any,
    model: Any,
    example_inputs: Any,
    times: int = 1,
    *,
    example_kwargs: Any = None,
    dynamic_shapes: Any = None,
    gradients: bool = False,
    **runner_keywords: Any,
) -> RunResult:
    """Asserts that the pass makes exactly ``times`` rewrites, and that the result behaves as the model does.

    Only that pass runs, unless ``passes=`` says otherwise; of a list of passes, all run and the first is counted.
    With ``dynamic_shapes`` other sizes are tried too. ``gradients=True`` compares the gradients of inputs and
    parameters, and makes ``freeze=False`` the default.
    """
    __tracebackhide__ = True
    trial = _Trial(
        pass_or_name, model, example_inputs, example_kwargs, dynamic_shapes, gradients, runner_keywords
    )
    if trial.entry.effect_times != times:
        raise AssertionError(
            f"{trial.entry.name} made {trial.entry.effect_times} rewrites, not {times}. {account(trial.entry)}"
        )
    return trial.assert_like_eager()


def assert_refused(
    pass_or_name: Any,
    model: Any,
    example_inputs: Any,
    reason: str,
    *,
    example_kwargs: Any = None,
    dynamic_shapes: Any = None,
    gradients: bool = False,
    **runner_keywords: Any,
) -> RunResult:
    """Asserts that the pass rewrites nothing, and that the regular expression ``reason`` is found in a refusal.

    A pass that matches nothing has refused nothing: assert that with ``assert_fires(..., times=0)``.
    """
    __tracebackhide__ = True
    trial = _Trial(
        pass_or_name, model, example_inputs, example_kwargs, dynamic_shapes, gradients, runner_keywords
    )
    entry = trial.entry
    if entry.effect_times:
        nodes = ", ".join(rewrite.node for rewrite in entry.rewrites)
        raise AssertionError(f"{entry.name} was not refused: it rewrote {nodes}.")
    reasons = [rejection.reason for rejection in entry.rejections] + (
        [entry.skipped] if entry.skipped else []
    )
    if not any(re.search(reason, given) for given in reasons):
        raise AssertionError(f"{entry.name} was not refused for the reason {reason!r}. {account(entry)}")
    return trial.assert_like_eager()


def find_passes(pass_or_name: Any) -> list[PassInfo]:
    given = list(pass_or_name) if isinstance(pass_or_name, (list, tuple)) else [pass_or_name]
    if not given:
        raise ConfigError("The list of passes is empty: its first item is the pass under test")
    load_configured_passes()
    return [lookup(item, registered_passes()) for item in given]


def account(entry: PassReport) -> str:
    """What a pass did, in words."""
    if entry.skipped:
        return f"It was skipped: {entry.skipped}."
    if not entry.match_times:
        return "It matched nothing; fxfusion.explain shows the nearest misses."
    refusals = "".join(f"\n  refused at {each.node}: {each.reason}" for each in entry.rejections)
    return f"It matched at {entry.match_times} nodes.{refusals}"


class _Trial:
    def __init__(
        self,
        pass_or_name: Any,
        model: Any,
        example_inputs: Any,
        example_kwargs: Any,
        dynamic_shapes: Any,
        gradients: bool,
        runner_keywords: dict[str, Any],
    ) -> None:
        infos = find_passes(pass_or_name)
        defaults: dict[str, Any] = {
            "passes": [info.cls for info in infos],
            "freeze": False if gradients else None,
            "verify": False,  # the comparison below is wider, and fails as an assertion
        }
        runner = PassRunner(**(defaults | runner_keywords))
        self.result = runner.run(model, example_inputs, example_kwargs, dynamic_shapes)
        self.entry = self.result.report[infos[0].name]
        self.model = model
        self.examples = as_arguments(example_inputs), dict(example_kwargs or {})
        self.dynamic = dynamic_shapes is not None
        self.gradients = gradients
        self.tolerance = max((info.tolerance for info in infos if info.tolerance is not None), default=None)
        self.steps = max(info.steps for info in infos)

    def assert_like_eager(self) -> RunResult:
        __tracebackhide__ = True
        module = self.result.module
        others = list(at_other_sizes(module, *self.examples))
        if self.dynamic and not others:
            raise AssertionError(
                "dynamic_shapes was given, but the result accepts no sizes near the example's."
            )
        for where, (args, kwargs) in [("the example inputs", self.examples), *others]:
            if found := difference_from_eager(
                self.model, module, args, kwargs, self.tolerance, self.gradients, steps=self.steps
            ):
                raise AssertionError(f"After {self.entry.name}, on {where}: {found}")
        return self.result
