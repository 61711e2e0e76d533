"""Checks codegen against eager and times it against native, on architectures of realistic size."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from tabulate import tabulate

from fxfusion.support.timing import speed_up, time_interleaved


@dataclass
class Race:
    architecture: str
    native_ms: float | None = None
    codegen_ms: float | None = None
    speed_up: float | None = None
    left_in_torch: int | None = None
    error: float | None = None  # as a share of the largest reference magnitude
    failure: str | None = None

    def time(self, native: torch.nn.Module, codegen: torch.nn.Module, inputs: dict, seconds: float) -> None:
        calls = {"native": partial(native, **inputs), "codegen": partial(codegen, **inputs)}
        with torch.no_grad():
            timings = time_interleaved(calls, seconds)
        self.native_ms, self.codegen_ms = (timings[name].median * 1e3 for name in calls)
        self.speed_up = speed_up(timings["codegen"], timings["native"])


def markdown(races: Sequence[Race]) -> str:
    headers = ["architecture", "native ms", "codegen ms", "codegen / native", "calls left in torch", "error"]
    rows = [
        (
            r.architecture,
            r.native_ms,
            r.codegen_ms,
            r.speed_up,
            r.left_in_torch,
            r.failure or f"{r.error:.0e}",
        )
        for r in races
    ]
    table = tabulate(rows, headers, "github", floatfmt=("", ".1f", ".1f", ".2f"), disable_numparse=[5])
    summary = f"{sum(race.failure is None for race in races)} of {len(races)} agree with eager."
    if gains := {race.architecture: race.speed_up for race in races if race.speed_up}:
        worst = min(gains, key=gains.__getitem__)
        summary += (
            f" Over `native`, the geometric mean is {statistics.geometric_mean(gains.values()):.2f},"
            f" and the minimum is {gains[worst]:.2f} ({worst})."
        )
    return f"{table}\n\n{summary}"
