import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, randomized, weight
from torch import nn
from torch.testing import assert_close

import fxfusion


def conv_net():
    def forward(m, x):
        y = m.norm(m.conv(x)).relu_().mean((2, 3))
        return F.dropout(y, 0.2, m.training) @ m.w + m.b

    parts = {"conv": nn.Conv2d(3, 4, 3), "norm": nn.BatchNorm2d(4), "w": weight(4, 4), "b": weight(4)}
    return Fn(forward, **parts), (6, 3, 8, 8)


def attention():
    def forward(m, x):
        normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * m.gain
        q, k, v = (layer(normed).view(2, 5, 2, 4).transpose(1, 2) for layer in (m.q, m.k, m.v))
        mixed = ((q @ k.transpose(-1, -2)) / 2).softmax(-1) @ v
        return F.linear(mixed.transpose(1, 2).flatten(2), m.q.weight).flatten(0, 1) @ m.k.weight + m.gain

    return Fn(forward, gain=weight(8), **{name: nn.Linear(8, 8) for name in "qkv"}), (2, 5, 8)


@pytest.mark.parametrize("make", [conv_net, attention])
@pytest.mark.parametrize("traced", [False, True])
def test_gradients_statistics_and_steps_agree_with_eager(make, traced):
    model, shape = make()
    twin, batches = copy.deepcopy(randomized(model).double().train()), torch.randn(3, *shape).double()
    result = fxfusion.PassRunner().run(torch.fx.symbolic_trace(model) if traced else model, batches[0])
    assert result.report.rewrites
    assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)
    for module in (result.module, twin):
        torch.manual_seed(1)
        optimiser = torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9)
        for batch in batches:
            optimiser.zero_grad()
            module(batch).square().mean().backward()
            optimiser.step()
    # It is the model's own tensors that were trained.
    assert_close(model.state_dict(), twin.state_dict())
    assert_close(*([p.grad for p in module.parameters()] for module in (model, twin)))
