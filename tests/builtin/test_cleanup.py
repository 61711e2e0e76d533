import pytest
import torch
from helpers import Fn, ops, weight
from torch import fx
from torch.export import Dim

from fxfusion.testing import assert_fires, assert_refused

DEAD, CONSTANTS, COMMON = "builtin.DeadCode", "builtin.FoldConstants", "builtin.CommonSubexpressions"


def square():
    return (torch.randn(4, 4),)


def test_dead_chain_goes():
    def forward(x):
        x.sin().cos()
        return x.relu()

    result = assert_fires(DEAD, fx.symbolic_trace(forward), square())
    assert ops(result.module) == {"relu": 1}


def test_effects_are_not_dead():
    def forward(m, x):
        x.add_(1)
        torch.rand(4)
        return torch.rand(4)

    assert ops(assert_fires(DEAD, Fn(forward), square(), times=0).module) == {"add": 1, "rand": 2}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_constant_chain_is_computed_once(dtype):
    model = Fn(lambda m, x: x @ (m.w.T * 2 + torch.arange(4)).tanh(), w=weight(4, 4, dtype=dtype))
    inputs = (torch.randn(4, 4, dtype=dtype),)
    result = assert_fires(CONSTANTS, model, inputs, dynamic_shapes=({0: Dim("n")},))
    assert ops(result.module) == {"matmul": 1}


def test_unfrozen_weights_are_no_constants():
    assert_fires(
        CONSTANTS, Fn(lambda m, x: x @ m.w.tanh(), w=weight(4, 4)), square(), times=0, gradients=True
    )


def counts_calls(m, x):
    m.state.add_(1)
    return x * m.state.sin()


@pytest.mark.parametrize(
    "forward",
    [
        counts_calls,
        lambda m, x: x + torch.rand(4),
        lambda m, x: x + m.state.repeat(1 << 17, 4, 1),
    ],
    ids=["updated", "random", "large"],
)
def test_what_is_not_folded(forward):
    assert_fires(CONSTANTS, Fn(forward, state=torch.randn(4)), square(), times=0)


def test_dynamic_size_is_no_constant():
    model = Fn(lambda m, x: x + torch.arange(x.shape[0])[:, None])
    assert_fires(CONSTANTS, model, square(), times=0, dynamic_shapes=({0: Dim("n")},))


def test_returned_constant_stays_a_new_tensor():
    assert_refused(CONSTANTS, Fn(lambda m, x: (x + 1, m.w * 2), w=weight(4)), square(), "aliasing")


def test_repeats_are_reused():
    model = Fn(lambda m, x: x.sin().cos() * torch.cos(torch.sin(x)) + x.max(0)[0] * x.max(0)[0])
    result = assert_fires(COMMON, model, square(), times=3, gradients=True)
    assert ops(result.module)["sin"] == ops(result.module)["cos"] == ops(result.module)["max"] == 1


def writes_between(m, x):
    before = x.sin()
    x.add_(1)
    return before + x.sin()


@pytest.mark.parametrize(
    "forward",
    [
        writes_between,
        lambda m, x: torch.rand_like(x) - torch.rand_like(x),
        lambda m, x: ((n := x.long()) * 2).neg() + (n * 2.0).neg(),
        lambda m, x: (x * 0.0).signbit() ^ (x * -0.0).signbit(),
    ],
    ids=["mutation", "random", "2 and 2.0", "signed zero"],
)
def test_lookalikes_stay(forward):
    assert_fires(COMMON, Fn(forward), square(), times=0)


def test_two_outputs_stay_two_tensors():
    assert_refused(COMMON, Fn(lambda m, x: (x.sin(), x.sin())), square(), "aliasing")
