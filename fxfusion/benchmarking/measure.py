"""Measures a model against its optimised form: speed, size and error."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate
from torch import nn
from torch.export import ExportedProgram

from fxfusion.budget.error import over_budget
from fxfusion.capturing.exporting import program_state
from fxfusion.capturing.inputs import as_arguments, inputs_of_typed
from fxfusion.capturing.methods import as_module
from fxfusion.driver.runner import PassRunner
from fxfusion.errors import ConfigError, InputError
from fxfusion.ir.desc import TensorDesc
from fxfusion.pipeline.report import Report
from fxfusion.pipeline.target_registry import with_fallbacks
from fxfusion.support.comparison import difference, largest_error
from fxfusion.support.module_copies import named_tensors, structural_copy
from fxfusion.support.randomness import own_draws, timed_draws
from fxfusion.support.timing import IDLE_SECONDS, Timing, speed_up, time_interleaved
from fxfusion.support.torch_internals import pytree


@dataclass(frozen=True, repr=False)
class Benchmark:
    """What ``benchmark`` measured. Prints as tables."""

    original: Timing
    optimized: Timing
    largest_error: float  # over all outputs, each as a share of its largest reference magnitude
    mismatch: str | None  # how the outputs differ, if by more than the tolerance
    optimize_seconds: float
    threads: int
    report: Report

    @property
    def speedup(self) -> float:
        """The median over the rounds of the original's time over the optimised one's."""
        return speed_up(self.optimized, self.original)

    def __str__(self) -> str:
        rows = [
            (name, f"{timing.median * 1e3:.3f}", f"{timing.spread * 1e3:.3f}", timing.calls, nodes)
            for name, timing, nodes in (
                ("original", self.original, self.report.nodes_before),
                ("optimized", self.optimized, self.report.nodes_after),
            )
        ]
        lines = [
            tabulate(rows, ("", "median ms", "spread ms", "runs", "nodes"), floatfmt=".3f"),
            f"Speed-up: {self.speedup:.2f}x (threads: {self.threads}; "
            f"optimised in {self.optimize_seconds:.1f} s)",
            f"Largest error: {self.largest_error:.1e} of the largest reference magnitude",
            *([f"THE OUTPUTS DISAGREE: {self.mismatch}"] if self.mismatch else []),
        ]
        return "\n".join([*lines, "", str(self.report)])

    __repr__ = __str__


def benchmark(
    model: Any,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    seconds: float = 2.0,
    **settings: Any,
) -> Benchmark:
    """Optimises the model, compares the two on the examples and times them in turns for about ``seconds``.

    Takes the keywords of PassRunner too. Both run without gradients, on copies of the state and the inputs.
    """
    check_seconds(seconds)
    runner, model = PassRunner(**settings), as_module(model)
    args, kwargs = real_examples("benchmark", model, example_inputs, example_kwargs)
    started = time.perf_counter()
    result = runner.run(model, args, kwargs, dynamic_shapes)
    optimize_seconds = time.perf_counter() - started

    is_program = isinstance(model, ExportedProgram)
    state = list((program_state(model) if is_program else dict(named_tensors(model))).values())
    devices = {leaf.device for leaf in pytree.tree_leaves((state, args, kwargs)) if torch.is_tensor(leaf)}
    if torch.device("meta") in devices:
        raise InputError("A model on the meta device cannot be timed, because it computes nothing")
    accelerators = [device for device in devices if device.type != "cpu"]
    # A call may update the state, which an unfrozen result shares with the model.
    original, optimized = structural_copy(model.module() if is_program else model, copier()), result.module
    if {*map(id, state)} & {id(tensor) for _, tensor in named_tensors(optimized)}:
        optimized = structural_copy(optimized, copier())
    calls = {
        "original": _caller(original, args, kwargs, accelerators),
        "optimized": _caller(optimized, args, kwargs, accelerators),
    }
    expected, actual = map(_answer, calls.values())
    made = {each.pass_name for each in result.report.rewrites}
    lossy = [info for info, _ in runner.schedule(frozen=True) if info.name in made]
    tolerance, steps = (
        max([0, *(getattr(info, name) or 0 for info in lossy)]) for name in ("tolerance", "steps")
    )
    error, mismatch = _relative_error(expected, actual), difference(expected, actual, tolerance, steps)
    if runner.budget and result.report.error:
        mismatch = over_budget(expected, actual, runner.budget.max_error)
    pause = IDLE_SECONDS if any(info.cls.has_own_threads for info in with_fallbacks(runner.target)) else 0.0
    with torch.no_grad(), timed_draws(*calls.values()):
        timings = time_interleaved(calls, seconds, pause)
    return Benchmark(
        timings["original"],
        timings["optimized"],
        error,
        mismatch,
        optimize_seconds,
        torch.get_num_threads(),
        result.report,
    )


def check_seconds(seconds: Any) -> None:
    if not isinstance(seconds, (int, float)) or not 0 <= seconds < math.inf:
        raise ConfigError(f"seconds must be a number from 0 up, not {seconds!r}")


def real_examples(caller: str, model: Any, example_inputs: Any, example_kwargs: Any) -> tuple[Any, Any]:
    if example_inputs is example_kwargs is None:
        example_inputs, example_kwargs = inputs_of_typed(model) or (None, None)
    if example_inputs is None and example_kwargs is None:
        if isinstance(model, ExportedProgram) and model.example_inputs is not None:
            return model.example_inputs
        raise InputError(f"{caller} needs example inputs to run the model on")
    examples = as_arguments(example_inputs), dict(example_kwargs or {})
    if any(isinstance(leaf, TensorDesc) for leaf in pytree.tree_leaves(examples)):
        raise InputError(f"{caller} needs real tensors to run the model on, not TensorDescs")
    return examples


def copier() -> Callable[[torch.Tensor], torch.Tensor]:
    """Unlike clone, it keeps strides, and keeps views of one buffer together."""
    memo: dict[int, Any] = {}

    def own(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_mkldnn:
            return tensor  # a packed weight cannot be copied, and is never written
        return copy.deepcopy(tensor if tensor.is_leaf else tensor.detach(), memo)

    return own


def _caller(module: nn.Module, args: Any, kwargs: Any, accelerators: list[torch.device]) -> Callable[[], Any]:
    args, kwargs = pytree.tree_map_only(torch.Tensor, copier(), (args, kwargs))

    def call() -> Any:
        outputs = module(*args, **kwargs)
        for device in accelerators:
            torch.accelerator.synchronize(device)
        return outputs

    return call


def _answer(call: Callable[[], Any]) -> Any:
    """Each call starts from the same seed, so dropout draws the same masks."""
    with torch.no_grad(), own_draws():
        return call()


def _relative_error(expected: Any, actual: Any) -> float:
    errors = [
        largest_error(reference, result)
        for reference, result in zip(pytree.tree_leaves(expected), pytree.tree_leaves(actual))
        if torch.is_tensor(reference) and torch.is_tensor(result) and reference.shape == result.shape
    ]
    return max((error / scale if scale else math.inf for error, scale in errors if error), default=0.0)
