"""The error that a budget limits. It is relative, so whatever is large and says nothing must not count as signal."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fxfusion.support.torch_internals import pytree

HELD_OUT_MARGIN = (
    1.5  # on other inputs than the calibration's, an error is over the budget from this multiple on
)
LARGE = 10  # a mask or an offset is larger than this, and so many times as large as what it would hide
MANY_SCORES = 256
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


class Measure(NamedTuple):
    steps: int = 0  # by which whole numbers may differ
    of_scores: bool = False  # a softmax ignores the offset of a row, which swings from token to token

    def counted(self, outputs: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, _centred, outputs) if self.of_scores else outputs

    def __call__(self, expected: Any, actual: Any) -> list[Squares]:
        return squares_of(self.counted(expected), self.counted(actual), self.steps)


def _centred(x: torch.Tensor) -> torch.Tensor:
    """By the median, which masked scores do not move far."""
    if not x.is_floating_point() or x.ndim == 0 or x.shape[-1] < MANY_SCORES:
        return x
    return x.float() - x.float().median(-1, keepdim=True).values.nan_to_num(0, 0, 0)


def _squares(expected: torch.Tensor, actual: torch.Tensor, steps: int) -> Squares:
    if expected.shape != actual.shape:
        return Squares(math.inf, 1.0)
    if not (expected.is_floating_point() or expected.is_complex()):
        differs = (expected.long() - actual.long()).abs() > (0 if expected.dtype == torch.bool else steps)
        return Squares(differs.sum().item(), expected.numel(), root=1)
    wide = torch.promote_types(expected.dtype, torch.float64)
    expected, actual = (torch.atleast_2d(x.detach().to(wide)).flatten(0, -2) for x in (expected, actual))
    errors = (actual - expected).abs().where((actual != expected) & ~expected.isnan(), 0)
    if not errors.isfinite().all():
        return Squares(math.inf, 1.0)
    counts = expected.isfinite()
    sizes = expected.abs().where(counts, 0)
    if not sizes.numel() or sizes.max() <= LARGE:
        return Squares(errors.square().sum().item(), sizes.square().sum().item())
    counts &= sizes <= max(LARGE, sizes.where(errors > 0, 0).max().item())  # a fill comes through unchanged
    is_far = sizes >= _start_of_outliers(sizes[counts])
    usual = _without_offsets(expected, counts & ~is_far).abs()
    wrong, whole = errors[~is_far].square().sum().item(), usual.square().sum().item()
    if far := sizes[counts & is_far].square().sum().item():  # these must be right too, for their own size
        wrong = max(wrong, whole * errors[is_far].square().sum().item() / far)
    return Squares(wrong, whole)


def _start_of_outliers(sizes: torch.Tensor) -> float:
    """The first large size that follows a gap of several octaves. Among few sizes, a narrow gap may be chance."""
    octaves, counts = (x.tolist() for x in sizes[sizes > 0].frexp().exponent.unique(return_counts=True))
    for lower, upper, below in zip(octaves, octaves[1:], itertools.accumulate(counts)):
        gap, start = upper - lower - 1, 2.0 ** (upper - 1)
        if start > LARGE and gap >= 3 and gap * below >= 14:
            return start  # type: ignore[no-any-return]
    return math.inf


def _without_offsets(matrix: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """The elements that count, less the mean of all, of a column or of a row, where that dwarfs their spread."""
    matrix = matrix.where(counts, 0)
    for axis in ((0, 1), 0, 1):
        number = counts.sum(axis, keepdim=True)
        mean = matrix.sum(axis, keepdim=True) / number
        centred = (matrix - mean).where(counts, 0)
        spread = (centred.abs().square().sum(axis, keepdim=True) / number).sqrt()
        matrix = centred.where((number > 1) & (mean.abs() > LARGE * spread.clamp(min=1)), matrix)
    return matrix


def over_budget(expected: Any, actual: Any, max_error: float, of_scores: bool = False) -> str | None:
    """For one call that need not have been among the calibration inputs."""
    error = error_of([Measure(of_scores=of_scores)(expected, actual)])
    return (
        f"the error is {error:.2g}, and max_error is {max_error:g}"
        if error > HELD_OUT_MARGIN * max_error
        else None
    )


def error_of(calls: Sequence[Sequence[Squares]]) -> float:
    """The largest, over the outputs, of the L2 norm of the error over that of the reference.

    Both norms are taken over all calls together, of which none counts as far larger than the median one. For whole
    numbers it is the share that are wrong.
    """
    errors = [0.0]
    for output in zip(*calls):
        most = LARGE**2 * statistics.median_low([each.whole for each in output if each.whole] or [0])
        wrong = sum(each.wrong * (most / each.whole if each.whole > most else 1) for each in output)
        whole = sum(min(each.whole, most) for each in output)
        errors.append((wrong / whole) ** output[0].root if whole else math.inf if wrong else 0.0)
    return max(errors)
