"""The error that a budget limits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fxfusion.support.torch_internals import pytree

HELD_OUT_MARGIN = (
    1.5  # on other inputs than the calibration's, an error is over the budget from this multiple on
)
_NUMBERS = torch.Tensor, int, float


class Squares(NamedTuple):
    """Of one output in one call. For whole numbers, counts."""

    wrong: float
    whole: float
    root: float = 0.5


def squares_of(expected: Any, actual: Any, steps: int = 0) -> list[Squares]:
    """Whole numbers may differ by ``steps``."""
    pairs = zip(pytree.tree_leaves(expected), pytree.tree_leaves(actual), strict=True)
    return [
        _squares(torch.as_tensor(a), torch.as_tensor(b), steps) for a, b in pairs if isinstance(a, _NUMBERS)
    ]


def _squares(expected: torch.Tensor, actual: torch.Tensor, steps: int) -> Squares:
    if expected.shape != actual.shape:
        return Squares(math.inf, 1.0)
    if not (expected.is_floating_point() or expected.is_complex()):
        differs = (expected.long() - actual.long()).abs() > (0 if expected.dtype == torch.bool else steps)
        return Squares(differs.sum().item(), expected.numel(), root=1)
    # A mask of the lowest float says nothing of the size of the other elements.
    counts = expected.abs() < torch.finfo(expected.dtype).max / 2
    wrong, whole = (
        x.where(counts, 0).abs().double().square().sum().item() for x in (actual - expected, expected)
    )
    return Squares(math.inf if math.isnan(wrong) else wrong, whole)


def over_budget(expected: Any, actual: Any, max_error: float) -> str | None:
    """For one call that need not have been among the calibration inputs."""
    error = error_of([squares_of(expected, actual)])
    return (
        f"the error is {error:.2g}, and max_error is {max_error:g}"
        if error > HELD_OUT_MARGIN * max_error
        else None
    )


def error_of(calls: Sequence[Sequence[Squares]]) -> float:
    """The largest, over the outputs, of the L2 norm of the error over that of the reference.

    Both norms are taken over all calls together. For whole numbers it is the share that are wrong.
    """
    errors = [0.0]
    for output in zip(*calls):
        wrong, whole = sum(each.wrong for each in output), sum(each.whole for each in output)
        errors.append((wrong / whole) ** output[0].root if whole else math.inf if wrong else 0.0)
    return max(errors)
