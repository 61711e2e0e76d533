"""Runs the portable pipeline and then an engine, or tries every target and keeps the fastest."""

from __future__ import annotations

import copy
import importlib.util
import time
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from fxfusion.capturing.inputs import nest
from fxfusion.capturing.model import Captured, capture_model
from fxfusion.front.runner import PassRunner, RunResult
from fxfusion.ir.constants import has_data
from fxfusion.pipeline.passes import CustomPassStage
from fxfusion.pipeline.report import Report
from fxfusion.rewriting.records import PassReport
from fxfusion.rewriting.session import Ledger, Session
from fxfusion.runtime.build import build_module
from fxfusion.support.comparison import difference
from fxfusion.support.errors import ConfigError
from fxfusion.support.timing import IDLE_SECONDS, speed_up, time_interleaved
from fxfusion.support.torch_internals import pytree
from fxfusion.targets.regions import Engine, hand_over

ONNX_PACKAGES = ("onnxruntime", "onnx", "onnxscript")
SECONDS_FOR_EACH_TARGET = 0.7
# Noise can put targets that are this close in the wrong order, so they are timed again, for longer.
CLOSE = 1.2
SECONDS_FOR_EACH_CLOSE_TARGET = 4.0


def run_on_engine(runner: PassRunner, model: Any, *inputs: Any) -> RunResult:
    if runner.target == "auto":
        return _fastest(runner, model, inputs)
    if missing := _missing_packages(runner.target):
        raise ConfigError(f"target={runner.target!r} needs more packages: pip install {' '.join(missing)}")
    return _build(runner, runner.target, model, inputs)[0]


def _missing_packages(target: str) -> list[str]:
    return [
        name for name in ONNX_PACKAGES if target == "onnxruntime" and importlib.util.find_spec(name) is None
    ]


def _engine(target: str) -> Engine:
    # Each takes seconds to import.
    if target == "inductor":
        from fxfusion.targets.inductor.region import Inductor

        return Inductor()
    from fxfusion.targets.onnxruntime.region import OnnxRuntime

    return OnnxRuntime()


def _build(runner: PassRunner, target: str, model: Any, inputs: Any) -> tuple[RunResult, Captured]:
    runner = copy.copy(runner)
    runner.target = target
    examples, keywords, dynamic_shapes = inputs
    captured = capture_model(model, examples, keywords, dynamic_shapes, runner.freeze)
    if target == "native":
        report = runner.rewrite(captured)
    else:
        entry = PassReport(f"engine.{target}", CustomPassStage.AFTER_GRAPH_OPTIMIZE.name)
        report = runner.rewrite(captured, last_step=partial(_lower, captured, target, entry))
        report.passes[entry.name] = entry  # also if max_rewrites ended the run before its turn
    module = build_module(captured, reuse_buffers=target == "native")
    return RunResult(module, report, captured.examples), captured


def _lower(captured: Captured, target: str, entry: PassReport, report: Report, ledger: Ledger) -> None:
    report.passes[entry.name] = entry
    if not captured.graph.frozen or captured.graph.inference is None:
        entry.skipped = "only frozen graphs with example inputs are lowered"
    elif ledger.count != ledger.limit:
        started = time.perf_counter()
        try:
            hand_over(captured.graph, _engine(target), Session(entry, ledger))
        finally:
            entry.seconds = time.perf_counter() - started


def _fastest(runner: PassRunner, model: Any, inputs: Any) -> RunResult:
    native, captured = _build(runner, "native", model, inputs)
    tensors = [
        leaf.example for leaf in captured.leaves if leaf.is_input and not isinstance(leaf.example, int)
    ]
    if not captured.graph.frozen or not all(has_data(x) and x.is_cpu for x in tensors):
        native.report.notes.append(
            "auto chose native: only a frozen graph with real example inputs on the CPU can be measured."
        )
        return native
    results, notes = {"native": native}, []
    for target in tqdm(("onnxruntime", "inductor"), desc="building targets", delay=1, leave=False):
        if missing := _missing_packages(target):
            notes.append(f"auto left out {target}: {', '.join(missing)} not installed.")
            continue
        result, _ = _build(runner, target, model, inputs)
        entry = result.report[f"engine.{target}"]
        if entry.effect_times:
            results[target] = result
        else:
            reason = next(
                (rejection.reason for rejection in entry.rejections), "it can take no part of the graph"
            )
            notes.append(f"auto left out {target}: {reason}.")
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        calls = {target: _trial(result, captured) for target, result in results.items()}
        answers = {target: _seeded(call) for target, call in calls.items()}
        for target, answer in answers.items():
            if problem := difference(answers["native"], answer):
                notes.append(f"auto left out {target}, whose answer differs: {problem}.")
                del calls[target]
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


def _seeded(call: Any) -> Any:
    torch.default_generator.manual_seed(0)
    return pytree.tree_map_only(torch.Tensor, torch.clone, call())


def _trial(result: RunResult, captured: Captured) -> Any:
    """A call on the examples that leaves them, and the state of the module, as they are."""
    module: Any = copy.deepcopy(result.module) if captured.graph.written else result.module
    flat = [
        leaf.example.detach().clone() if torch.is_tensor(leaf.example) else leaf.example
        for leaf in captured.leaves
    ]
    bound = module.interface.signature.bind_partial()
    bound.arguments = nest(captured.arguments, flat)
    return partial(module, *bound.args, **bound.kwargs)
