"""The kit must fail for each kind of difference, and leave what it is given as it was."""

import copy
import re

import pytest
import torch
from helpers import Fn, weight
from torch import fx, nn, randn
from torch.export import Dim

from fxfusion import REG_DECOMPOSE_PASS, ConfigError, DecomposePass, Reject
from fxfusion.testing import assert_fires, assert_refused
from fxfusion.testing.equivalence import difference_from_eager


def tanh_as(replace, name="Tanh", **registration):
    class Tanh(DecomposePass):
        def replacement(self, node):
            return replace(node["input"])

    return REG_DECOMPOSE_PASS(["tanh"], name=name, **registration)(Tanh)


def by_sigmoid(x):
    return 2 * (2 * x).sigmoid() - 1


def layer():
    return fx.symbolic_trace(Fn(lambda m, x: (x @ m.w).tanh(), w=weight(4, 4)))


@pytest.mark.parametrize("form", ["module", "program", "keywords"])
def test_a_right_pass_passes(form):
    model, x = Fn(lambda m, x: {"y": (x @ m.w).tanh()}, w=weight(4, 4)), randn(3, 4)
    model = torch.export.export(model, (x,)) if form == "program" else model
    args, kwargs = ((), {"x": x}) if form == "keywords" else ((x,), None)
    dims = None if form == "program" else {"x": {0: Dim("n")}}
    result = assert_fires(
        tanh_as(by_sigmoid), model, args, example_kwargs=kwargs, dynamic_shapes=dims, gradients=True
    )
    assert result.report["Tanh"].effect_times == 1


def test_a_wrong_count_comes_with_the_reasons():
    with pytest.raises(AssertionError, match=r"made 0 rewrites, not 1(?s:.*)refused at tanh: too steep"):
        assert_fires(tanh_as(lambda x: Reject("too steep")), layer(), randn(3, 4))
    with pytest.raises(AssertionError, match="made 1 rewrites, not 2"):
        assert_fires(tanh_as(by_sigmoid), layer(), randn(3, 4), times=2)


def test_the_first_of_several_passes_is_counted():
    passes = [tanh_as(by_sigmoid), "builtin.DeadCode"]
    assert list(assert_fires(passes, layer(), randn(3, 4)).report) == ["Tanh", "builtin.DeadCode"]
    with pytest.raises(AssertionError, match=r"builtin\.DeadCode made 0 rewrites.*matched nothing"):
        assert_fires(passes[::-1], layer(), randn(3, 4))
    with pytest.raises(ConfigError, match="empty"):
        assert_fires([], layer(), randn(3, 4))


def test_wrong_values_fail_unless_the_pass_declares_the_loss():
    with pytest.raises(AssertionError, match="largest error"):
        assert_fires(tanh_as(lambda x: by_sigmoid(x) * 1.01), layer(), randn(3, 4))
    assert_fires(tanh_as(lambda x: by_sigmoid(x) * 1.01, tolerance=0.02), layer(), randn(3, 4))


def test_a_size_that_is_baked_in_fails_at_another_size():
    baked = tanh_as(lambda x: by_sigmoid(x) * x.shape[0] / 3)
    assert_fires(baked, layer(), randn(3, 4))
    with pytest.raises(AssertionError, match="inputs with n = 1"):
        assert_fires(baked, layer(), randn(3, 4), dynamic_shapes=({0: Dim("n")},))


def test_dynamic_shapes_that_leave_nothing_to_try_fail():
    with pytest.raises(AssertionError, match="accepts no sizes"):
        assert_fires(tanh_as(by_sigmoid), layer(), randn(3, 4), dynamic_shapes=(None,))


def test_a_wrong_gradient_fails_on_request():
    halved = tanh_as(lambda x: by_sigmoid((x + x.detach()) / 2))
    assert_fires(halved, layer(), randn(3, 4))
    with pytest.raises(AssertionError, match="the gradient of input"):
        assert_fires(halved, layer(), randn(3, 4), gradients=True)


def test_a_refusal_needs_the_right_reason():
    refusing = tanh_as(lambda x: Reject("too steep"))
    assert_refused(refusing, layer(), randn(3, 4), "too st..p")
    with pytest.raises(AssertionError, match=r"for the reason 'too flat'(?s:.*)too steep"):
        assert_refused(refusing, layer(), randn(3, 4), "too flat")
    with pytest.raises(AssertionError, match="it rewrote tanh"):
        assert_refused(tanh_as(by_sigmoid), layer(), randn(3, 4), "")
    with pytest.raises(AssertionError, match="matched nothing"):
        assert_refused("builtin.DeadCode", layer(), randn(3, 4), "")


def test_the_model_and_the_inputs_are_left_as_they_were():
    model = fx.symbolic_trace(Fn(lambda m, x: m.norm(x.mul_(2)).tanh(), norm=nn.BatchNorm1d(4)).train())
    x = randn(3, 4)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    assert_fires(tanh_as(by_sigmoid), model, x, gradients=True)
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    "eager, other, expected",
    [
        (lambda m, x: x.sin(), lambda m, x: x.sin().double(), "dtype"),
        (lambda m, x: {"a": x.sin()}, lambda m, x: [x.sin()], "in place of"),
        (lambda m, x: x.relu(), lambda m, x: x.relu_().clone(), "inputs are left in another state"),
        (lambda m, x: x.clone(), lambda m, x: x, r"input\[0\] and output now share memory"),
        (lambda m, x: x.t(), lambda m, x: x.t().clone(), "no longer share memory"),
        (lambda m, x: x.sin(), lambda m, x: x.t().contiguous().t().sin(), "strides"),
        (lambda m, x: x * m.count.add_(1), lambda m, x: x * (m.count + 1), "second call"),
        (
            lambda m, x: [m.count.add_(1), x.sin()][1],
            lambda m, x: x.sin(),
            "tensors are left in another state",
        ),
        (lambda m, x: x * m.w, lambda m, x: x * m.w.detach(), "the gradient of w"),
    ],
)
def test_each_kind_of_difference_is_seen(eager, other, expected):
    parts, inputs = {"count": torch.zeros(()), "w": weight(4)}, (randn(4, 4),)
    eager, other = Fn(eager, **parts), Fn(other, **parts)
    assert difference_from_eager(eager, eager, inputs, gradients=True, strides=True) is None
    assert re.search(expected, difference_from_eager(eager, other, inputs, gradients=True, strides=True))
