from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, randomized, weight
from torch import nn
from torch.export import Dim

from fxfusion.ir.ops import op_name
from fxfusion.testing import assert_fires, assert_refused

fires = partial(assert_fires, "builtin.FoldNormAffine")
refused = partial(assert_refused, "builtin.FoldNormAffine")


def block(forward, **parts):
    own = {
        "norm": nn.LayerNorm(8),
        "rms": nn.RMSNorm(8),
        "a": nn.Linear(8, 8),
        "b": nn.Linear(8, 8, bias=False),
    }
    return randomized(Fn(forward, **own | {"g": weight(8), "c": weight(8), "w": weight(8, 8)} | parts))


def tokens(dtype=torch.float32):
    return (torch.randn(8, 8, 8, dtype=dtype),)


def assert_plain(result):
    (norm,) = (node for node in result.module.graph.nodes if op_name(node).endswith("_norm"))
    assert len(norm.all_input_nodes) == 1
    assert "mul" not in ops(result.module)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_into_every_linear(dtype):
    assert_plain(fires(block(lambda m, x: (m.a(n := m.norm(x)), m.b(n))).to(dtype), tokens(dtype)))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(m.rms(x)),
        lambda m, x: m.a(m.g * F.rms_norm(x, (8,))),
        lambda m, x: m.a((m.norm(x) + m.c) * m.g - 1),
        lambda m, x: m.norm(x) @ m.w,
        lambda m, x: torch.addmm(m.c, m.norm(x).view(-1, 8), m.w),
        lambda m, x: m.a(F.dropout(m.norm(x), training=False)[:, 0]),
        lambda m, x: m.a(m.norm(x).transpose(0, 1)),
        lambda m, x: F.linear(m.norm(x).flatten(1), m.w.view(1, 64)),
    ],
)
def test_on_the_way(forward):
    assert_plain(fires(block(forward), tokens(), dynamic_shapes=({0: Dim("n")},)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_gain_after_a_cast_to_16_bits_must_be_powers_of_two(dtype):
    model = block(lambda m, x: m.b(m.g * F.rms_norm(x.float(), (8,)).to(x.dtype))).to(dtype)
    refused(model, tokens(dtype), f"rounded to {dtype} again")
    model.g.data.copy_(2.0 ** torch.arange(-4, 4))
    assert_plain(fires(model, tokens(dtype)))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: m.a(n := m.norm(x)) + n, "not a linear"),
        (lambda m, x: (m.a(n := m.norm(x)), n), "output uses"),
        (lambda m, x: m.a(m.norm(x).relu()), "not a linear"),
        (lambda m, x: m.w @ m.norm(x), "not a linear"),
        (lambda m, x: m.a(m.norm(x).transpose(1, 2)), "channel axis"),
        (lambda m, x: m.a(m.norm(x) * m.g[:, None]), "channel axis"),
        (lambda m, x: m.a(F.layer_norm(x, (8, 8), m.w)), "one axis"),
        (lambda m, x: m.a(m.norm(m.a(x))), "shared"),
        (lambda m, x: m.norm(x @ m.w) @ m.w.T, "shared"),
        (lambda m, x: torch.addmm(x[0], m.norm(x[1]), m.w), "frozen"),
    ],
)
def test_refuses(forward, reason):
    refused(block(forward), tokens(), reason)


def test_float16_underflow():
    model = block(lambda m, x: m.a(F.rms_norm(x, (8,), m.g)), g=torch.full((8,), 2**-14)).half()
    refused(model, tokens(torch.float16), "underflow")


def test_unfrozen_weights_keep_their_gradients():
    refused(block(lambda m, x: m.a(m.norm(x))), tokens(), "frozen", gradients=True)


@pytest.mark.parametrize("norm", [{"elementwise_affine": False}, {"bias": False}])
def test_lowering_gives_a_norm_both_gain_and_shift(norm):
    model = block(lambda m, x: m.norm(x), norm=nn.LayerNorm(8, **norm))
    module = assert_fires("builtin.UnitNormGain", model, tokens()).module
    (node,) = (node for node in module.graph.nodes if op_name(node) == "layer_norm")
    assert len(node.all_input_nodes) == 3
    assert_refused("builtin.UnitNormGain", model.bfloat16(), tokens(torch.bfloat16), "float32 and float64")


def test_a_norm_with_gain_and_shift_is_no_match_for_lowering():
    result = assert_fires("builtin.UnitNormGain", block(lambda m, x: m.norm(x)), tokens(), times=0)
    assert result.report["builtin.UnitNormGain"].match_times == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_large_weight_that_is_exact_in_16_bits_stays_so(dtype):
    model = block(lambda m, x: m.a(m.norm(x)), a=nn.Linear(8, 8192).to(dtype).float())
    refused(model, tokens(), reason="exact in 16 bits")
    refused(model.to(dtype), tuple(x.to(dtype) for x in tokens()), reason="exact in 16 bits")
