"""Times a training step of a language model with the pass that computes its loss in chunks, and without.

\b
python -m benchmarks.training_step
python -m benchmarks.training_step --model distilbert/distilgpt2 --tokens 512
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import torch
from tabulate import tabulate
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

import fxfusion
from benchmarks.fused_passes import EXAMPLES
from benchmarks.measuring import PeakMemory
from fxfusion.support.comparison import distance
from fxfusion.support.timing import speed_up, time_interleaved

PASS = "ChunkLinearCrossEntropy"


class Loss(nn.Module):
    """Gives the loss alone: the pass is refused where the caller also gets the logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Any:
        return self.model(input_ids=ids, labels=ids, use_cache=False).loss


def _step(module: nn.Module, weights: list[nn.Parameter], ids: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(module(ids), weights)


def _tensor_peak(step: Callable[[], Any]) -> int:
    """The most bytes of new tensors at one time. Resident memory also holds what the allocator has not given back."""
    with torch.autograd.profiler.profile(profile_memory=True) as trace:
        step()
    changes = [each for each in trace.kineto_results.events() if each.name() == "[memory]"]
    return max(itertools.accumulate(each.nbytes() for each in sorted(changes, key=lambda x: x.start_ns())))


@click.command(help=__doc__)
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--tokens", default=1024, show_default=True, type=click.IntRange(2))
@click.option("--seconds", default=60.0, show_default=True, help="Timing for both together.")
def main(name: str, tokens: int, seconds: float) -> None:
    torch.manual_seed(0)
    fxfusion.load_passes(EXAMPLES / "chunk_linear_cross_entropy.py")
    language_model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model, ids = Loss(language_model).train(), torch.randint(language_model.config.vocab_size, (1, tokens))
    chunked: Any = fxfusion.optimize(model, ids, switches={PASS: "on"})
    if chunked.report[PASS].effect_times != 1:
        raise click.ClickException(f"{PASS} did not fire:\n{chunked.report}")
    modules = {"eager": model, "chunked": chunked}
    steps = {key: partial(_step, module, [*model.parameters()], ids) for key, module in modules.items()}
    error = max(map(distance, steps["eager"](), steps["chunked"]()))
    peaks = {}
    for key, step in steps.items():
        with PeakMemory() as memory:
            step()
        peaks[key] = _tensor_peak(step) / 1e6, memory.bytes / 1e6
    timings = time_interleaved(steps, seconds)
    rows = [(key, own.median, speed_up(own, timings["eager"]), *peaks[key]) for key, own in timings.items()]
    headers = "step", "seconds", "speed-up", "peak MB of tensors", "peak MB resident"
    click.echo(tabulate(rows, headers, "github", floatfmt=("", ".2f", ".2f", ".0f", ".0f")))
    click.echo(f"No weight's gradient is further from eager's than {error:.1e} of its norm.")


if __name__ == "__main__":
    main()
