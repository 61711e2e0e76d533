"""Runs a model and the module that was built from it, and compares all that a caller can observe."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fxfusion.diagnostics.checkpoint import Checkpoint
from fxfusion.diagnostics.narrow_runs import NarrowRuns
from fxfusion.diagnostics.observation import (
    Observation,
    Stage,
    labelled,
    leaves_in,
    observe,
    overlap_difference,
    stride_difference,
    tensors_in,
)
from fxfusion.support.comparison import difference, largest_error, tolerance_for
from fxfusion.support.torch_internals import pytree

_STATE = "the model's tensors are left in another state"


def difference_from_eager(
    model: Any,
    module: nn.Module,
    args: Any,
    kwargs: Any = None,
    tolerance: float | None = None,
    gradients: bool = False,
    strides: bool = False,
    steps: int = 0,
    drift: float | None = None,
) -> str | None:
    """None if ``module`` behaves as ``model`` does, and otherwise the first difference. Changes neither.

    ``drift`` takes the place of ``tolerance`` for the L2 norm of a narrow result's error.
    """
    eager = model.module() if isinstance(model, ExportedProgram) else model
    inputs = tuple(args), dict(kwargs or {})
    expected = observe(Checkpoint(eager), inputs)
    actual = observe(Checkpoint(module), inputs, calls=len(expected.outputs))
    narrow = NarrowRuns(partial(observe, Checkpoint(eager), inputs, len(expected.outputs)), _results)
    if found := difference(expected.outputs[0], actual.outputs[0], math.inf):
        return found
    wanted, given = _results(expected), _results(actual)
    for name in [name for name in wanted if name in given or not name.startswith(_STATE)]:
        pair = wanted[name], given.get(name)
        found = difference(*pair, tolerance, steps)
        if (
            found := (None if narrow.excuses(name, *pair) else found)
            if found
            else narrow.drift_problem(name, *pair, tolerance if drift is None else drift)
        ):
            return found if name == "output" else f"{name}: {found}"
    if found := overlap_difference(expected, actual):
        return found
    if strides and (found := stride_difference(expected, actual)):
        return found
    return _gradient_difference(eager, module, inputs, tolerance) if gradients else None


def _results(seen: Observation) -> dict[str, Any]:
    results = leaves_in("output", seen.outputs[0])
    for later in seen.outputs[1:]:
        results |= leaves_in("the second call differs: output", later)
    results |= {
        f"the inputs are left in another state: {name}": x for name, x in labelled(seen.inputs).items()
    }
    return results | {f"{_STATE}: {name}": tensor for name, tensor in seen.state.items()}


def _gradient_difference(
    eager: nn.Module, module: nn.Module, inputs: Any, tolerance: float | None
) -> str | None:
    trained = [name for name, held in module.named_parameters(remove_duplicate=False) if held.requires_grad]
    expected = gradients_of(eager, inputs, trained)
    if not expected:
        return "there is no gradient to compare"
    actual = gradients_of(module, inputs, trained)
    largest = max(largest_error(gradient, gradient)[1] for gradient in expected.values())
    for name, wanted in expected.items():
        # A gradient that is zero in theory, such as that of attention's key bias, holds only rounding errors.
        # One that is exactly zero has no scale of its own, and is judged on that of the largest.
        own, limits = largest_error(wanted, wanted)[1], torch.finfo(wanted.dtype)
        noise = (4 * limits.eps if own else tolerance_for(wanted.dtype)) * largest / max(own, limits.tiny)
        if found := difference(
            wanted, actual.get(name, torch.zeros_like(wanted)), max(tolerance or 0, noise)
        ):
            return f"the gradient of {name} differs: {found}"
    return None


def gradients_of(
    module: nn.Module,
    inputs: Any,
    parameters: list[str],
    around: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> dict[str, torch.Tensor]:
    """Of a randomly weighted sum of the outputs: a plain sum would hide errors behind a softmax or a norm."""
    leaves = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), inputs
    )
    generator = torch.Generator().manual_seed(0)

    def work(stage: Stage) -> dict[str, torch.Tensor]:
        held = dict(stage.module.named_parameters(remove_duplicate=False))
        sources = {name: leaf for name, leaf in labelled(leaves).items() if leaf.requires_grad}
        sources |= {name: held[name] for name in parameters if name in held}
        with torch.enable_grad(), stage.mode, around():
            # A leaf cannot be written to.
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, leaves)
            outputs = list(tensors_in("", stage.module(*args, **kwargs)).values())
            weights = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
            pairs = [(output, weight) for output, weight in zip(outputs, weights) if output.requires_grad]
            if not pairs or not sources:
                return {}
            ends, seeds = zip(*pairs)
            return dict(
                zip(sources, torch.autograd.grad(ends, [*sources.values()], seeds, materialize_grads=True))
            )

    return Checkpoint(module).run(work)
