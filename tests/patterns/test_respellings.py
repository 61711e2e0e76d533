"""Spellings that take other ops, each tried as the pattern and as the model."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from torch import fx, nn

import fxfusion
from fxfusion import REG_FUSION_PASS, CustomPassStage, PatternFusionPass, capture
from fxfusion.testing import assert_fires

SAME = [
    [lambda x, w, b: x.clamp(min=0.1) @ w + b, lambda x, w, b: x.clamp_min(0.1) @ w + b],
    [lambda x, w, b: x.clamp(max=0.1) @ w + b, lambda x, w, b: x.clamp_max(0.1) @ w + b],
    [lambda x, w, b: (x @ w).amax(-1) + b, lambda x, w, b: (x @ w).max(1).values + b],
    [lambda x, w, b: (x @ w).amin(0, True) + b, lambda x, w, b: (x @ w).min(0, True)[0] + b],
    [lambda x, w, b: (x @ w.T) * b, lambda x, w, b: F.linear(x, w) * b, lambda x, w, b: x.mm(w.transpose(0, 1)) * b],
    [lambda x, w, b: (x @ w.t() + b).sin(), lambda x, w, b: F.linear(x, w, b).sin()],
    [lambda x, w, b: (x * x) @ w + b, lambda x, w, b: x.pow(2) @ w + b, lambda x, w, b: x.square() @ w + b],
    [lambda x, w, b: (x @ w + b).reshape(2, 8).sum(1), lambda x, w, b: (x @ w + b).flatten().view(2, 8).sum(1)],
]  # fmt: skip
UNLIKE = [
    (lambda x, w, b: x.clamp_min(0.1) @ w + b, lambda x, w, b: x.clamp(0.1, 0.5) @ w + b),
    (lambda x, w, b: (x @ w).amax(-1) + b, lambda x, w, b: (x @ w).max(0).values + b),
    (lambda x, w, b: (x @ w).amax(-1) + b, lambda x, w, b: (x @ w).max(-1).indices + b),
    (lambda x, w, b: (x @ w).max(-1).values + b, lambda x, w, b: (x @ w).amax((0, 1)) + b),
    (lambda x, w, b: F.linear(x, w) * b, lambda x, w, b: (x @ w) * b),
    (lambda x, w, b: F.linear(x, w) * b, lambda x, w, b: (x @ w[None].mT) * b),
    (lambda x, w, b: F.linear(x, w, b).sin(), lambda x, w, b: (x @ w.T + b[:, None]).sin()),
    (lambda x, w, b: (x @ w.T) * b, lambda x, w, b: F.linear(x, w, b) * b),
    (lambda x, w, b: x.pow(2) @ w + b, lambda x, w, b: (x * w) @ w + b),
    (lambda x, w, b: (x @ w + b).reshape(2, 8).sum(1), lambda x, w, b: (x @ w + b).flatten().view(8, 2).sum(1)),
    (lambda x, w, b: capture("layer", F.linear(x, w)) * b, lambda x, w, b: (x @ w.T) * b),
]  # fmt: skip


def fusion(unfused, **settings):
    body = {"patterns": lambda self: [unfused], "replacement": lambda self, match: unfused(*match.inputs)}
    return REG_FUSION_PASS(**settings)(type("Fuse", (PatternFusionPass,), body))


def check(written, model, times):
    inputs = torch.randn(4, 4), torch.randn(4, 4), torch.randn(4)
    assert_fires(fusion(written), Fn(lambda m, x, w, b: model(x, w, b)), inputs, times)


@pytest.mark.parametrize(
    ("written", "model"), [pair for same in SAME for pair in itertools.permutations(same, 2)]
)
def test_either_spelling_matches_the_other(written, model):
    check(written, model, 1)


@pytest.mark.parametrize(("written", "model"), UNLIKE)
def test_a_near_miss_does_not(written, model):
    check(written, model, 0)


def test_a_whole_number_in_a_layer_s_default_matches_without_examples():
    fuse = fusion(lambda x: F.softplus(x).tanh(), stage=CustomPassStage.BEFORE_INFER_SHAPE)
    traced = fx.symbolic_trace(nn.Sequential(nn.Softplus(), nn.Tanh()).eval())
    assert fxfusion.PassRunner(passes=[fuse]).run(traced).report["Fuse"].effect_times == 1


@pytest.mark.parametrize(
    "model",
    [
        lambda m, x: x.sort(0)[0] * x.chunk(2, 1)[0].sum(),
        lambda m, x: x.topk(2, 0)[1].sin(),
        lambda m, x: (top := x.topk(2, 0))[0].sin() + top[0] + top[1],
        lambda m, x: x.cos().sin(),
        lambda m, x: x.cos(),
    ],
)
@pytest.mark.parametrize("written", [lambda x: x.topk(2, 0)[0].sin(), lambda x: x.tanh().topk(2, 0)[0]])
def test_explain_never_speaks_of_getitem(written, model):
    assert "getitem" not in str(fxfusion.explain(fusion(written), Fn(model), torch.randn(4, 4)))
