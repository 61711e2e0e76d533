"""Compares optimised architectures with eager: with static shapes and a dynamic batch.

\b
python -m benchmarks.sweep                  # all of them
python -m benchmarks.sweep timm/ llama      # those whose name contains one of these
python -m benchmarks.sweep --shard 1 2      # the first of two halves
python -m benchmarks.sweep --target onnxruntime
python -m benchmarks.sweep --target codegen --dtype bfloat16
python -m benchmarks.sweep --realistic      # codegen at real sizes, timed against native
"""

from __future__ import annotations

import copy
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import click
import torch
from tabulate import tabulate
from torch import nn
from tqdm import tqdm

import fxfusion
from benchmarks.architectures import ARCHITECTURES, Architecture, Inputs
from benchmarks.distances import judged_in_16_bits
from benchmarks.realistic import REALISTIC
from benchmarks.timed_sweep import Race, markdown
from fxfusion.errors import first_line
from fxfusion.support.comparison import difference, largest_error

TARGETS = ("portable", "native")
EXAMPLE_BATCH = 2
OTHER_BATCHES = (1, 5)
NEVER_IN_A_REGION = ("it has a side effect", "it is a view of memory that is mutated or shared")


@dataclass
class Outcome:
    architecture: str
    target: str
    shapes: str
    nodes: str = ""
    error: float | None = None  # as a share of the largest reference magnitude; in 16 bits, of eager's
    failure: str | None = None


def outputs(model: nn.Module, inputs: Inputs) -> list[torch.Tensor]:
    with torch.no_grad():
        result = model(**inputs)
    return [result] if torch.is_tensor(result) else list(result.values())


def disagreement(model: nn.Module, module: nn.Module, inputs: Inputs) -> tuple[float | None, str | None]:
    """The largest relative error, and what is wrong, if anything is."""
    expected, actual = outputs(model, inputs), outputs(module, inputs)
    if not all(output.isfinite().all() for output in expected):
        return None, "the model's own output is not finite"
    if problem := difference(expected, actual):
        return None, problem
    return max(error / peak for error, peak in map(largest_error, expected, actual)), None


def disagreement_in_16_bits(
    model: nn.Module, module: nn.Module, calls: Sequence[Inputs]
) -> tuple[float, str | None]:
    """For the worst output, over all the calls: how many times as far from float32 as eager, and what is wrong."""
    wide = copy.deepcopy(model).float()
    runs = [
        [outputs(wide, _cast(inputs, torch.float32)) for inputs in calls],
        *([outputs(each, inputs) for inputs in calls] for each in (model, module)),
    ]
    if len({str([[x.shape for x in call] for call in run]) for run in runs}) > 1:
        return math.inf, "its outputs have other shapes than eager's"
    joined = [[torch.cat([x.flatten() for x in each]) for each in zip(*run, strict=True)] for run in runs]
    verdicts = [judged_in_16_bits(*each) for each in zip(*joined, strict=True)]
    return max(verdicts, key=lambda verdict: (verdict[1] is not None, verdict[0]))


