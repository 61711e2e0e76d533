"""Inputs at the edge of a pass's conditions, through the whole pipeline."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from torch import nn

import fxfusion


def test_a_padded_conv_on_one_pixel_gives_its_bias(pipeline):
    pipeline.agrees(nn.Sequential(nn.Conv2d(8, 4, 1, padding=1, stride=3)).eval(), torch.randn(2, 8, 1, 1))


class TestFloat16Range:
    @pytest.mark.parametrize("scale", [1 / 16, 1 / 2])
    def test_a_scale_in_front_of_a_sum(self, pipeline, scale):
        model = Fn(lambda self, x: self.layer((x * scale).sum(1)), layer=nn.Linear(8, 4)).half()
        model.layer.weight.data /= 8
        pipeline.agrees(model, torch.full((2, 512, 8), min(200, 100 / scale), dtype=torch.float16))

    def test_a_scale_behind_a_difference(self, pipeline):
        model = Fn(lambda self, x: (self.a(x) - self.b(x)) * 4, a=nn.Linear(1, 1), b=nn.Linear(1, 1)).half()
        model.a.weight.data.fill_(1), model.b.weight.data.fill_(0.5)
        pipeline.agrees(model, torch.full((2, 1), 2e4, dtype=torch.float16))

    def test_a_scale_on_values_that_one_reader_drops_and_another_does_not(self, pipeline):
        def forward(self, x):
            y = self.a(x)
            return y.relu() * 8, self.b(y)

        model = Fn(forward, a=nn.Linear(1, 1), b=nn.Linear(1, 1)).half()
        model.a.weight.data.fill_(1)
        pipeline.agrees(model, torch.tensor([[-2e4], [1.0]], dtype=torch.float16))

    def test_a_scale_for_each_head(self, pipeline):
        model = Fn(
            lambda self, q, k, v: (q @ k.mT * self.scale).softmax(-1) @ v,
            scale=torch.tensor([100.0, 200]).view(2, 1, 1),
        ).half()
        q, k, v = 700 + torch.randn(1, 2, 4, 8), torch.randn(1, 2, 4, 8) * 1e-5, torch.randn(1, 2, 4, 8)
        pipeline.agrees(model, q.half(), k.half(), v.half())


def test_a_tiny_scale_stays_in_front_of_a_product_that_would_overflow(pipeline):
    model = Fn(lambda self, q, k, v: ((q * 1e-20) @ (k * 1e-20).mT).softmax(-1) @ v)
    pipeline.agrees(
        model, torch.randn(1, 2, 4, 8) * 1e20, torch.randn(1, 2, 4, 8) * 1e20, torch.randn(1, 2, 4, 8)
    )


def changed(copy):
    copy[..., :1, :1].add_(3)
    return copy


def repeated_heads(x):
    return changed(x[:, :2, None].repeat(1, 1, 2, 1, 1)).clone().flatten(1, 2)


def normalised(x, under_mean):
    return x * (under_mean.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


LOOKS_THROUGH = {
    "padding": lambda self, x: self.conv(changed(F.pad(x, (1, 1, 1, 1)))),
    "repeat": lambda self, x: changed(x[:1].exp().repeat(4, 1, 1, 1)) * x,
    "heads": lambda self, x: F.scaled_dot_product_attention(x, repeated_heads(x), repeated_heads(x)),
    "cast": lambda self, x: normalised(y := changed(x.half().float()), y).half(),
    "cast under the mean": lambda self, x: normalised(y := x.half(), changed(y.float())),
}


@pytest.mark.parametrize("copy", LOOKS_THROUGH)
def test_no_pass_looks_through_a_copy_that_is_written_to(pipeline, copy):
    pipeline.agrees(Fn(LOOKS_THROUGH[copy], conv=nn.Conv2d(4, 4, 3)), torch.randn(4, 4, 4, 4))


def test_a_guard_that_divides_by_half_a_size(pipeline):
    def forward(m, x):
        return F.max_pool2d(x.permute(3, 2, 1, 0), 2).flatten(2, 3).roll(1, 0).softmax(2)

    model, x, dims = Fn(forward), torch.randn(8, 12, 33, 33), dict.fromkeys([0, 3], torch.export.Dim.AUTO)
    module = fxfusion.optimize(pipeline.prepared(model), x, dynamic_shapes=(dims,), target=pipeline.target)
    torch.testing.assert_close(module(x), model(x))


def test_attention_that_trains_with_a_mask_of_minus_infinity(pipeline):
    def forward(m, x, hidden):
        q, k, v = m.q(x), m.k(x), m.v(x)
        return (q @ k.mT * 0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    model = Fn(forward, **{name: nn.Linear(8, 4) for name in "qkv"})
    hidden = (torch.rand(2, 4, 4) > 0.5) & ~torch.eye(4, dtype=torch.bool)
    result = pipeline.agrees(model, torch.randn(2, 4, 8), hidden, freeze=False, gradients=True)
    assert result.report["builtin.Attention"].effect_times == 1
