"""Looks for a graph on which a pass is wrong."""

from __future__ import annotations

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

from fxfusion.driver.runner import PassRunner
from fxfusion.errors import (
    CaptureError,
    ConfigError,
    InferShapeError,
    InputError,
    PassError,
    did_you_mean,
    first_line,
)
from fxfusion.pipeline.passes import PassContext
from fxfusion.pipeline.registry import PassInfo
from fxfusion.pipeline.stages import ActivePass
from fxfusion.rewriting.records import PassReport
from fxfusion.rewriting.session import Ledger
from fxfusion.testing.assertions import find_passes
from fxfusion.testing.cases import Case
from fxfusion.testing.searching import ProgramSearch, Search, searches_for
from fxfusion.testing.sites import read_examples, searches_in

_PATIENCE = 6  # how many graphs may be tried for each one on which the pass is to fire
_LEAST_TRIES = 100


def check_pass(
    pass_or_name: Any,
    *,
    patterns: Sequence[Callable[..., Any]] = (),
    examples: Any = None,
    gradients: bool = False,
    cases: int = 100,
    seed: int = 0,
    **runner_keywords: Any,
) -> int:
    """Builds graphs for a pass, and raises AssertionError with a counter-example if it gets one wrong.

    The graphs are the pass's own patterns, or calls to the ops that it decomposes, on awkward shapes, dtypes and
    values, as inputs and as constants. ``patterns`` adds functions written as patterns are. A pass with none of
    these is tried on a stock of small programs. Of a list of passes, all run and the first is checked.

    ``examples`` is a pair ``(model, example_inputs)`` or a list of them. The graphs are then the places where the
    pass fires in those models, and the models themselves, on other values. ``gradients=True`` compares gradients
    too, and leaves weights unfrozen.

    Each source of graphs is used until the pass has fired on ``cases`` of them, or keeps finding nothing. Gives
    the number of graphs on which it fired, and fails if that is none.
    """
    __tracebackhide__ = True
    _check_arguments(patterns, gradients, cases, seed, runner_keywords)
    models = [] if examples is None else read_examples(examples)
    infos = find_passes(pass_or_name)
    defaults: dict[str, Any] = {"passes": [info.cls for info in infos], "verify": False}
    settings = defaults | runner_keywords
    if gradients:
        settings["freeze"] = False
    runner = PassRunner(**settings)
    check, random = _Check(infos, runner, gradients), Random(seed)
    context = PassContext(runner.options, target=runner.target, frozen=not gradients)
    instance = ActivePass(infos[0], PassReport(check.name, infos[0].stage.name), Ledger(), context).instance
    searches = searches_for(instance, patterns, random) if patterns or not models else []
    if not (patterns or models) and (not searches or infos[0].builtin):
        searches.append(ProgramSearch(check.name, random))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # torch's remarks on awkward arguments
        searches += searches_in(models, check.name, runner, random) if models else []
        fired = sum(check.follow(search, cases) for search in searches)
    if not fired:
        raise AssertionError(check.why_idle(searches))
    if gradients and not check.differentiated:
        raise AssertionError(
            f"{check.name} fired on {fired} graphs, but eager gives none of them a gradient, so none was compared."
        )
    return fired


def _check_arguments(patterns: Any, gradients: Any, cases: Any, seed: Any, keywords: dict[str, Any]) -> None:
    if not isinstance(patterns, Sequence) or not all(map(callable, patterns)):
        raise ConfigError(f"patterns must be a list of functions, not {patterns!r}")
    if type(gradients) is not bool:
        raise ConfigError(f"gradients must be True or False, not {gradients!r}")
    if gradients and keywords.get("freeze"):
        raise ConfigError("gradients=True needs weights that are not frozen, so leave freeze=True out")
    if type(cases) is not int or cases < 1:
        raise ConfigError(f"cases must be a whole number from 1 up, not {cases!r}")
    if type(seed) is not int:
        raise ConfigError(f"seed must be a whole number, not {seed!r}")
    known = [*inspect.signature(check_pass).parameters, *inspect.signature(PassRunner).parameters]
    for name in keywords.keys() - known:
        raise ConfigError(f"check_pass takes no keyword {name!r}.{did_you_mean(name, known)}")


class _Check:
    def __init__(self, infos: list[PassInfo], runner: PassRunner, gradients: bool) -> None:
        self.gradients = gradients
        self.differentiated = 0
        self.name = infos[0].name
        self.runner = runner
        self.tolerance = max(info.tolerance or 0.0 for info in infos)
        self.steps = max(info.steps for info in infos)
        self.tried = 0
        self.refusals: Counter[str] = Counter()

    def follow(self, search: Search, cases: int) -> int:
        __tracebackhide__ = True
        fired = 0
        for _ in range(max(_PATIENCE * cases, _LEAST_TRIES)):
            if fired == cases:
                break
            if (case := search.propose()) is None:
                continue
            did_fire, problem = self._try(case)
            if problem:
                raise AssertionError(
                    f"{self.name} is wrong: {problem}\nCounter-example:\n{search.describe()}"
                )
            if did_fire:
                fired += 1
                search.reward()
        return fired

    def _try(self, case: Case) -> tuple[bool, str | None]:
        try:
            result = case.run(self.runner)
        except (CaptureError, InferShapeError, InputError):
            return False, None  # torch's shape rules reject a few calls that its kernels accept
        except PassError as error:
            return True, str(error)
        self.tried += 1
        entry = result.report[self.name]
        self.refusals.update({each.reason for each in entry.rejections} | {entry.skipped or ""} - {""})
        if not entry.effect_times:
            return False, None
        try:
            found = case.difference(result.module, self.tolerance, steps=self.steps)
            if self.gradients and not found and case.has_gradients():
                self.differentiated += 1
                found = case.gradient_difference(result.module, self.tolerance, self.steps)
            return True, found
        except Exception as error:
            return True, f"the rewritten graph fails to run: {first_line(error)}"

    def why_idle(self, searches: list[Search]) -> str:
        source = ", ".join(search.name for search in searches) or ProgramSearch.name
        refusals = "".join(f"\n  {count} refused: {reason}" for reason, count in self.refusals.most_common(5))
        return (
            f"{self.name} never fired on {self.tried} graphs built from {source}, so nothing was checked. "
            f"Give patterns=[function] with code that it rewrites, or examples=(model, example_inputs).{refusals}"
        )