def _cast(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def _is_deaf(architecture: Architecture, model: nn.Module, example: Inputs) -> bool:
    """An output that hardly depends on the input would agree whatever the passes did."""
    other = architecture.inputs(len(next(iter(example.values()))))
    return not difference(outputs(model, example), outputs(model, other), 1e-2)


def sweep_one(
    name: str, architecture: Architecture, targets: Sequence[str], dtype: torch.dtype
) -> Iterator[Outcome]:
    model = architecture.build()
    example = architecture.inputs(EXAMPLE_BATCH)
    deaf = _is_deaf(architecture, model, example)
    model, example = model.to(dtype), _cast(example, dtype)
    for target, shapes in itertools.product(targets, ("static", "dynamic batch")):
        outcome = Outcome(name, target, shapes)
        try:
            outcome.failure = (
                "the output ignores the input"
                if deaf
                else _check(outcome, architecture, model, example, dtype)
            )
        except Exception as error:  # a crash is one more row of the table
            outcome.failure = f"{type(error).__name__}: {first_line(error)}"
        yield outcome


def _check(
    outcome: Outcome, architecture: Architecture, model: nn.Module, example: Inputs, dtype: torch.dtype
) -> str | None:
    dims: Any = None
    if outcome.shapes != "static":
        dims = {name: {0: torch.export.Dim("batch", min=1, max=64)} for name in example}
    result = fxfusion.PassRunner(target=outcome.target).run(model, (), example, dims)
    outcome.nodes = f"{result.report.nodes_before} -> {result.report.nodes_after}"
    for name, entry in result.report.items():
        for rejection in entry.rejections if name.startswith("engine.") else ():
            if rejection.reason not in NEVER_IN_A_REGION:
                return rejection.reason  # what stays in torch would agree, and so hide the failure
    batches = EXAMPLE_BATCH, *(OTHER_BATCHES if dims else [EXAMPLE_BATCH] * 2 * (dtype != torch.float32))
    if dtype != torch.float32:
        calls = [_cast(architecture.inputs(batch), dtype) for batch in batches]
        outcome.error, problem = disagreement_in_16_bits(model, result.module, calls)
        return problem
    for batch in batches:
        # New inputs, so that a result that has the example baked in fails.
        error, problem = disagreement(model, result.module, architecture.inputs(batch))
        if error is None:
            return f"at batch {batch}: {problem}"
        outcome.error = max(error, outcome.error or 0)
    return None


def race_one(name: str, architecture: Architecture, seconds: float) -> Race:
    """At batch 1."""
    race = Race(name)
    try:
        model, example = architecture.build(), architecture.inputs(1)
        result = fxfusion.PassRunner(target="codegen").run(model, (), example)
        race.left_in_torch = len(result.report["engine.codegen"].rejections)
        race.error, race.failure = disagreement(model, result.module, architecture.inputs(1))
        if _is_deaf(architecture, model, example):
            race.failure = "the output ignores the input"
        race.time(fxfusion.optimize(model, (), example), result.module, example, seconds)
    except Exception as error:
        race.failure = f"{type(error).__name__}: {first_line(error)}"
    tqdm.write(f"{name}: {race.failure or 'ok'}, {race.speed_up or 0:.2f}x", sys.stderr)
    return race


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--shard", type=(click.IntRange(1), click.IntRange(1)), default=(1, 1), metavar="INDEX COUNT")
@click.option("--target", "targets", multiple=True, default=TARGETS, show_default=True)
@click.option("--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), default="float32")
@click.option("--realistic", is_flag=True, help="Check and time codegen at real sizes, and print Markdown.")
@click.option("--seconds", default=1.5, show_default=True, help="Timing for each, with --realistic.")
def main(
    names: tuple[str, ...],
    shard: tuple[int, int],
    targets: tuple[str, ...],
    dtype: str,
    realistic: bool,
    seconds: float,
) -> None:
    for part in names:
        if not any(part in name for name in ARCHITECTURES):
            raise click.UsageError(f"No architecture is named like {part!r}: {', '.join(ARCHITECTURES)}")
    chosen = [name for name in ARCHITECTURES if not names or any(part in name for part in names)]
    index, count = shard
    if index > min(count, len(chosen)):
        raise click.UsageError(f"There is no shard {index} of {count} for {len(chosen)} architectures")
    chosen = chosen[index - 1 :: count]
    if realistic:
        races = [race_one(name, REALISTIC[name], seconds) for name in tqdm(chosen, disable=None)]
        click.echo(markdown(races))
        sys.exit(1 if any(race.failure for race in races) else 0)
    outcomes = [
        each
        for name in tqdm(chosen, disable=None)
        for each in sweep_one(name, ARCHITECTURES[name], targets, getattr(torch, dtype))
    ]
    rows = [(o.architecture, o.target, o.shapes, o.nodes, o.error, o.failure or "ok") for o in outcomes]
    click.echo(
        tabulate(rows, ["architecture", "target", "shapes", "nodes", "error", "result"], floatfmt=".2g")
    )
    failures = sum(outcome.failure is not None for outcome in outcomes)
    click.echo(f"\n{len(chosen)} architectures, {len(outcomes)} runs, {failures} failed")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
