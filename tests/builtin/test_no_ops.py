from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops
from torch.export import Dim

from fxfusion.testing import assert_fires, assert_refused

fires = partial(assert_fires, "builtin.RemoveNoOps")
refused = partial(assert_refused, "builtin.RemoveNoOps")


def around(step):
    return Fn(lambda m, x: step(m, x.sin()).cos(), zeros=torch.zeros(4), ones=torch.ones(4))


def square(dtype=torch.float32):
    return (torch.randn(4, 4, dtype=dtype),)


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: m.zeros + x,
        lambda m, x: x - 0.0,
        lambda m, x: x + torch.zeros_like(x),
        lambda m, x: m.ones * x,
        lambda m, x: x / 1,
        lambda m, x: x**1,
        lambda m, x: F.dropout(x, 0.5, training=False),
        lambda m, x: x.reshape(-1, 4),
        lambda m, x: x.expand(-1, 4),
        lambda m, x: x.repeat(1, 1),
        lambda m, x: x.permute(0, -1),
        lambda m, x: x.transpose(1, -1),
        lambda m, x: x.movedim(1, -1),
        lambda m, x: torch.cat([x]),
        lambda m, x: F.pad(x, (0, 0)),
        lambda m, x: x.to(torch.float32, copy=True),
        lambda m, x: x.clone(),
    ],
)
def test_removed(step):
    result = fires(around(step), square(), dynamic_shapes=({0: Dim("n")},))
    assert ops(result.module) == {"sin": 1, "cos": 1}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_dtypes_and_gradients(dtype):
    fires(around(lambda m, x: (x + 0) * 1), square(dtype), times=2, gradients=True)


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: 0 - x,
        lambda m, x: m.ones / x,
        lambda m, x: torch.add(m.zeros, x, alpha=2),
        lambda m, x: torch.div(x, 1, rounding_mode="floor"),
        lambda m, x: x + torch.arange(4),
        lambda m, x: x.transpose(0, 1),
        lambda m, x: x.mT,
        lambda m, x: F.pad(x, (1, -1)),
        lambda m, x: F.dropout(x, 0.5, training=True),
    ],
)
def test_lookalikes_stay(step):
    fires(around(step), square(), times=0)


@pytest.mark.parametrize(
    "step", [lambda m, x: x + m.zeros.double(), lambda m, x: x[:, :1] + m.zeros, lambda m, x: x.long() * 1.0]
)
def test_broadcast_and_promotion(step):
    refused(around(step), square(), "shape or dtype")


def writes_to_the_original(m, x):
    copy = x.clone()
    x.add_(1)
    return copy * x


def writes_to_the_copy(m, x):
    copy = x + 0
    copy[0].add_(1)
    return copy * x


@pytest.mark.parametrize(
    "forward",
    [writes_to_the_original, writes_to_the_copy, lambda m, x: x * 1, lambda m, x: (y := x.sin(), y + 0)],
)
def test_copy_that_matters(forward):
    refused(Fn(forward), square(), "aliasing")


@pytest.mark.parametrize(
    "forward", [lambda m, x: torch.atan2(x + 0, x - 1), lambda m, x: (x + 0).flatten().reciprocal().tanh()]
)
def test_sign_of_zero(forward):
    refused(Fn(forward), (torch.tensor([[-0.0, 1.0]]),), "-0.0")
