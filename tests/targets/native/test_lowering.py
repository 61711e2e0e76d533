import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, randomized, weight
from torch import nn

import fxfusion
from fxfusion.benchmarking.models import mmoe
from fxfusion.support.comparison import difference
from fxfusion.testing import assert_fires, assert_refused

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
CONV, LINEAR = "mkldnn::_convolution_pointwise", "mkldnn::_linear_pointwise"
ACTIVATIONS = [
    nn.ReLU(True), nn.ReLU6(), nn.SiLU(), nn.Sigmoid(), nn.Tanh(), nn.Hardswish(), nn.Hardsigmoid(), nn.GELU(),
    nn.GELU("tanh"), nn.LeakyReLU(0.3), nn.LeakyReLU(-2.0), nn.Hardtanh(-0.5, 0.25),
]  # fmt: skip


def lowered(model, *inputs, **keywords):
    module = fxfusion.optimize(torch.fx.symbolic_trace(model.eval()), inputs, target="native", **keywords)
    with torch.no_grad():
        expected, actual = model(*inputs), module(*inputs)
    assert difference(expected, actual) is None
    assert not torch.is_tensor(actual) or actual.is_contiguous() == expected.is_contiguous()
    return module


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation_goes_inside(activation):
    conv = lowered(nn.Sequential(nn.Conv2d(4, 8, 3), activation), 4 * torch.randn(2, 4, 6, 6))
    assert ops(conv) == {CONV: 1, "contiguous": 2}
    assert ops(lowered(nn.Sequential(nn.Linear(512, 512), activation), 4 * torch.randn(2, 3, 512))) == {
        LINEAR: 1
    }


@pytest.mark.parametrize(
    ("conv", "shape"),
    [
        (nn.Conv2d(8, 8, 3, 2, 1, groups=8, bias=False), (2, 8, 7, 7)),
        (nn.Conv2d(8, 4, (1, 3), dilation=2, groups=2, padding="same"), (1, 8, 5, 9)),
        (nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect"), (2, 1, 5, 5)),
        (nn.Conv2d(4, 1, 5), (3, 4, 5, 5)),
        (nn.Conv3d(2, 4, 3, padding=1), (1, 2, 4, 4, 4)),
    ],
    ids=str,
)
def test_kinds_of_conv(conv, shape):
    assert ops(lowered(nn.Sequential(conv), torch.randn(shape)))[CONV] == 1


def block():
    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 2)
        y = self.norm(self.conv(self.conv(x).relu()))
        y += x
        return y.relu_().view(x.size(0), -1)

    return randomized(
        Fn(
            forward,
            stem=nn.Conv2d(3, 16, 3, padding=1),
            conv=nn.Conv2d(16, 16, 3, padding=1),
            norm=nn.BatchNorm2d(16),
        )
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_residual_block_stays_channels_last_and_reuses_its_buffer(dtype):
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("the CPU has no bfloat16")
    module = lowered(block().to(dtype), torch.randn(2, 3, 64, 64, dtype=dtype))
    outside = {"relu": 1} if dtype == torch.bfloat16 else {}
    assert ops(module) == {"contiguous": 1, CONV: 2, "max_pool2d": 1, f"{CONV}_": 1, "reshape": 1} | outside
    assert len(module.packed) == 3
    assert all(buffer.ndim == 1 for buffer in module.buffers())


def test_dynamic_sizes():
    model, dynamic = block(), torch.export.Dim.DYNAMIC
    module = lowered(model, torch.randn(2, 3, 8, 8), dynamic_shapes=({0: dynamic, 2: dynamic},))
    for shape in [(1, 3, 6, 8), (17, 3, 30, 8)]:
        x = torch.randn(shape)
        assert difference(model(x), module(x)) is None


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.conv(x) + x[:, :, :1],
        lambda self, x: torch.add(self.conv(x), x, alpha=3),
        lambda self, x: self.conv(x) + x.double(),
        lambda self, x: (y := self.conv(x)) + y,
    ],
)
def test_an_add_that_is_no_residual_stays_outside(forward):
    assert ops(lowered(Fn(forward, conv=nn.Conv2d(4, 4, 1)), torch.randn(2, 4, 4, 4)))["add"] == 1


