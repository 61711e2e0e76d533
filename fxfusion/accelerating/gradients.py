"""Makes ``backward`` through a frozen graph an error, where it would otherwise leave gradients out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fxfusion.support.errors import InputError


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor, *results: torch.Tensor) -> Any:
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise InputError(
            "This result came from a graph of fxfusion.accelerate, which has no gradients for the weights. "
            "Call train() on the accelerated model first, or use the original model."
        )


def without_backward(results: Sequence[Any], parameter: torch.Tensor) -> list[Any]:
    """The results as depending on the parameter, which they do in eager mode."""
    places = [
        i for i, x in enumerate(results) if torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())
    ]
    marked = dict(zip(places, _Frozen.apply(parameter, *(results[i] for i in places)))) if places else {}
    return [marked.get(i, x) for i, x in enumerate(results)]
