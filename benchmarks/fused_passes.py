"""Times four short passes that end in ``match.fuse()``, in inference and in training.

\b
python -m benchmarks.fused_passes
"""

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
from fxfusion import REG_FUSION_PASS, Match, PatternFusionPass, pattern
from fxfusion.ir.literals import leaves
from fxfusion.support.comparison import difference
from fxfusion.support.timing import speed_up, time_interleaved

EXAMPLES = Path(__file__).parent.parent / "passes"


@REG_FUSION_PASS(default=False)
class RMSNorm(PatternFusionPass):
    @pattern
    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, weight, eps)

    def replacement(self, match: Match) -> Any:
        return match.fuse()


@REG_FUSION_PASS(default=False)
class AddNorm(PatternFusionPass):
    @pattern
    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Any:
        return rms_norm(total := x + residual, weight, eps), total

    def replacement(self, match: Match) -> Any:
        return match.fuse()


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps))


def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return rms_norm(total := x + residual, weight), total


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
    "RMSNorm": (rms_norm, [[512, 2048], [2048]]),
    "AddNorm": (add_norm, [[512, 2048], [512, 2048], [2048]]),
    "FuseSiLUAndMul": (silu_and_mul, [[512, 2048], [512, 2048]]),
    "FuseRotary": (rotary, [[1, 32, 512, 64], [512, 64], [512, 64]]),
}


def _step(function: Callable[..., Any], inputs: tuple[Tensor, ...], seed: Tensor) -> Any:
    results = leaves(function(*inputs))
    return results, torch.autograd.grad(
        results, [x for x in inputs if x.requires_grad], [seed] * len(results)
    )


def measure(name: str, trains: bool, seconds: float, with_inductor: bool) -> list[Any]:
    function, shapes = CASES[name]
    model, inputs = Layer(function).train(trains), tuple(map(torch.randn, shapes))
    for tensor in inputs[: 1 if function is rotary else None]:  # the angles are not learnt
        tensor.requires_grad_(trains)
    fused: Any = fxfusion.optimize(model, inputs, passes=[name])
    rivals: dict[str, Any] = {"unfused": model, "fused": fused}
    rivals |= {"Inductor": torch.compile(function, dynamic=False)} if with_inductor else {}
    seed = torch.randn(shapes[0])
    calls = {
        key: partial(_step, call, inputs, seed) if trains else partial(call, *inputs)
        for key, call in rivals.items()
    }
    if fused.report.left_in_torch or difference(calls["unfused"](), calls["fused"]()):
        raise click.ClickException(f"{name} did not give one right kernel:\n{fused.report}")
    timings = time_interleaved(calls, seconds)
    own = timings.pop("fused")
    times = [timings["unfused"].median * 1e3, own.median * 1e3]
    work = "forward and backward" if trains else "inference"
    return [f"`{name}`", f"`{shapes[0]}`", work, *times, *(speed_up(own, x) for x in timings.values())]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--seconds", default=3.0, show_default=True, help="Timing for each comparison.")
@click.option("--inductor/--no-inductor", default=True, help="Compare with torch.compile too.")
def main(names: tuple[str, ...], seconds: float, inductor: bool) -> None:
    torch.manual_seed(0)
    for file in ("fuse_silu_and_mul.py", "fuse_rotary.py"):
        fxfusion.load_passes(EXAMPLES / file)
    rows = [measure(name, trains, seconds, inductor) for trains in (False, True) for name in names or CASES]
    headers = ["pass", "input", "work", "unfused ms", "fused ms", "speed-up over unfused", "over Inductor"]
    click.echo(tabulate(rows, headers[: len(rows[0])], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
