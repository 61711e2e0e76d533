import pytest
import torch
from helpers import Fn, randomized, weight
from helpers import ops as calls
from patterns.whole_passes import AddNorm, ConvBlock, FoldConvNorm, JoinLinears, SumOfViews
from torch import nn
from torch.export import Dim

import fxfusion
from fxfusion.testing import assert_fires, assert_refused


def image():
    return torch.randn(2, 4, 8, 8)


def conv_norm(**options):
    return randomized(nn.Sequential(nn.Conv2d(4, 4, 3, **options), nn.BatchNorm2d(4)).eval())


@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"stride": 2, "groups": 2}, {"padding": "same", "dilation": 2}], ids=str
)
def test_a_norm_folds_into_any_conv_at_once(options):
    result = assert_fires(FoldConvNorm, conv_norm(**options), image(), verify=True)
    assert calls(result.module) == {"conv2d": 1}


def test_a_weight_that_is_not_frozen_is_the_reason():
    assert_refused(FoldConvNorm, conv_norm(), image(), "0_weight` is not a frozen constant", freeze=False)


def test_a_norm_in_training_is_no_match_and_explain_says_why():
    explanation = fxfusion.explain(FoldConvNorm, conv_norm().train(), image(), freeze=True)
    assert "training=False, found training=True" in explanation[0].reason


def test_a_capture_is_the_call_itself_behind_an_idle_dropout():
    conv, norm = conv_norm()
    assert_fires(FoldConvNorm, nn.Sequential(conv, nn.Dropout(), norm).eval(), image())


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "efficientnet_b0"])
def test_blocks_take_every_conv_with_its_norm_residual_and_activation(name):
    model = randomized(pytest.importorskip("torchvision").models.get_model(name).eval())
    convs = sum(isinstance(layer, nn.Conv2d) for layer in model.modules())
    left = calls(
        assert_fires(ConvBlock, model, torch.randn(1, 3, 32, 32), times=convs, target="portable").module
    )
    assert left["call_module"] == convs
    assert not left.keys() & {"conv2d", "batch_norm", "add", "relu", "silu", "hardsigmoid"}
    assert left["hardswish"] == (name == "mobilenet_v3_small")  # the classifier's


def test_a_block_stops_where_a_value_has_another_reader():
    model = Fn(lambda m, x: ((y := m.block(x)).relu(), y), block=conv_norm())
    result = assert_fires(ConvBlock, model, image(), verify=True)
    assert calls(result.module) == {"call_module": 1, "getitem": 1, "relu": 1}


@pytest.mark.parametrize("square", [lambda x: x**2, lambda x: x * x, torch.square])
@pytest.mark.parametrize("divide", [lambda x, m: x * torch.rsqrt(m), lambda x, m: x / m.sqrt()])
def test_add_norm_in_each_spelling_with_gradients_and_dynamic_sizes(square, divide):
    def forward(m, x, r):
        total = r + x
        return divide(total, 1e-6 + square(total).mean(2, keepdim=True)) * m.gain, total

    inputs, length = (torch.randn(2, 5, 8), torch.randn(2, 5, 8)), {1: Dim("n")}
    model = Fn(forward, gain=weight(8))
    result = assert_fires(AddNorm, model, inputs, dynamic_shapes=(length, length), gradients=True)
    assert calls(result.module) == {"call_module": 1, "getitem": 2}


def linears(forward, *widths):
    return Fn(forward, layers=nn.ModuleList(nn.Linear(8, width) for width in widths))


def test_all_siblings_join_in_graph_order():
    model = linears(lambda m, x: [layer(x).tanh() for layer in m.layers], 3, 5, 2)
    result = assert_fires(JoinLinears, model, torch.randn(4, 8), verify=True)
    assert calls(result.module) == {"linear": 1, "split": 1, "getitem": 3, "tanh": 3}


def test_each_input_has_its_own_siblings_and_a_lone_linear_none():
    def forward(m, x):
        a, b, c, d, e = m.layers
        y = a(x) * b(x)
        return e(c(y) + d(y))

    result = assert_fires(JoinLinears, linears(forward, 8, 8, 8, 8, 2), torch.randn(4, 8), times=2)
    assert calls(result.module)["linear"] == 3


def test_siblings_on_either_side_of_a_write_stay_apart():
    def forward(m, x):
        a, b, c = m.layers
        first, second = a(x), b(x)
        x.mul_(2)
        return first * 2, second * 2, c(x)

    result = assert_fires(JoinLinears, linears(forward, 3, 3, 3), torch.randn(4, 8))
    assert calls(result.module)["linear"] == 2


@pytest.mark.parametrize("count", [1, 4, 300])
def test_a_chain_of_views_goes_whole(count):
    def forward(m, x):
        for step in range(count):
            x = x.reshape(4, 6) if step % 3 == 0 else x.t()
        return x.sum()

    result = assert_fires(SumOfViews, torch.fx.symbolic_trace(Fn(forward)), torch.randn(2, 12))
    assert calls(result.module) == {"sum": 1}


def test_a_chain_needs_its_least_number_of_links():
    report = fxfusion.PassRunner(passes=[SumOfViews]).run(Fn(lambda m, x: x.exp().sum()), image()).report
    assert report["SumOfViews"].match_times == 0
