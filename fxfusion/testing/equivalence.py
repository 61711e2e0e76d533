"""Runs a model and the module that was built from it, and compares all that a caller can observe."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fxfusion.diagnostics.checkpoint import Checkpoint
from fxfusion.diagnostics.observation import (
    Stage,
    labelled,
    observe,
    overlap_difference,
    stride_difference,
    tensors_in,
)
from fxfusion.support.comparison import difference, largest_error, tolerance_for
from fxfusion.support.torch_internals import pytree


def difference_from_eager(
    model: Any,
    module: nn.Module,
    args: Any,
    kwargs: Any = None,
    tolerance: float | None = None,
    gradients: bool = False,
    strides: bool = False,
    steps: int = 0,
) -> str | None:
    """None if ``module`` behaves as ``model`` does, and otherwise the first difference. Changes neither."""
    eager = model.module() if isinstance(model, ExportedProgram) else model
    inputs = tuple(args), dict(kwargs or {})
    expected = observe(Checkpoint(eager), inputs)
    actual = observe(Checkpoint(module), inputs, calls=len(expected.outputs))
    if found := difference(expected.outputs[0], actual.outputs[0], tolerance, steps):
        return found
    if found := difference(expected.outputs[1:], actual.outputs[1:], tolerance, steps):
        return f"the second call differs: {found}"
    if found := _named_difference(labelled(expected.inputs), labelled(actual.inputs), tolerance, steps):
        return f"the inputs are left in another state: {found}"
    shared = {name: tensor for name, tensor in expected.state.items() if name in actual.state}
    if found := _named_difference(shared, actual.state, tolerance, steps):
        return f"the model's tensors are left in another state: {found}"
    if found := overlap_difference(expected, actual):
        return found
    if strides and (found := stride_difference(expected, actual)):
        return found
    return _gradient_difference(eager, module, inputs, tolerance) if gradients else None


def _named_difference(
    expected: dict[str, Any], actual: dict[str, Any], tolerance: float | None, steps: int
) -> str | None:
    for name, tensor in expected.items():
        if found := difference(tensor, actual[name], tolerance, steps):
            return f"{name}: {found}"
    return None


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
            args, kwargs = pytree.tree_map_only(
                torch.Tensor, torch.clone, leaves
            )  # a leaf cannot be written to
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
