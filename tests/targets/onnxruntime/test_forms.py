"""The allow-list: what it takes agrees with eager, and what it refuses says why. tests/conformance has the rest."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from torch import nn, ones, randn, tensor, zeros
from torch.export import Dim

import fxfusion
from fxfusion.support.comparison import difference

pytest.importorskip("onnxruntime")

INF, NAN = math.inf, math.nan


def build(function, x, dims=None):
    result = fxfusion.PassRunner(target="onnxruntime").run(
        Fn(lambda m, x: function(x)), x, None, dims and (dims,)
    )
    return result.module, [rejection.reason for rejection in result.report["engine.onnxruntime"].rejections]


TAKEN = {
    "small term": (lambda x: (x + 1e-8).log(), zeros(1), [-18.420681]),
    "small divisor": (lambda x: x / (x.norm(dim=-1, keepdim=True) + 1e-12), zeros(2), [0.0, 0.0]),
    "factor near 1": (lambda x: x * 1.000001 - x, tensor([2.0**23]), [8.0]),
    "disjoint clamps": (lambda x: x.clamp(-1, 0).clamp(1, 2), randn(1), [1.0]),
    "relu and clamp": (lambda x: x.relu().clamp(-2, -1), randn(1), [-1.0]),
    "clamp on one side": (lambda x: x.clamp(min=0), tensor([INF, -INF]), [INF, 0.0]),
    "logsigmoid": (F.logsigmoid, tensor([-20.0]), [-20.0]),
    "silu far below zero after a conv": (
        lambda x: F.silu(F.conv1d(x, ones(1, 1, 1))),
        tensor([[[-20.0]]]),
        [[[-4.12231e-8]]],
    ),
    "log of sigmoid": (lambda x: x.sigmoid().log(), tensor([-20.0]), [-20.0]),
    "elu near 0": (F.elu, tensor([-1e-10]), [-1e-10]),
    "floor division": (lambda x: x.div(3, rounding_mode="floor"), tensor([10**9 + 7, -7]), [333333335, -3]),
    "big sum": (lambda x: x.sum(), tensor([2**60, 1]), 2**60 + 1),
    "long sum": (lambda x: x.sum(0), torch.full((10**6, 2), 0.1), [1e5, 1e5]),
    "pool of -inf": (lambda x: F.max_pool1d(x, 2), tensor([[-INF, -INF]]), [[-INF]]),
    "pad and pool": (lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3), -ones(1, 1, 1, 1), [[[[0.0]]]]),
    "maximum of NaN": (lambda x: x.amax(0).isnan(), tensor([1.0, NAN, 2.0]), True),
    "place of NaN": (lambda x: x.argmax(0), tensor([1.0, NAN, INF]), 1),
}


@pytest.mark.parametrize(("function", "x", "answer"), TAKEN.values(), ids=TAKEN)
def test_a_listed_form_gives_eagers_answer(function, x, answer):
    module, reasons = build(function, x)
    assert not reasons
    assert difference(tensor(answer), module(x)) is None


def _scatter_mean(x):
    return x[:1].scatter_reduce(0, zeros(3, dtype=torch.int64), x, "mean", include_self=False)


REFUSED = {
    "divisor_override": (lambda x: F.avg_pool2d(x, 2, divisor_override=1), ones(1, 2, 2), [[[4.0]]]),
    "not on the list": (_scatter_mean, tensor([1.0, 2.0, 6.0]), [3.0]),
    "list of ops": (
        lambda x: F.cross_entropy(x, tensor([0]), label_smoothing=0.1),
        tensor([[9.0, 0.0]]),
        0.450123,
    ),
    "fixed, positive number": (lambda x: 7 // x, tensor([2, -2]), [3, -4]),
    "lose a NaN": (lambda x: F.group_norm(x, 1).isnan(), tensor([[1.0, NAN]]), [[True, True]]),
    "sign of a zero": (lambda x: 1 / torch.where(x < 1, x, x + 1), tensor([-0.0]), [-INF]),
    "not tested in torch.float64": (lambda x: x.double().exp().float(), zeros(1), [1.0]),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_another_form_stays_in_torch_with_the_reason(reason):
    function, x, answer = REFUSED[reason]
    module, reasons = build(function, x)
    assert any(reason in given for given in reasons), reasons
    assert difference(tensor(answer), module(x)) is None


def test_an_adaptive_pool_on_a_dynamic_image_stays_in_torch():
    pool, x = nn.AdaptiveAvgPool2d(6), randn(1, 2, 36, 48)
    module, reasons = build(pool, randn(1, 2, 24, 24), {2: Dim.DYNAMIC, 3: Dim.DYNAMIC})
    assert reasons == ["its windows depend on a dynamic size"]
    assert difference(pool(x), module(x)) is None


def test_sizes_that_follow_from_a_dynamic_image():
    weight = randn(4, 2, 3, 3)

    def function(x):
        y = F.max_pool2d(F.conv2d(x, weight, stride=2), 2, ceil_mode=True)
        return y.flatten(2).transpose(1, 2) + torch.arange(y.shape[2] * y.shape[3])[:, None]

    module, reasons = build(function, randn(2, 2, 24, 20), dict.fromkeys((0, 2, 3), Dim.DYNAMIC))
    assert not reasons
    for x in (randn(3, 2, 39, 19), randn(2, 2, 15, 28)):
        assert difference(function(x), module(x)) is None


def test_a_batch_that_turns_out_empty():
    weight = randn(16, 16, 1, 1)

    def function(x):
        y = F.avg_pool2d(F.conv2d(x, weight).relu(), 2)
        rows = F.layer_norm(y.mean((2, 3)), [16]).softmax(-1)
        return rows, y.flatten(1), rows.sum(0), (rows > 0).sum(0), (rows > 0).all(0), rows.T @ rows

    module, reasons = build(function, randn(2, 16, 4, 4), {0: Dim("batch", min=0)})
    assert not reasons
    (region,) = (part for part in module.modules() if type(part).__name__ == "OnnxRuntimeRegion")
    x = randn(0, 16, 4, 4)
    assert sorted(y.shape for y in region(x)) == sorted(y.shape for y in function(x))


@pytest.mark.parametrize("norm", [nn.LayerNorm(768), nn.GroupNorm(1, 2)], ids=["layer", "group"])
def test_a_norm_keeps_its_digits_beside_a_large_mean(norm):
    x = randn(1, 2, 768) + 100
    module, reasons = build(norm.requires_grad_(False), x)
    assert not reasons
    assert difference(norm(x), module(x)) is None
