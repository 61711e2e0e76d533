"""Times codegen beside its peers on a folder of models, each a file with Model, get_inputs and get_init_inputs.

\b
python -m benchmarks.problems KernelBench/level2 --batch-size 8
python -m benchmarks.problems KernelBench/level2 --batch-size 8 --sample 20 --peer OpenVINO
"""

from __future__ import annotations

import copy
import multiprocessing
import os
import random
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from tabulate import tabulate

import fxfusion
from benchmarks.measuring import PeakMemory
from benchmarks.peers import CONTENDERS, READ_ONNX, Call, export_onnx
from fxfusion.cli.sources import defined_in, problem_in
from fxfusion.errors import first_line
from fxfusion.support.comparison import difference
from fxfusion.support.timing import IDLE_SECONDS, speed_up, time_interleaved

PEERS = ("Inductor", *READ_ONNX)
MAX_EAGER_SECONDS, MAX_EAGER_BYTES = 10, 4e9
SLOW_IMPORTS = ["benchmarks.peers", "torch._inductor.compile_fx", "torch.onnx._internal.exporter._core"]
MAX_RATIO = 5  # so that a problem which algebra removes does not decide the mean
SLOW, LONG_CALL_SECONDS = 0.9, 0.1


@dataclass
class Outcome:
    name: str
    left_out: str | None = None
    failure: str | None = None
    remark: str | None = None
    in_torch: dict[str, int] = field(default_factory=dict)
    milliseconds: float | None = None
    fastest_peer: str | None = None
    ratio: float | None = None


def _peers(model: Any, inputs: Any, names: tuple[str, ...], folder: Path) -> dict[str, Call]:
    """Those that take the model."""
    calls, onnx_file = {"eager": CONTENDERS["eager"](model, inputs)}, folder / "model.onnx"
    for name in names:
        try:
            if name in READ_ONNX and not onnx_file.exists():
                export_onnx(model, inputs, onnx_file)
            (call := CONTENDERS[name](onnx_file if name in READ_ONNX else model, inputs))()
            calls[name] = call
        except Exception as error:
            click.echo(f"  {name} fails: {first_line(error)[:200]}", err=True)
    return calls


def _without_hopeless(calls: dict[str, Call]) -> dict[str, Call]:
    """Leaves out a slow peer that takes twice as long as another."""
    seconds = {}
    for name in calls.keys() - {"codegen"}:
        started = time.perf_counter()
        calls[name]()
        seconds[name] = time.perf_counter() - started
    limit = max(2 * min(seconds.values()), LONG_CALL_SECONDS)
    return {name: call for name, call in calls.items() if seconds.get(name, 0) <= limit}


def _seeded(model: Any, inputs: Any) -> Any:
    torch.manual_seed(0)
    return model(*inputs)


@torch.no_grad()
def measure(
    file: Path, batch_size: int | None, peers: tuple[str, ...], seconds: float, folder: Path
) -> Outcome:
    torch.manual_seed(0)
    outcome, defined = Outcome(file.stem), defined_in(file)
    if batch_size and "batch_size" in defined:
        defined["batch_size"] = min(batch_size, defined["batch_size"])
    with PeakMemory() as memory:
        workload = problem_in(defined, file)
        model, inputs, started = workload.model.eval(), workload.args, time.perf_counter()  # type: ignore[union-attr]
        expected = _seeded(model, inputs)
        eager_seconds = time.perf_counter() - started
    if eager_seconds > MAX_EAGER_SECONDS or memory.bytes > MAX_EAGER_BYTES:
        outcome.left_out = f"eager takes {eager_seconds:.0f} s and {memory.bytes / 1e9:.1f} GB"
        return outcome
    module = fxfusion.optimize(model, inputs)
    outcome.in_torch = module.report.left_in_torch  # type: ignore[union-attr, assignment]
    if problem := difference(expected, answer := _seeded(module, inputs)):
        exact = _seeded(
            copy.deepcopy(model).double(), [x.double() if x.is_floating_point() else x for x in inputs]
        )
        own, eagers = ((each - exact).abs().max() for each in (answer, expected))
        outcome.remark = f"from float64, eager is {eagers:.1e} away and we are {own:.1e}"
        outcome.failure = problem if own > 2 * eagers else None
    del expected, answer
    calls = _peers(model, inputs, peers, folder) | {"codegen": partial(module, *inputs)}
    calls = _without_hopeless(calls)
    timings = time_interleaved(calls, seconds * len(calls), IDLE_SECONDS)
    own = timings.pop("codegen")
    outcome.ratio, outcome.fastest_peer = min(
        (speed_up(own, timing), name) for name, timing in timings.items()
    )
    outcome.milliseconds = own.median * 1e3
    return outcome


def _measure_apart(file: Path, *settings: Any) -> Outcome:
    (context := multiprocessing.get_context("forkserver")).set_forkserver_preload(SLOW_IMPORTS)
    with ProcessPoolExecutor(1, context) as process:
        try:
            return process.submit(measure, file, *settings).result()
        except Exception as error:  # a crash is one more row of the table
            return Outcome(file.stem, failure=f"{type(error).__name__}: {first_line(error)}")


def _row(each: Outcome) -> tuple[Any, ...]:
    in_torch = ", ".join(f"{count} {op}" for op, count in each.in_torch.items())
    remark = each.left_out or each.failure or each.remark or in_torch
    return each.name[:50], each.milliseconds, each.fastest_peer, each.ratio, remark[:100]


def summary(outcomes: list[Outcome]) -> str:
    counted = [each for each in outcomes if not each.left_out]
    timed = {each.name: each.ratio for each in counted if each.ratio}
    mean = statistics.geometric_mean(min(ratio, MAX_RATIO) for ratio in timed.values()) if timed else 0
    whole = sum(each.name in timed and not each.in_torch for each in counted)
    return (
        f"{len(counted)} problems, and {len(outcomes) - len(counted)} left out. "
        f"{sum(bool(each.failure) for each in counted)} fail, and {whole} are compiled whole. "
        f"Over the fastest peer: {mean:.2f}. Below {SLOW}: {sum(ratio < SLOW for ratio in timed.values())}."
    )


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1)
@click.option("--batch-size", type=click.IntRange(1), help="Cuts each file's batch_size to this.")
@click.option("--sample", type=click.IntRange(1), help="A seeded sample of so many files.")
@click.option("--peer", "peers", multiple=True, default=PEERS, type=click.Choice(PEERS), help="Beside eager.")
@click.option("--seconds", default=0.5, show_default=True, help="Timing for each contender on each model.")
def main(
    folder: Path, names: tuple[str, ...], batch_size: int | None, sample: int | None, peers: tuple[str, ...],
    seconds: float,
) -> None:  # fmt: skip
    files = [
        file for file in sorted(folder.glob("*.py")) if not names or re.search("|".join(names), file.stem)
    ]
    if not files:
        raise click.UsageError(f"{folder} holds no such .py file")
    outcomes = []
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(temporary, "inductor"))
        for file in random.Random(0).sample(files, min(sample, len(files))) if sample else files:
            with tempfile.TemporaryDirectory(dir=temporary) as own:
                outcomes.append(_measure_apart(file, batch_size, peers, seconds, Path(own)))
            click.echo(tabulate([_row(outcomes[-1])], tablefmt="plain", floatfmt=".3g"), err=True)
    headers = "problem", "ms", "fastest peer", "speed-up", "remark, or ops left in torch"
    click.echo(f"{tabulate(map(_row, outcomes), headers, 'github', floatfmt='.3g')}\n\n{summary(outcomes)}")


if __name__ == "__main__":
    main()
