"""``fxfusion bench --generate``."""

from __future__ import annotations

import dataclasses
from typing import Any

from fxfusion.benchmarking.generation import GenerationBenchmark, benchmark_generation
from fxfusion.cli import examples
from fxfusion.cli.console import progress
from fxfusion.cli.sources import Workload


def measure(
    source: str, workload: Workload, given: dict[str, Any], settings: dict[str, Any]
) -> GenerationBenchmark:
    inputs = examples.by_name(workload)
    with progress(f"Optimising and timing {source}"), examples.named_on_failure(workload):
        return benchmark_generation(
            workload.model, inputs, given["generate"], given["seconds"], progress=False, **settings
        )


def as_json(source: str, result: GenerationBenchmark) -> dict[str, Any]:
    timings = {
        name: dataclasses.asdict(timing) | {"tokens_per_second": timing.tokens_per_second}
        for name, timing in (("original", result.original), ("optimized", result.optimized))
    }
    figures = ("speedup", "same_tokens", "mismatch", "first_answer_seconds", "threads")
    return {"model": source, **timings, **{name: getattr(result, name) for name in figures}}
