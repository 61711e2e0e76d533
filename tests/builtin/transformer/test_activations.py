import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, weight

from fxfusion.testing import assert_fires, assert_refused

SLOPE = math.sqrt(2 / math.pi)
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
SPELLINGS = {
    "erf": ("GELU", lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
    "erf, cdf first": ("GELU", lambda x: x * (0.5 * (1 + (x * math.sqrt(0.5)).erf()))),
    "erf, halved last": ("GELU", lambda x: x * (torch.erf(x / 1.41421) + 1) / 2),
    "erf, multiplied out": ("GELU", lambda x: 0.5 * x + 0.5 * x * torch.erf(x * 0.70710678)),
    "erf, tensor constant": ("GELU", lambda x: 0.5 * x * (1 + torch.erf(x / torch.sqrt(torch.tensor(2.0))))),
    "tanh": ("GELU", lambda x: 0.5 * x * (1.0 + torch.tanh(SLOPE * (x + 0.044715 * torch.pow(x, 3.0))))),
    "tanh, products": ("GELU", lambda x: 0.5 * x * (1 + torch.tanh(SLOPE * (x + 0.044715 * x * x * x)))),
    "tanh, factored": ("GELU", lambda x: x * 0.5 * (1 + (0.79788456 * x * (1 + 0.044715 * x * x)).tanh())),
    "tanh as sigmoid": ("GELU", lambda x: x * torch.sigmoid(2 * SLOPE * (x + 0.044715 * x**3))),
    "sigmoid": ("SiLU", lambda x: x * torch.sigmoid(x)),
    "exp": ("SiLU", lambda x: x / (torch.exp(-x) + 1)),
    "relu6": ("Hardswish", lambda x: x * F.relu6(x + 3) / 6),
    "relu6 in place": ("Hardswish", lambda x: x * F.relu6(x + 3.0, inplace=True).div_(6.0)),
    "clamp": ("Hardswish", lambda x: (x / 6 + 0.5).clamp(0, 1) * x),
    "hardsigmoid": ("Hardswish", lambda x: x * F.hardsigmoid(x)),
    "relu6 alone": ("Hardsigmoid", lambda x: F.hardtanh(x + 3, 0.0, 6.0) * (1 / 6)),
    "clamp alone": ("Hardsigmoid", lambda x: torch.clamp((x + 3) / 6, min=0, max=1)),
}
ONE_OF_EACH = ["erf", "tanh", "sigmoid", "relu6", "relu6 alone"]


def applying(function):
    return Fn(lambda self, x: function(x))


def example(dtype=torch.float32):
    return (3 * torch.randn(4, 16, dtype=dtype),)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_becomes_one_op(spelling):
    name, function = SPELLINGS[spelling]
    result = assert_fires(f"builtin.{name}", applying(function), example())
    assert ops(result.module) == {name.lower(): 1}


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("spelling", ONE_OF_EACH)
def test_other_dtypes(spelling, dtype):
    name, function = SPELLINGS[spelling]
    assert_fires(f"builtin.{name}", applying(function), example(dtype))


@pytest.mark.parametrize("spelling", ONE_OF_EACH)
def test_an_arithmetic_operand_with_gradients_and_a_dynamic_batch(spelling):
    name, function = SPELLINGS[spelling]
    model = Fn(lambda self, x: function(2 * x + self.bias), bias=weight(16))
    dims = ({0: torch.export.Dim("batch")},)
    result = assert_fires(f"builtin.{name}", model, example(), dynamic_shapes=dims, gradients=True)
    assert ops(result.module) == {"mul": 1, "add": 1, name.lower(): 1}


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("GELU", lambda x: 0.5 * x * (1 + torch.erf(x / 1.5))),
        ("GELU", lambda x: 0.5 * x * (1 - torch.erf(x / math.sqrt(2)))),
        ("GELU", lambda x: 0.5 * x * (1 + torch.tanh(SLOPE * (x + 0.0447 * x**3)))),
        ("GELU", lambda x: 0.5 * x * (1 + torch.tanh(SLOPE * torch.add(x, 0.044715 * x**3, alpha=3)))),
        ("Hardswish", lambda x: x * F.relu6(x + 2) / 6),
        ("Hardsigmoid", lambda x: F.relu6(x + 3) / 5),
    ],
)
def test_other_constants_are_refused(name, function):
    assert_refused(f"builtin.{name}", applying(function), example(), "other constants")


def test_float64_needs_more_digits():
    model = applying(SPELLINGS["erf, halved last"][1])
    assert_refused("builtin.GELU", model, example(torch.float64), "other constants")


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("GELU", lambda x: 0.5 * x.flip(0) * (1 + torch.erf(x / math.sqrt(2)))),
        ("GELU", lambda x: 0.5 * x * (1 + torch.tanh(SLOPE * (x + 0.044715 * x**2)))),
        ("GELU", lambda x: 0.5 * x * (torch.ones(1, 1, 1) + torch.erf(x / math.sqrt(2)))),
        ("SiLU", lambda x: x * torch.sigmoid(1.702 * x)),
        ("Hardswish", lambda x: x * F.hardtanh(x + 3, 0, 5) / 6),
        ("Hardsigmoid", lambda x: torch.div(F.relu6(x + 3), 6, rounding_mode="floor")),
    ],
)
def test_other_functions_do_not_match(name, function):
    assert_fires(f"builtin.{name}", applying(function), example(), times=0)


def test_integers_stay():
    inputs = (torch.arange(-5, 5),)
    assert_refused("builtin.SiLU", applying(SPELLINGS["sigmoid"][1]), inputs, "floating-point")
    assert_fires("builtin.Hardswish", applying(SPELLINGS["relu6"][1]), inputs, times=0)


def test_a_returned_inner_value_is_refused():
    def forward(self, x):
        cdf = 0.5 * (1 + torch.erf(x / math.sqrt(2)))
        return x * cdf, cdf

    assert_refused("builtin.GELU", Fn(forward), example(), "outside user")


def test_a_write_between_the_two_reads_is_refused():
    def forward(self, x):
        cdf = 0.5 * (1 + torch.erf(x / math.sqrt(2)))
        x[0].add_(1)
        return x * cdf

    assert_refused("builtin.GELU", Fn(forward), example(), "mutation")
