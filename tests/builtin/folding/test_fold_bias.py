from functools import partial

import pytest
import torch
from helpers import Fn, ops, weight
from torch import nn
from torch.export import Dim

from fxfusion.testing import assert_fires, assert_refused

fires = partial(assert_fires, "builtin.FoldBias")
refused = partial(assert_refused, "builtin.FoldBias")


def layers(forward):
    return Fn(
        forward,
        conv=nn.Conv2d(4, 4, 1),
        up=nn.ConvTranspose2d(4, 4, 2, groups=2, bias=False),
        linear=nn.Linear(4, 4),
        c=weight(4, 1, 1),
        row=weight(4),
    )


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.conv(x) + m.c,
        lambda m, x: m.row + m.linear(x),
        lambda m, x: m.up(x) - m.c,
        lambda m, x: m.up(x) + 1.5,
        lambda m, x: torch.add(m.conv(x), m.c, alpha=3),
        lambda m, x: m.conv(x).permute(0, 2, 3, 1) + m.row,
        lambda m, x: m.linear(x).mT.movedim(2, 1) + m.c,
        lambda m, x: torch.dropout(m.conv(x).transpose(1, 3).contiguous().view(-1, 4), 0.5, False) + m.row,
        lambda m, x: m.conv(x)[:, :, 1:, 0].clone() + True,
        lambda m, x: torch.addmm(m.row, x.view(-1, 4), m.linear.weight).view(x.shape) + m.c.flatten(),
    ],
)
def test_joins_the_bias(forward):
    result = fires(layers(forward), (torch.randn(4, 4, 4, 4),), dynamic_shapes=({0: Dim("n")},))
    assert not {"add", "sub"} & set(ops(result.module))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_chain_in_other_dtypes(dtype):
    model = layers(lambda m, x: m.conv(x) + m.c - 2).to(dtype)
    assert ops(fires(model, (torch.randn(4, 4, 4, 4, dtype=dtype),), times=2).module) == {"conv2d": 1}


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: m.conv(x) + m.row, "channel axis"),
        (lambda m, x: m.linear(x) + m.c, "channel axis"),
        (lambda m, x: m.conv(x) + m.c.double(), "shape or dtype"),
        (lambda m, x: m.conv(x) + m.c[..., None, None], "shape or dtype"),
        (lambda m, x: ((y := m.conv(x)) + m.c, y), "outside user"),
    ],
)
def test_refuses(forward, reason):
    refused(layers(forward), (torch.randn(4, 4, 4, 4),), reason)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.c - m.conv(x),
        lambda m, x: 1 - m.conv(x),
        lambda m, x: torch.add(m.c, m.conv(x), alpha=3),
        lambda m, x: m.conv(x).relu() + m.c,
        lambda m, x: torch.addmm(m.row, x[0, 0], m.linear.weight, beta=2) + 1,
    ],
)
def test_other_sums_stay(forward):
    fires(layers(forward), (torch.randn(4, 4, 4, 4),), times=0)


def test_unfrozen_bias_keeps_its_gradient():
    refused(layers(lambda m, x: m.conv(x) + 1), (torch.randn(4, 4, 4, 4),), "frozen", gradients=True)
