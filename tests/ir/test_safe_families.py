"""Every op in a family that safety rests on has that family's trait."""

import math

import pytest
import torch
from ir.op_calls import SHAPE, results

from fxfusion import ops

pytestmark = pytest.mark.filterwarnings("ignore:The use of `x.T`")


def own(family):
    return [name for name in family if "::" not in name]


def operands():
    return torch.randn(SHAPE), torch.randn(SHAPE)


def with_some(tensor, number):
    changed = tensor.clone()
    changed[0, 0, 0, :2] = changed[1, 1, 5, 7] = number
    return changed


def variants(numbers):
    """For the first operand and then the second, the pairs of operands that hold each of the numbers."""
    x, y = operands()
    return [(with_some(x, n), y) for n in numbers], [(x, with_some(y, n)) for n in numbers]


LAYOUTS = [
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.mT.contiguous().mT,
    lambda x: torch.cat([x, x], -1)[..., 16:],
    lambda x: torch.stack([x, x], -1)[..., 1],
]


@pytest.mark.parametrize("name", own(ops.ANY_LAYOUT))
def test_any_layout(name):
    x, y = operands()
    for layout in LAYOUTS:
        actual = results(name, layout(x), layout(y))
        torch.testing.assert_close(actual, results(name, x, y), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("name", own(ops.KEEPS_NAN))
def test_keeps_nan(name):
    for with_nan, *with_numbers in variants([math.nan, 0.0, 6.0]):
        for pair in with_numbers:
            for expected, actual in zip(results(name, *with_nan), results(name, *pair)):
                if expected.is_floating_point():
                    known = ~expected.isnan()
                    torch.testing.assert_close(actual[known], expected[known])


@pytest.mark.parametrize("name", own(ops.CONTINUOUS_AT_ZERO | ops.IGNORES_ZERO_SIGN))
def test_the_sign_of_zero(name):
    for plus, minus in variants([0.0, -0.0]):
        for expected, actual in zip(results(name, *plus), results(name, *minus)):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
            if name in ops.IGNORES_ZERO_SIGN and expected.is_floating_point():
                assert torch.equal(actual[actual == 0].signbit(), expected[actual == 0].signbit())
