"""Tells a wrong result from that of a computation that magnifies rounding errors."""

from __future__ import annotations

import contextlib
import copy
import math
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxfusion.support.comparison import largest_error
from fxfusion.support.module_copies import structural_copy
from fxfusion.support.torch_internals import pytree, storage_id
from fxfusion.testing.equivalence import gradients_of

_RUNS = 3
_MARGIN = 8


class _Noise(TorchFunctionMode):
    """Moves every new floating-point value by about one rounding error."""

    def __init__(self, seed: int, least: float) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)
        self.least = least

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        read = {storage_id(leaf) for leaf in _floats((args, kwargs))}
        for value in _floats(result):
            if storage_id(value) not in read:
                noise = torch.randn(value.shape, generator=self.generator, dtype=torch.float64)
                moved = value.detach() * (1 + max(self.least, torch.finfo(value.dtype).eps) * noise)
                value.data.copy_(moved.where(moved.to(value.dtype).isfinite(), value.detach()))
        return result


def _floats(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def rounding_tolerance(model: nn.Module, inputs: tuple[Any, ...], gradients: bool = False) -> float:
    """The error, as a share of a result's size, that another order of the same arithmetic can explain.

    With ``gradients``, the results are the gradients.
    """
    held = _floats([inputs, list(model.parameters()), list(model.buffers())])
    least = max((torch.finfo(tensor.dtype).eps for tensor in held), default=0.0)

    def run(seed: int | None) -> list[torch.Tensor]:
        if gradients:
            twin = structural_copy(model, lambda x: x.detach().clone().requires_grad_(x.requires_grad))
            trained = [name for name, held in twin.named_parameters() if held.requires_grad]
            with contextlib.nullcontext() if seed is None else _Noise(seed, least):
                return list(gradients_of(twin, (inputs, {}), trained).values())
        twin, args = structural_copy(model, lambda tensor: tensor.detach().clone()), copy.deepcopy(inputs)
        with torch.no_grad(), torch.random.fork_rng():
            if seed is None:
                return _floats([twin(*args), args])
            with _Noise(seed, least):
                outputs = twin(*args)
        return _floats([outputs, args])

    exact, largest = run(None), 0.0
    for seed in range(_RUNS):
        for wanted, found in zip(exact, run(seed)):
            error, scale = largest_error(wanted, found)
            largest = max(largest, error / scale if scale else math.inf if error else 0.0)
    return _MARGIN * largest
