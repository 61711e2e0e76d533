"""Finds the first rewrite that makes a user's check fail."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from torch import fx

from fxfusion.driver.runner import PassRunner, RunResult
from fxfusion.errors import ConfigError, first_line
from fxfusion.rewriting.records import AppliedRewrite

logger = logging.getLogger("fxfusion")


def bisect(
    model: Any,
    example_inputs: Any,
    check: Callable[[fx.GraphModule], Any],
    *,
    example_kwargs: Any = None,
    dynamic_shapes: Any = None,
    max_rewrites: int | None = None,
    verify: bool | None = False,
    **settings: Any,
) -> AppliedRewrite | None:
    """The rewrite after which ``check(module)`` starts to fail, or None if it holds with every rewrite made.

    The check fails by raising, or by giving a false value other than None. Takes PassRunner's keywords too.
    """
    if not callable(check):
        raise ConfigError(f"check must be a function of the optimised module, not {type(check).__name__}")
    if settings.get("tune"):
        raise ConfigError(
            "bisect needs every run to make the same rewrites, which tune=True does not promise"
        )

    def run(limit: int | None) -> tuple[RunResult, Exception | None]:
        runner = PassRunner(max_rewrites=limit, verify=verify or False, **settings)
        result = runner.run(model, example_inputs, example_kwargs, dynamic_shapes)
        failure = _failure(check, result.module)
        logger.info(
            "bisect: with %d rewrites the check %s",
            len(result.report.rewrites),
            "fails" if failure else "holds",
        )
        return result, failure

    result, failure = run(max_rewrites)
    if failure is None:
        return None
    rewrites = result.report.rewrites
    if failure := run(0)[1]:
        raise ConfigError(
            f"The check fails even with no rewrite made, so no pass is to blame: {first_line(failure)}"
        ) from failure
    good, bad = 0, len(rewrites)
    if not bad:
        raise ConfigError("The check both fails and holds with no rewrite made, so it is not repeatable")
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if run(middle)[1] else (middle, bad)
    return rewrites[bad - 1]


def _failure(check: Callable[[fx.GraphModule], Any], module: fx.GraphModule) -> Exception | None:
    try:
        verdict = check(module)
        return None if verdict is None or verdict else AssertionError(f"it gave {verdict!r}")
    except Exception as error:
        return error
