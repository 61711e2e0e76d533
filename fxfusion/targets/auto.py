"""``target="auto"``: builds every target, and keeps the fastest."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from fxfusion.capturing.inputs import nest
from fxfusion.errors import ConfigError
from fxfusion.ir.constants import has_data
from fxfusion.ir.ops import op_name
from fxfusion.ir.traits import ops
from fxfusion.pipeline.passes import PassContext
from fxfusion.pipeline.target import Built, Target
from fxfusion.pipeline.target_registry import REG_TARGET, find_target, registered_targets, with_fallbacks
from fxfusion.support.comparison import difference
from fxfusion.support.randomness import own_draws, timed_draws
from fxfusion.support.timing import IDLE_SECONDS, speed_up, time_interleaved
from fxfusion.support.torch_internals import pytree

SECONDS_FOR_EACH_TARGET = 0.7
# Noise can put targets that are this close in the wrong order, so they are timed again, for longer.
CLOSE = 1.2
SECONDS_FOR_EACH_CLOSE_TARGET = 4.0


@REG_TARGET("auto")
class Auto(Target):
    tried_by_auto = False
    has_own_threads = True  # the winner may

    def choose(self, build: Callable[[str], Built]) -> Built:
        return _fastest(build, self.context)


def _fastest(build: Callable[[str], Built], context: PassContext) -> Built:
    native = build("native")
    captured = native.captured
    tensors = [
        leaf.example for leaf in captured.leaves if leaf.is_input and not isinstance(leaf.example, int)
    ]
    if not captured.graph.frozen or not all(has_data(x) and x.is_cpu for x in tensors):
        native.report.notes.append(
            "auto chose native: only a frozen graph with real example inputs on the CPU can be measured."
        )
        return native
    called = (op_name(node) for part in captured.graph.with_bodies() for node in part.calls(None))
    if op := next((name for name in called if name in ops.NOT_AT_BUILD_TIME), None):
        native.report.notes.append(
            f"auto chose native: {op} must not run at build time, so nothing was timed."
        )
        return native
    results, notes = {"native": native}, []
    rivals = [
        name for name, info in registered_targets().items() if info.cls.tried_by_auto and name not in results
    ]
    for target in tqdm(rivals, desc="building targets", delay=1, leave=False):
        reason = _why_unavailable(target, context) or _why_idle(result := build(target), target)
        if reason:
            notes.append(f"auto left out {target}: {reason.rstrip('.')}.")
        else:
            results[target] = result
    with torch.no_grad():
        calls = {target: _trial(result) for target, result in results.items()}
        answers = {target: _seeded(call) for target, call in calls.items()}
        for target, answer in answers.items():
            if problem := difference(answers["native"], answer):
                notes.append(f"auto left out {target}, whose answer differs: {problem}.")
                del calls[target]
    with torch.no_grad(), timed_draws(*calls.values()):
        timings = time_interleaved(calls, SECONDS_FOR_EACH_TARGET * len(calls), IDLE_SECONDS)
        leader = min(calls, key=lambda target: timings[target].median)
        close = {
            name: call for name, call in calls.items() if speed_up(timings[leader], timings[name]) <= CLOSE
        }
        if len(close) > 1:
            timings |= time_interleaved(close, SECONDS_FOR_EACH_CLOSE_TARGET * len(close), IDLE_SECONDS)
    best = max(close, key=lambda target: speed_up(timings[target], timings[leader]))
    measured = ", ".join(f"{target} {timing.median * 1e3:.3g} ms" for target, timing in timings.items())
    results[best].report.notes += [f"auto chose {best}: {measured}.", *notes]
    return results[best]


def _why_unavailable(target: str, context: PassContext) -> str | None:
    try:
        missing = [name for info in with_fallbacks(target) for name in info.missing_packages]
        if not missing:
            find_target(target).create(context)  # it may refuse what is installed
    except ConfigError as error:
        return str(error)
    return f"{', '.join(missing)} not installed" if missing else None


def _why_idle(result: Built, target: str) -> str | None:
    entry = result.report.get(f"engine.{target}")
    if entry is None or entry.effect_times:
        return None
    return next(
        (rejection.reason for rejection in reversed(entry.rejections)), "it can take no part of the graph"
    )


def _seeded(call: Any) -> Any:
    with own_draws():
        return pytree.tree_map_only(torch.Tensor, torch.clone, call())


def _trial(result: Built) -> Any:
    """A call on the examples that leaves them, and the state of the module, as they are."""
    captured = result.captured
    module: Any = copy.deepcopy(result.module) if captured.graph.written else result.module
    flat = [
        leaf.example.detach().clone() if torch.is_tensor(leaf.example) else leaf.example
        for leaf in captured.leaves
    ]
    bound = module.interface.signature.bind_partial()
    bound.arguments = nest(captured.arguments, flat)
    return partial(module, *bound.args, **bound.kwargs)
