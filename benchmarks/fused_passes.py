"""Times three short passes that end in ``match.fuse()``: ``python -m benchmarks.fused_passes``."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn

import fxfusion
from fxfusion import REG_FUSION_PASS, Match, PatternFusionPass, one_of, pattern
from fxfusion.support.timing import speed_up, time_interleaved

EXAMPLES = Path(__file__).parent.parent / "passes"


@REG_FUSION_PASS(default=False)
class AddNorm(PatternFusionPass):
    @pattern
    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Any:
        total = x + residual
        mean = one_of(total**2, total * total).mean(-1, keepdim=True) + eps
        return weight * one_of(total * mean.rsqrt(), total / mean.sqrt()), total

    def replacement(self, match: Match) -> Any:
        return match.fuse()


def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return weight * (total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)), total


def silu_and_mul(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


class Layer(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


CASES: dict[str, tuple[Callable[..., Any], list[list[int]]]] = {
    "AddNorm": (add_norm, [[512, 2048], [512, 2048], [2048]]),
    "FuseSiLUAndMul": (silu_and_mul, [[512, 2048], [512, 2048]]),
    "FuseRotary": (rotary, [[1, 32, 512, 64], [512, 64], [512, 64]]),
}


def measure(name: str, seconds: float, with_inductor: bool) -> list[Any]:
    function, shapes = CASES[name]
    model, inputs = Layer(function).eval(), tuple(map(torch.randn, shapes))
    alone = fxfusion.benchmark(model, inputs, passes=[name], seconds=seconds)
    if alone.mismatch or alone.report["engine.codegen"].effect_times != 1:
        raise click.ClickException(f"{name} did not give one right kernel:\n{alone}")
    over_inductor = None
    if with_inductor:
        rivals: dict[str, Any] = {
            "fused": fxfusion.optimize(model, inputs, passes=[name]),
            "Inductor": torch.compile(function, dynamic=False),
        }
        with torch.no_grad():
            timings = time_interleaved({key: partial(call, *inputs) for key, call in rivals.items()}, seconds)
        over_inductor = speed_up(timings["fused"], timings["Inductor"])
    times = [alone.original.median * 1e3, alone.optimized.median * 1e3]
    return [f"`{name}`", f"`{shapes[0]}`", *times, alone.speedup, over_inductor]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--seconds", default=3.0, show_default=True, help="Timing for each comparison.")
@click.option("--inductor/--no-inductor", default=True, help="Compare with torch.compile too.")
def main(names: tuple[str, ...], seconds: float, inductor: bool) -> None:
    torch.manual_seed(0)
    for file in ("fuse_silu_and_mul.py", "fuse_rotary.py"):
        fxfusion.load_passes(EXAMPLES / file)
    rows = [measure(name, seconds, inductor) for name in names or CASES]
    headers = ["pass", "input", "unfused ms", "fused ms", "speed-up over unfused", "over Inductor"]
    click.echo(tabulate(rows, headers, "github", floatfmt=("", "", ".3f", ".3f", ".2f", ".2f")))


if __name__ == "__main__":
    main()
