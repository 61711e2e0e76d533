"""Makes ``backward`` through a frozen graph an error, where it would otherwise leave gradients out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fxfusion.errors import InputError


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, results: list[torch.Tensor], *weights: torch.Tensor) -> Any:
        ctx.message = message
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise InputError(ctx.message)


def without_backward(
    results: Sequence[Any], places: Sequence[int], weights: Sequence[torch.Tensor], message: str
) -> list[Any]:
    """Those at ``places`` depend on all the weights, so that asking for the gradient of any of them raises."""
    marked = _Frozen.apply(message, [results[i] for i in places], *weights) if places else ()
    by_place = dict(zip(places, marked))
    return [by_place.get(i, x) for i, x in enumerate(results)]
