"""Resizing and resampling. Places are worked out in float32, as torch's kernels do."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from fxfusion.targets.codegen.forms.pointwise import apply
from fxfusion.targets.codegen.forms.table import ANY, Call, fixed, form, require
from fxfusion.targets.codegen.ir.expressions import A, B, C, D, Expression, Op
from fxfusion.targets.codegen.ir.sizes import Size
from fxfusion.targets.codegen.ir.tensors import (
    Counting,
    Filled,
    LookedUp,
    Tensor,
    Use,
    hinted,
    permuted,
    reread,
    reshaped,
    resized,
    shifted,
)

# torch finds the source in floating point, which is exact for these.
_EXACT_RATIOS = [ratio for power in range(24) for ratio in ((2**power, 1), (1, 2**power))]
_NEAR, _FAR = (1.25 * A - 2.25) * A * A + 1, ((-0.75 * A + 3.75) * A - 6) * A + 3
# For each tap, counted from the pixel before the place: its weight, given its distance from the place.
_LINEAR = {0: 1 - A, 1: 1 - A}
_CUBIC = {-1: _FAR, 0: _NEAR, 1: _NEAR, 2: _FAR}


@form("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
def _nearest(call: Call, input: Tensor, output_size: Any, scale_factors: Any) -> Tensor:
    input = reread(input)
    for axis, new, factor in _axes(call, input, scale_factors):
        old = input.shape[axis]
        up, down = next(((a, b) for a, b in _EXACT_RATIOS if old * a == new * b), (0, 1))
        if up and factor in (None, up / down):
            input = shifted(input, axis, new, lambda i, up=up, down=down: i * down // up)  # type: ignore[misc]
        else:
            place = apply(call, A * B, _counted(new), _step(call, old, new, factor))
            input = _along(input, axis, _index(call, place, 0, old))
    return input


for _names, _taps in (("linear1d bilinear2d trilinear3d", _LINEAR), ("bicubic2d", _CUBIC)):

    @form(" ".join(f"upsample_{name}" for name in _names.split()))
    def _interpolated(
        call: Call, input: Tensor, output_size: Any, align_corners: bool, scale_factors: Any,
        taps: dict[int, Expression] = _taps,
    ) -> Tensor:  # fmt: skip
        """One axis after another, the last one first, while there are fewest rows to look up in."""
        for axis, new, factor in reversed(_axes(call, input, scale_factors)):
            x, old = hinted(input, Use.STORED), input.shape[axis]
            if align_corners:
                place = apply(call, A * Op.SELECT(C > 0, B / C, 0), _counted(new), old - 1, new - 1)
            else:
                formula = B * (A + 0.5) - 0.5
                formula = formula if taps is _CUBIC else Op.AT_LEAST(formula, 0)
                place = apply(call, formula, _counted(new), _step(call, old, new, factor))
            before = apply(call, Op.AT_MOST(Op.FLOOR(A), B), place, old - 1)
            terms = []
            for tap, weight in taps.items():
                distance = apply(call, Op.MAGNITUDE(Op.AT_MOST(A - B, 1) - tap), place, before)
                weights = hinted(apply(call, weight, distance), Use.STORED)
                shape = [new, *[1] * (x.ndim - axis - 1)]
                terms.append((_along(x, axis, _index(call, before, tap, old)), reshaped(weights, shape)))
            input = _weighted_sum(call, terms)
        return input


def _axes(call: Call, x: Tensor, factors: Sequence[float] | None) -> list[tuple[int, Size, float | None]]:
    """Each with its new size, and the factor that was asked for."""
    fixed(*factors or ())
    return [(axis, call.shape[axis], factors[axis - 2] if factors else None) for axis in range(2, x.ndim)]


def _counted(size: Size) -> Tensor:
    return Counting([size], torch.float32, lambda index: index[0])


def _step(call: Call, old: Size, new: Size, factor: float | None) -> Tensor | float:
    """How far apart two pixels of the result lie in the input."""
    if factor is None:
        return apply(call, A / B, Filled([], call.dtype, old), new)
    # Where the size stays or doubles, some of torch's kernels go by that, and others by the factor.
    if type(old) is int and type(new) is int:
        require(new not in (old, 2 * old) or old * factor == new, "torch's kernels disagree on this factor")
    elif factor not in (1, 2):
        call.need((new - old) * (new - old) * (new - 2 * old) * (new - 2 * old))
    return 1 / factor


def _index(call: Call, place: Tensor, shift: int, size: Size) -> Tensor:
    """The pixel so far on, or the nearest one that exists."""
    whole = apply(call, Op.TRUNCATED(A, 64), place, dtype=torch.int64, within=torch.float32)
    return apply(call, Op.LEAST(Op.MOST(A + shift, 0), B), whole, size - 1, dtype=torch.int64)


def _along(x: Tensor, axis: int, index: Tensor) -> Tensor:
    shape = resized(x.shape, axis, index.shape[0])
    return LookedUp(shape, x.dtype, x, {axis: index}, lambda i: ([i[axis]], i), keeps_order=True)


def _weighted_sum(call: Call, terms: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    total = apply(call, A * B, *terms[0])
    for term in terms[1:]:
        total = apply(call, Op.MULTIPLY_ADD(A, B, C), *term, total)
    return total


@form("grid_sampler")
def _grid_sample(
    call: Call, input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    require(input.ndim == 4 and interpolation_mode == 0, "it is not bilinear, on images")
    require(padding_mode in (0, 1), "it reflects")
    x, grid, sides = hinted(input, Use.STORED), reread(grid), []
    for axis, size in ((2, x.shape[2]), (3, x.shape[3])):
        given = reshaped(shifted(grid, 3, 1, lambda _, axis=axis: 3 - axis), [x.shape[0], 1, *call.shape[2:]])  # type: ignore[misc]
        formula = (
            (Op.FINITE_ONLY(A) + 1) * ((B - 1) / 2)
            if align_corners
            else (Op.FINITE_ONLY(A) + 1) * (B / 2) - 0.5
        )
        ends = (0, size - 1) if padding_mode else (-2, size + 1)
        place = hinted(apply(call, Op.AT_MOST(Op.AT_LEAST(formula, C), D), given, size, *ends), Use.STORED)
        before = apply(call, Op.FLOOR(A), place)
        inside = [(B + tap >= 0) & (B + tap < C) | Op.UNEQUAL(A, A) for tap in (0, 1)]  # or NaN
        sides.append([
            (_index(call, before, tap, size), apply(call, Op.SELECT(inside[tap], weight, -1), place, before, size))
            for tap, weight in enumerate((1 - (A - B), A - B))
        ])  # fmt: skip
    terms = []
    for (rows, down), (columns, across) in itertools.product(*sides):
        weight = hinted(apply(call, Op.SELECT((A < 0) | (B < 0), -1, A * B), down, across), Use.STORED)
        corner = LookedUp(call.shape, x.dtype, x, {2: rows, 3: columns}, lambda i: (list(i), i))
        # A weight below 0 marks a corner that lies outside.
        terms.append((apply(call, Op.SELECT(B < 0, 0, A), corner, weight), weight))
    return _weighted_sum(call, terms)


@form("pixel_shuffle", ANY)
def _pixel_shuffle(call: Call, input: Tensor, upscale_factor: int) -> Tensor:
    fixed(n := upscale_factor)
    return _shuffled(call, input, [call.shape[-3], n, n, *input.shape[-2:]], (0, 3, 1, 4, 2))


@form("pixel_unshuffle", ANY)
def _pixel_unshuffle(call: Call, input: Tensor, downscale_factor: int) -> Tensor:
    fixed(n := downscale_factor)
    return _shuffled(call, input, [input.shape[-3], call.shape[-2], n, call.shape[-1], n], (0, 2, 4, 1, 3))


def _shuffled(call: Call, x: Tensor, parts: list[Size], axes: Sequence[int]) -> Tensor:
    lead, whole = x.ndim - 3, reshaped(x, [*x.shape[:-3], *parts])
    call.equate([whole.numel], [x.numel])
    return reshaped(permuted(whole, [*range(lead), *(lead + axis for axis in axes)]), call.shape)
