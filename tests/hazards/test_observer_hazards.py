"""A rewrite may lose a NaN or the sign of a zero only where no later op makes another number of it."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops
from torch import nn

import fxfusion
from fxfusion.ir import observers
from fxfusion.testing import assert_fires, assert_refused

SDPA = "scaled_dot_product_attention"


def assert_agrees(model, *inputs, **settings):
    """Wherever the model's answer is not NaN. Gives the native module."""
    for target in ("codegen", "native"):
        module = fxfusion.optimize(model, inputs, **{"target": target} | settings)
        with torch.no_grad():
            expected, actual = model(*inputs), module(*inputs)
        known = ~expected.isnan()
        assert known.any()
        torch.testing.assert_close(actual[known], expected[known], rtol=1e-4, atol=1e-4)
    return module


def written_then_tested(y):
    buffer = torch.zeros(2, *y.shape)
    buffer[0] = y
    return buffer[0].isnan()


READERS = {
    "unequal to itself": lambda y: torch.where(y != y, -1.0, y),
    "comparison": lambda y: y >= 0,
    "far downstream": lambda y: (F.avg_pool2d(y, 2).flatten(1) * 2).exp().nan_to_num(-1),
    "argmax": lambda y: y.flatten(1).argmax(1),
    "indices of a maximum": lambda y: y.flatten(1).max(1).indices,
    "indices of a pool": lambda y: F.max_pool2d(y, 2, return_indices=True)[1],
    "sort": lambda y: y.flatten().sort().values,
    "cast": lambda y: y.bool(),
    "count": lambda y: torch.linalg.vector_norm(y, 0),
    "nanmedian": lambda y: (y + 1).flatten(2).nanmedian(2).values + y.count_nonzero(),
    "through a buffer": written_then_tested,
    "in a branch": lambda y: torch.cond(torch.ones(()) > 0, lambda y: y != y, lambda y: y < 0, (y,)),
}


@pytest.mark.parametrize("reader", READERS)
def test_an_activation_that_loses_nan_stays_outside_in_front_of_an_op_that_would_tell(reader):
    x = torch.randn(1, 2, 4, 4)
    x[0, 0, 1, 1] = math.nan
    model = Fn(lambda self, x: READERS[reader](self.conv(x).relu()), conv=nn.Conv2d(2, 2, 1))
    assert ops(assert_agrees(model, x))["relu"] == 1


@pytest.mark.parametrize(
    "activation", [nn.ReLU(), nn.ReLU6(), nn.Hardsigmoid(), nn.SiLU(), nn.GELU(), nn.Hardswish()], ids=str
)
def test_a_linear_keeps_a_nan_that_is_tested_for(activation):
    x = torch.randn(4, 512)
    x[1, 0] = math.nan
    model = Fn(lambda self, x: self.act(self.layer(x)).isnan(), layer=nn.Linear(512, 512), act=activation)
    assert_agrees(model, x)


def test_ops_that_hand_a_nan_on_leave_the_activations_inside():
    def forward(self, x, mask):
        y = F.max_pool2d(self.conv(self.conv(x).relu()).relu(), 2)
        y = self.layer(y.flatten(1)).relu()
        y = self.conv(y.view(-1, 8, 8, 8)).flatten(1)
        return y.masked_fill(mask.isnan(), -1e9).softmax(-1) / y.norm().clamp_min(1e-12)

    model = Fn(forward, conv=nn.Conv2d(8, 8, 3, padding=1), layer=nn.Linear(512, 512))
    assert ops(assert_agrees(model, torch.randn(4, 8, 16, 16), torch.randn(512)))["relu"] == 0


@pytest.mark.parametrize("hazard", ["masked row", "NaN query"])
@pytest.mark.parametrize("in_region", [False, True])
def test_attention_stays_as_written_in_front_of_a_test_for_nan(hazard, in_region):
    def forward(self, q, k, mask):
        with torch.set_grad_enabled(not in_region and torch.is_grad_enabled()):
            mixed = (q @ k.mT).masked_fill(mask, -math.inf).softmax(-1) @ k
        return (mixed + q.nan_to_num(1.0)).nan_to_num()

    q, k, mask = torch.randn(2, 2, 4, 8), torch.randn(2, 2, 4, 8), torch.zeros(4, 4, dtype=torch.bool)
    if hazard == "masked row":
        mask[1] = True
    else:
        q[0, 0, 1, 0] = math.nan
    assert ops(assert_agrees(Fn(forward), q, k, mask, target="portable"))[SDPA] == 0


def test_attention_keeps_its_kernel_in_front_of_a_test_for_nan():
    q = torch.randn(2, 4, 8)
    q[0, 1, 0] = math.nan
    model = Fn(lambda self, q, k: F.scaled_dot_product_attention(q, k, k).isnan())
    assert_refused("builtin.AttentionLayout", model, (q, torch.randn(2, 4, 8)), "NaN")


@pytest.mark.parametrize(
    "reader",
    [
        lambda y: 1 / y.flip(0),
        lambda y: 1 / y.gather(0, torch.tensor([0, 1])),
        lambda y: y.sinh().signbit(),
        lambda y: y.asin().reciprocal(),
        lambda y: torch.addcdiv(y, y.exp(), y),
        lambda y: torch.float_power(y, -1),
        lambda y: y.digamma(),
        lambda y: torch.complex(-y.exp(), y).sqrt().imag,
    ],
)
def test_an_added_zero_stays_in_front_of_an_op_that_may_read_its_sign(reader):
    assert_agrees(Fn(lambda self, x: reader(x + 0)), torch.tensor([-0.0, 0.5]))


@pytest.mark.parametrize(
    "reader",
    [lambda y: y / y.norm(), lambda y: (y.pow(2).mean() + 1e-6).rsqrt() * y, lambda y: y.softmax(0).rsqrt()],
)
def test_an_added_zero_goes_where_its_sign_is_lost_on_the_way(reader):
    assert_fires("builtin.RemoveNoOps", Fn(lambda self, x: reader(x + 0)), torch.tensor([-0.0, 0.5]))


def test_the_graph_is_walked_once_for_each_sweep(monkeypatch):
    walks, walk = [], observers._observed_nodes
    monkeypatch.setattr(observers, "_observed_nodes", lambda *args: walks.append(1) or walk(*args))
    model = nn.Sequential(*(layer for _ in range(20) for layer in (nn.Conv2d(2, 2, 1), nn.ReLU()))).eval()
    assert ops(fxfusion.optimize(model, torch.randn(1, 2, 2, 2), target="native"))["relu"] == 0
    assert len(walks) == 2  # one for NaN and one for the sign of zero
