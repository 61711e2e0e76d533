"""Tells a wrong result from that of a computation that magnifies rounding errors."""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from fxfusion.diagnostics.checkpoint import Checkpoint
from fxfusion.diagnostics.noise import MARGIN, RUNS, Noise, floats_in
from fxfusion.diagnostics.observation import observe
from fxfusion.support.comparison import largest_error
from fxfusion.testing.equivalence import gradients_of


def rounding_tolerance(model: nn.Module, inputs: tuple[Any, ...], gradients: bool = False) -> float:
    """The error, as a share of a result's size, that another order of the same arithmetic can explain.

    With ``gradients``, the results are the gradients.
    """
    held = floats_in([inputs, list(model.parameters()), list(model.buffers())])
    least = max((torch.finfo(tensor.dtype).eps for tensor in held), default=0.0)

    def run(seed: int | None) -> list[torch.Tensor]:
        def around() -> Any:
            return nullcontext() if seed is None else Noise(seed, least)

        if gradients:
            trained = [name for name, held in model.named_parameters() if held.requires_grad]
            return list(gradients_of(model, (inputs, {}), trained, around).values())
        seen = observe(Checkpoint(model), (inputs, {}), 1, around)
        return floats_in([seen.outputs, seen.inputs])

    exact, largest = run(None), 0.0
    for seed in range(RUNS):
        for wanted, found in zip(exact, run(seed)):
            error, scale = largest_error(wanted, found)
            largest = max(largest, error / scale if scale else math.inf if error else 0.0)
    return MARGIN * largest
