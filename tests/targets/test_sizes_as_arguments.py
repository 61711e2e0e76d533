"""A dynamic size may stand where an op usually has a literal."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, weight

import fxfusion
from fxfusion.support.comparison import difference

# x is [2, channels, 6, 6], and n is the length of another input. Both are dynamic.
CALLS = {
    "groups": lambda m, x, n: F.conv2d(x * 2, m.each, groups=x.shape[1]).relu(),
    "groups after a conv": lambda m, x, n: F.conv2d(F.conv2d(x[:, :2], m.wide), m.each, groups=2 * n),
    "transposed groups": lambda m, x, n: F.conv_transpose2d(x, m.each, groups=x.shape[1]) * 2,
    "stride": lambda m, x, n: F.conv2d(x, m.dense, stride=n).relu(),
    "padding": lambda m, x, n: F.conv2d(x, m.dense, padding=n - 1) * 2,
    "dilation": lambda m, x, n: F.conv2d(x, m.dense, dilation=n),
    "pooling": lambda m, x, n: (F.max_pool2d(x, n), F.avg_pool2d(x, n), F.adaptive_avg_pool2d(x, n)),
    "groups of a norm": lambda m, x, n: F.group_norm(x, n),
    "moves": lambda m, x, n: (
        x.roll(n, 2),
        x.repeat_interleave(n, 2),
        x.tril(n),
        F.pad(x, (n, n, 0, 1), "reflect"),
    ),
    "numbers": lambda m, x, n: (x**n, x.clamp(-n, n), torch.sub(x, x.sin(), alpha=n), F.leaky_relu(x, n)),
}


@pytest.mark.parametrize("target", ["native", "codegen", "onnxruntime"])
@pytest.mark.parametrize("name", CALLS)
def test_the_result_agrees_with_eager(name, target):
    if target == "onnxruntime":
        pytest.importorskip("onnxruntime")
    weights = {"each": weight(4, 1, 3, 3), "dense": weight(8, 4, 3, 3), "wide": weight(4, 2, 1, 1)}
    model = Fn(lambda m, x, y: CALLS[name](m, x, y.shape[0]), **weights)
    inputs, auto = (torch.randn(2, 4, 6, 6), torch.ones(2)), torch.export.Dim.AUTO
    module = fxfusion.optimize(model, inputs, dynamic_shapes=({1: auto}, {0: auto}), target=target)
    assert difference(model(*inputs), module(*inputs)) is None
