"""Large numbers that say nothing do not hide the error of the others."""

import math

import pytest
import torch

from fxfusion.budget.error import Measure, error_of, squares_of

FILLS = [-100, -1e4, -1e9, torch.finfo().min, -math.inf, 1e9]
DISGUISES = {
    **{f"filled with {fill:g}": lambda y, mask, fill=fill: y.masked_fill(mask, fill) for fill in FILLS},
    **{f"{fill:g} added": lambda y, mask, fill=fill: y + torch.where(mask, fill, 0) for fill in FILLS},
    "two fills": lambda y, mask: y.masked_fill(mask, -1e4).masked_fill(mask & mask.flip(1), -1e30),
    "fill and shift": lambda y, mask: y.masked_fill(mask, -1e4) - y[:, :1],
    "offset": lambda y, mask: y + 1000,
    "offset and fill": lambda y, mask: (y + 1000).masked_fill(mask, -1e9),
    "offset of each column": lambda y, mask: y + 50 * torch.arange(y.shape[1]),
    "offset of each row": lambda y, mask: y + 50 * torch.arange(len(y))[:, None],
}


def measured(disguise, *masked):
    y, noise = torch.randn(2, 32, 200)
    return error_of([squares_of(disguise(y, *masked), disguise(y + noise / 100, *masked))])


@pytest.mark.parametrize("share", [0.01, 0.9])
@pytest.mark.parametrize("name", DISGUISES)
def test_masks_and_offsets(name, share):
    assert 0.008 < measured(DISGUISES[name], torch.rand(32, 200) < share) < 0.013


@pytest.mark.parametrize("scale", [1e-20, 1, 30, 1e4, 1e25])
def test_the_scale_of_an_ordinary_output_does_not_matter(scale):
    assert measured(lambda y: y * scale) == pytest.approx(0.01, rel=0.05)


def test_outliers_must_be_right_too():
    expected = torch.cat([torch.randn(100), torch.tensor([1e6, 3e6])])
    actual = torch.cat([expected[:100], 1.5 * expected[100:]])
    assert error_of([squares_of(expected, actual)]) == pytest.approx(0.5)
    assert error_of([squares_of(torch.tensor([1, -math.inf]), torch.tensor([1.0, 0]))]) == math.inf


def test_one_huge_call_does_not_hide_the_others():
    y = torch.randn(50)
    calls = [squares_of(y, 2 * y)] * 4 + [squares_of(1e6 * y, 1.000001e6 * y)]
    assert error_of(calls) > 0.1


def test_of_scores_the_offset_of_a_row_is_neither_signal_nor_error():
    scores, noise = torch.randn(2, 3, 1000)
    scores[:, :50] = -torch.inf
    found = Measure(of_scores=True)(scores + 8, scores + noise / 10 + torch.randn(3, 1))
    assert error_of([found]) == pytest.approx(0.1, rel=0.1)
