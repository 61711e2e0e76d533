"""No kernel is handed a layout on which it is wrong, or less accurate than on the model's own."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops
from torch import nn

import fxfusion
from fxfusion.support.comparison import difference

NORMS = {
    "group_norm": lambda y: F.group_norm(-y, 8),  # directly in front of one, this conv is not lowered
    "instance_norm": F.instance_norm,
    "batch_norm on the batch's statistics": lambda y: F.batch_norm(y, None, None, training=True),
    "vector_norm": lambda y: torch.linalg.vector_norm(y, dim=(2, 3)),
    "var": lambda y: y.var((2, 3)),
    "std": lambda y: y.std((0, 2, 3)),
    "layer_norm": lambda y: F.layer_norm(y, y.shape[1:]),
}


on_both_targets = pytest.mark.parametrize("target", ["native", "codegen"])


@on_both_targets
@pytest.mark.parametrize("norm", NORMS)
def test_statistics_behind_a_lowered_conv_are_as_accurate_as_in_eager(norm, target):
    model = Fn(lambda self, x: NORMS[norm](self.conv(x)), conv=nn.Conv2d(3, 8, 3))
    x = torch.rand(1, 3, 384, 384) * 0.1 + 0.8
    module = fxfusion.optimize(model, x, target=target)
    assert ops(module)["mkldnn::_convolution_pointwise" if target == "native" else "call_module"] == 1
    with torch.no_grad():
        actual, eager, exact = module(x), model(x), model.double()(x.double())
    assert (actual - exact).abs().max() <= 4 * (eager - exact).abs().max() + 1e-6 * exact.abs().max()


@pytest.mark.parametrize("declared", [False, True])
def test_a_custom_op_gets_its_layout_back_unless_it_takes_any(declared):
    @torch.library.custom_op(f"layout_hazards::twice_{int(declared)}", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    if declared:
        fxfusion.ops.declare(twice, fxfusion.ops.ANY_LAYOUT)
    model, x = Fn(lambda self, x: twice(self.conv(x)), conv=nn.Conv2d(2, 4, 3)), torch.randn(1, 2, 5, 5)
    module = fxfusion.optimize(model, x, target="native")
    (call,) = [node for node in module.graph.nodes if "twice" in str(node.target)]
    assert ("contiguous" in str(call.args[0].target)) != declared
    assert difference(model(x), module(x)) is None


ODD_STRIDES = {
    "windows": lambda: torch.randn(2, 2, 13).unfold(-1, 8, 1),
    "overlapping heads": lambda: torch.randn(99).as_strided((2, 2, 6, 8), (1, 1, 8, 1)),
    "expanded rows": lambda: torch.randn(2, 2, 1, 8).expand(2, 2, 6, 8),
    "expanded columns": lambda: torch.randn(2, 2, 6, 1).expand(2, 2, 6, 8),
    "a slice": lambda: torch.randn(2, 2, 6, 9)[..., 1:],
    "dense": lambda: torch.randn(2, 2, 6, 8),
}


def written_out_norm(x):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


KERNELS = {
    "attention": lambda self, x, k: (x @ k.mT).softmax(-1) @ k,
    "attention on scaled queries": lambda self, x, k: ((x * 0.5) @ k.mT).softmax(-1) @ k,
    "attention that returns its input": lambda self, x, k: ((x @ k.mT).softmax(-1) @ k, k),
    "keys and values": lambda self, x, k: (k @ x.mT).softmax(-1) @ x,
    "attention on a copy": lambda self, x, k: F.scaled_dot_product_attention(x.contiguous() * 1, k, k),
    "conv": lambda self, x, k: (self.conv(x) + x).relu(),
    "linear": lambda self, x, k: F.linear(x, self.wide).relu(),
    "norm": lambda self, x, k: written_out_norm(x),
}


@on_both_targets
@pytest.mark.parametrize("example", ["windows", "a slice", "dense"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_that_a_pass_brings_in_is_right_for_any_strides_of_the_input(kernel, example, target):
    model = Fn(KERNELS[kernel], conv=nn.Conv2d(2, 2, 1), wide=torch.randn(8192, 8))
    k = torch.randn(2, 2, 6, 8)
    module = fxfusion.optimize(model, (ODD_STRIDES[example](), k), target=target)
    for name, make in ODD_STRIDES.items():
        x = make()
        with torch.no_grad():
            assert difference(model(x, k), module(x, k)) is None, name


def test_attention_on_windows_that_the_model_cuts():
    model = Fn(lambda self, x, k: (x.exp().unfold(-1, 8, 1) @ k.mT).softmax(-1) @ k)
    inputs = torch.randn(2, 2, 13), torch.randn(2, 2, 6, 8)
    module = fxfusion.optimize(model, inputs, target="native")
    assert ops(module)["scaled_dot_product_attention"] == 1
    assert difference(model(*inputs), module(*inputs)) is None