def test_a_residual_that_is_read_again_is_not_overwritten():
    def forward(self, x):
        y = self.first(x)
        return self.second(y) + y, y[:, :2].exp(), (x + 1).relu() * x

    lowered(
        Fn(forward, first=nn.Conv2d(8, 8, 1), second=nn.Conv2d(8, 8, 3, padding=1)), torch.randn(2, 8, 32, 32)
    )


def test_a_linear_takes_a_residual_and_a_strided_input():
    model = Fn(lambda self, x: self.layer(x.mT) + x.mT, layer=nn.Linear(512, 512))
    assert ops(lowered(model, torch.randn(2, 512, 3)))["add"] == 0


def test_a_tied_weight_is_held_once():
    model = Fn(lambda self, ids: F.linear(F.embedding(ids, self.table), self.table), table=weight(1024, 256))
    module = lowered(model, torch.randint(1024, (2, 8)))
    assert (ops(module)[LINEAR], len(module.packed), len(list(module.buffers()))) == (1, 0, 1)


def test_a_conv_on_one_pixel_becomes_a_linear():
    assert_fires("builtin.OnePixelConv", nn.Conv2d(8, 4, 1).eval(), torch.randn(2, 8, 1, 1))
    assert_fires(
        "builtin.OnePixelConv", nn.Conv2d(8, 4, 1, groups=2).eval(), torch.randn(2, 8, 1, 1), times=0
    )


def test_a_graph_that_looks_for_nan_still_sees_it():
    model, x = (
        Fn(lambda self, x: self.conv(x).relu().isnan(), conv=nn.Conv2d(2, 2, 1)),
        torch.randn(1, 2, 3, 3),
    )
    x[0, 0, 0, 0] = torch.nan
    lowered(model, x)


@pytest.mark.parametrize(
    ("name", "model", "x", "reason"),
    [
        (
            "builtin.OneDnnConv",
            nn.Conv2d(2, 2, 1).double(),
            torch.ones(1, 2, 3, 3).double(),
            "does not support torch.float64",
        ),
        ("builtin.OneDnnConv", nn.Conv2d(2, 2, 1), torch.ones(2, 3, 3), "no batch axis"),
        ("builtin.OneDnnConv", nn.Conv2d(2, 2, 2, padding="same"), torch.ones(1, 2, 3, 3), "uneven"),
        ("builtin.OneDnnConv", Fn(lambda self, x: F.conv2d(x, x)), torch.ones(1, 2, 3, 3), "not frozen"),
        ("builtin.OneDnnLinear", nn.Linear(4, 4), torch.ones(2, 4), "too small"),
    ],
)
def test_the_report_says_why_a_layer_stays_portable(name, model, x, reason):
    assert_refused(name, model.eval(), x, reason)


def test_a_conv_in_front_of_a_group_norm_is_lowered_only_if_packing_outweighs_the_copies():
    model, large = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8)), torch.randn(1, 8, 9, 9)
    assert_refused("builtin.OneDnnConv", model.eval(), large, "group norm")
    assert ops(lowered(model, large)) == {"conv2d": 1, "group_norm": 1}
    assert ops(lowered(model, torch.randn(1, 8, 3, 3)))[CONV] == 1
    assert ops(lowered(model, large.contiguous(memory_format=torch.channels_last)))[CONV] == 1


