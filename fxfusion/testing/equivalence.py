"""Runs a model and the module that was built from it, and compares all that a caller can observe."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fxfusion.ir.desc import has_order, same_strides
from fxfusion.shapes.layouts import axis_order
from fxfusion.support.comparison import difference, largest_error, tolerance_for
from fxfusion.support.module_copies import named_tensors, structural_copy
from fxfusion.support.torch_internals import pytree, storage_id


@dataclass
class Observation:
    outputs: list[Any]  # one for each call
    inputs: Any  # as the first call left them
    state: dict[str, torch.Tensor]  # as the last call left it
    overlaps: set[str]


def difference_from_eager(
    model: Any,
    module: nn.Module,
    args: Any,
    kwargs: Any = None,
    tolerance: float | None = None,
    gradients: bool = False,
    strides: bool = False,
) -> str | None:
    """None if ``module`` behaves as ``model`` does, and otherwise the first difference. Changes neither."""
    eager = model.module() if isinstance(model, ExportedProgram) else model
    inputs = tuple(args), dict(kwargs or {})
    expected = observe(structural_copy(eager, lambda tensor: tensor), inputs)
    actual = observe(module, inputs, calls=len(expected.outputs))
    if found := difference(expected.outputs[0], actual.outputs[0], tolerance):
        return found
    if found := difference(expected.outputs[1:], actual.outputs[1:], tolerance):
        return f"the second call differs: {found}"
    if found := _named_difference(_labelled(expected.inputs), _labelled(actual.inputs), tolerance):
        return f"the inputs are left in another state: {found}"
    shared = {name: tensor for name, tensor in expected.state.items() if name in actual.state}
    if found := _named_difference(shared, actual.state, tolerance):
        return f"the model's tensors are left in another state: {found}"
    for pair in sorted(expected.overlaps ^ actual.overlaps):
        return f"{pair} {'no longer' if pair in expected.overlaps else 'now'} share memory"
    if strides and (found := _stride_difference(expected.outputs[0], actual.outputs[0])):
        return found
    return _gradient_difference(eager, module, inputs, tolerance) if gradients else None


def observe(module: nn.Module, inputs: Any, calls: int | None = None) -> Observation:
    """A module that updates its state is called twice, since only the second call shows the update."""
    with _undoing_effects(module) as before, torch.no_grad():
        args, kwargs = given = _copied(inputs)
        first = module(*args, **kwargs)
        overlaps = _overlaps(given, first)
        outputs = [_copied(first)]
        if calls == 2 or (calls is None and _changed(module, before)):
            args, kwargs = _copied(inputs)
            outputs.append(_copied(module(*args, **kwargs)))
        state = _copied(_changed(module, before))
    return Observation(outputs, given, before | state, overlaps)


@contextmanager
def _undoing_effects(module: nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Restores the module's tensors, which it may share with the caller's model, and the random state."""
    held = {name: t for name, t in named_tensors(module) if t.layout == torch.strided}
    before = {name: tensor.detach().clone() for name, tensor in held.items()}
    try:
        with torch.random.fork_rng():
            yield before
    finally:
        for name, tensor in held.items():
            if not _identical(tensor, before[name]):
                tensor.data.copy_(before[name])


def _identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a, b) or (a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all()))


def _changed(module: nn.Module, before: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {
        name: t for name, t in named_tensors(module) if name in before and not _identical(t, before[name])
    }


def _copied(nest: Any) -> Any:
    """Unlike clones, these copies keep their strides and the memory that they share."""
    memo: dict[Any, Any] = {}
    return pytree.tree_map_only(torch.Tensor, lambda tensor: copy.deepcopy(tensor.detach(), memo), nest)


def _tensors(prefix: str, nest: Any) -> dict[str, torch.Tensor]:
    found = pytree.tree_flatten_with_path(nest)[0]
    return {prefix + pytree.keystr(path): item for path, item in found if torch.is_tensor(item)}


def _labelled(inputs: Any) -> dict[str, torch.Tensor]:
    return _tensors("input", inputs[0]) | _tensors("input", inputs[1])


def _named_difference(
    expected: dict[str, Any], actual: dict[str, Any], tolerance: float | None
) -> str | None:
    for name, tensor in expected.items():
        if found := difference(tensor, actual[name], tolerance):
            return f"{name}: {found}"
    return None


def _overlaps(inputs: Any, outputs: Any) -> set[str]:
    tensors = _labelled(inputs) | _tensors("output", outputs)
    return {
        f"{name} and {other_name}"
        for (name, tensor), (other_name, other) in itertools.combinations(tensors.items(), 2)
        if storage_id(tensor) == storage_id(other) and torch.isin(_places(tensor), _places(other)).any()
    }


def _places(tensor: torch.Tensor) -> torch.Tensor:
    """The byte at which each element starts. Two slices of one buffer need not overlap."""
    starts = torch.arange(0, tensor.untyped_storage().nbytes(), tensor.element_size())
    return starts.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).flatten()


def _stride_difference(expected: Any, actual: Any) -> str | None:
    for (name, wanted), found in zip(_tensors("output", expected).items(), _tensors("", actual).values()):
        if wanted.numel() and has_order(wanted, axis_order(wanted)) and not same_strides(wanted, found):
            return f"{name} has the strides {found.stride()}, not {wanted.stride()}"
    return None


def _gradient_difference(
    eager: nn.Module, module: nn.Module, inputs: Any, tolerance: float | None
) -> str | None:
    trained = [name for name, held in module.named_parameters(remove_duplicate=False) if held.requires_grad]
    expected = gradients_of(structural_copy(eager, lambda tensor: tensor), inputs, trained)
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


def gradients_of(module: nn.Module, inputs: Any, parameters: list[str]) -> dict[str, torch.Tensor]:
    """Of a randomly weighted sum of the outputs: a plain sum would hide errors behind a softmax or a norm."""
    leaves = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), inputs
    )
    held = dict(module.named_parameters(remove_duplicate=False))
    sources = {name: leaf for name, leaf in _labelled(leaves).items() if leaf.requires_grad}
    sources |= {name: held[name] for name in parameters if name in held}
    generator = torch.Generator().manual_seed(0)
    with _undoing_effects(module), torch.enable_grad():
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, leaves)  # a leaf cannot be written to
        outputs = list(_tensors("", module(*args, **kwargs)).values())
        weights = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
        pairs = [(output, weight) for output, weight in zip(outputs, weights) if output.requires_grad]
        if not pairs or not sources:
            return {}
        ends, seeds = zip(*pairs)
        return dict(
            zip(sources, torch.autograd.grad(ends, list(sources.values()), seeds, materialize_grads=True))
        )
