"""Runs the passes on a Llama of 7B parameters on the meta device, and prints the peak memory of the process.

python benchmarks/large_model.py
"""

from __future__ import annotations

import resource
import sys

import click
import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

import fxfusion
from fxfusion.driver.runner import RunResult


def meta_llama(layers: int) -> nn.Module:
    """LlamaConfig's defaults are the sizes of the 7B model."""
    with torch.device("meta"):
        config = LlamaConfig(num_hidden_layers=layers)
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def rewrite(model: nn.Module, tokens: int = 128) -> RunResult:
    ids = torch.zeros(1, tokens, dtype=torch.long, device="meta")
    return fxfusion.PassRunner(target="portable").run(model, ids, {"use_cache": False})


@click.command(help=__doc__)
@click.option("--layers", default=32, show_default=True, type=click.IntRange(1))
def main(layers: int) -> None:
    model = meta_llama(layers)
    click.echo(rewrite(model).report)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    click.echo(f"{sum(p.numel() for p in model.parameters()):,} parameters, peak memory {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