def test_without_onednn_the_portable_ops_stay(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert_refused("builtin.OneDnnConv", nn.Conv2d(2, 2, 1).eval(), torch.ones(1, 2, 3, 3), "not available")


def test_a_gradient_through_a_lowered_op_is_an_error_that_says_what_to_do():
    module = lowered(nn.Sequential(nn.Conv2d(2, 2, 3)), torch.randn(1, 2, 4, 4))
    with pytest.raises(fxfusion.InputError, match="freeze=False"):
        module(torch.randn(1, 2, 4, 4, requires_grad=True))


def test_a_reshape_that_may_be_an_expanded_view_is_not_overwritten():
    model = Fn(lambda self, x, m: m.exp().expand(x.shape[0], 4, 8, 32, 32).reshape(-1, 8, 32, 32) + 1)
    mask, dims = torch.randn(4, 1, 32, 32), ({0: torch.export.Dim("n")}, None)
    module = lowered(model, torch.ones(2), mask, dynamic_shapes=dims)
    assert difference(model(torch.ones(1), mask), module(torch.ones(1), mask)) is None


def test_experts_and_gates_are_merged_apart_so_that_the_activation_goes_inside():
    model, inputs = mmoe()
    module = lowered(model, *inputs)
    (experts,) = [node for node in module.graph.nodes if "relu" in node.args and "val" in node.meta]
    assert experts.meta["val"].shape[-1] == 8 * 128
    assert sum(ops(module)[op] for op in (LINEAR, "linear", "baddbmm", "matmul")) == 6


def test_linears_that_are_merged_apart_are_no_refusal():
    report = fxfusion.PassRunner(target="native").run(*mmoe()).report["builtin.MergeLinears"]
    assert (report.effect_times, list(report.rejections)) == (2, [])


def test_relu_after_a_residual_in_bfloat16():
    model = Fn(lambda self, x: (self.conv(x) + x).relu(), conv=nn.Conv3d(4, 4, 1, groups=2)).bfloat16()
    assert ops(lowered(model, torch.randn(1, 4, 4, 4, 4, dtype=torch.bfloat16)))["relu"] == 1


@pytest.mark.parametrize("add", [lambda a, b: a + b, lambda a, b: b + a])
def test_of_two_convs_that_are_added_the_earlier_takes_the_add(add):
    model = Fn(lambda m, x: add(m.a(x), m.b(x)).relu(), a=nn.Conv2d(4, 4, 1), b=nn.Conv2d(4, 4, 3, padding=1))
    module = assert_fires("builtin.OneDnnConv", model, torch.randn(1, 4, 6, 6), times=2).module
    (fused,) = [node for node in module.graph.nodes if "add" in node.args]
    assert [0, 0] in [
        list(arg) for arg in fused.args if isinstance(arg, (list, tuple))
    ] and "relu" not in ops(module)


@pytest.mark.parametrize(
    ("after", "outside"),
    [
        (lambda y, x: F.relu6(y), None),
        (lambda y, x: y.clamp(-1, 0.5), None),
        (lambda y, x: y.clamp(1, -1), "clamp"),
        (lambda y, x: y.clamp(max=1), "clamp"),
        (lambda y, x: y.clamp(x, x + 1), "clamp"),
        (lambda y, x: (y + x).sigmoid(), "sigmoid"),
        (lambda y, x: y.tanh() * y, "tanh"),
    ],
)
def test_which_epilogues_go_inside_and_that_the_others_are_no_refusal(after, outside):
    model = Fn(lambda self, x: after(self.conv(x), x), conv=nn.Conv2d(4, 4, 1))
    result = assert_fires("builtin.OneDnnConv", model, 4 * torch.randn(1, 4, 6, 6))
    assert {"hardtanh", "clamp", "sigmoid", "tanh"} & ops(result.module).keys() == {outside} - {None}
    assert not result.report["builtin.OneDnnConv"].rejections


def test_a_layer_that_stays_is_reported_once_whatever_follows_it():
    model = Fn(lambda self, x: (self.layer(x) + x).relu(), layer=nn.Linear(4, 4))
    result = assert_refused("builtin.OneDnnLinear", model, torch.ones(2, 4), "too small")
    assert len(result.report["builtin.OneDnnLinear"].rejections) == 1
