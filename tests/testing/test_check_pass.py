import math

import pytest
import torch
from helpers import exact_passes
from strict_codegen import as_if_large
from torch.nn import functional as F

from fxfusion import (
    REG_DECOMPOSE_PASS,
    REG_FUSION_PASS,
    ConfigError,
    DecomposePass,
    FusionBasePass,
    PatternFusionPass,
    Reject,
    SubgraphBoundary,
    SubgraphRewriter,
)
from fxfusion.driver.tuning import Tuner
from fxfusion.ir import traits
from fxfusion.testing import check_pass


def rule(written, rewritten, requirement=lambda **bound: True, **registration):
    """A pass from two functions of the same parameters."""

    def bound(match):
        return {name: match[name] for name in match.pattern.parameters}

    class Rule(PatternFusionPass):
        def patterns(self):
            return [written]

        def meet_requirements(self, match):
            return requirement(**bound(match))

        def replacement(self, match):
            return rewritten(**bound(match))

    return REG_FUSION_PASS(**registration)(Rule)


def floats(**bound):
    dtypes = {value.dtype for value in bound.values() if hasattr(value, "dtype")}
    return len(dtypes) == 1 and dtypes.pop().is_floating_point


def scaled_relu(x, scale: float):
    return (x * scale).relu()


def softmax(x, dim: int):
    return x.softmax(dim)


def rms_norm(x, gain, eps: float):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * gain


def conv_then_scale(x, weight, bias, scale):
    return F.conv2d(x, weight, bias) * scale


def rotate_half(x):
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)


def plain_softmax(x, dim):
    return x.exp() / x.exp().sum(dim, keepdim=True)


# Each keeps shape and dtype. Most are right for the inputs that a hurried test would use.
WRONG = {
    "negative scale through relu": (scaled_relu, lambda x, scale: x.relu() * scale),
    "scale through relu6": (lambda x: F.relu6(x * 2), lambda x: F.relu6(x) * 2),
    "ignored axis": (softmax, lambda x, dim: x.softmax(-1)),
    "overflow": (softmax, plain_softmax),
    "swapped operands": (lambda a, b: (a @ b).mT, lambda a, b: a.mT @ b.mT),
    "sign lost": (lambda x: x.pow(2).sqrt(), lambda x: x.clone()),
    "ties": (lambda a, b: torch.where(a > b, a, -b), lambda a, b: torch.where(a >= b, a, -b)),
    "broadcast addend counted once": (lambda a, b: (a + b).sum(), lambda a, b: a.sum() + b.sum()),
    "biased variance": (lambda x: x.var(-1), lambda x: x.var(-1, unbiased=False)),
    "other gelu": (lambda x: F.gelu(x), lambda x: x * torch.sigmoid(1.702 * x)),
    "epsilon outside the root": (
        rms_norm,
        lambda x, gain, eps: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + eps) * gain,
    ),
    "bias left unscaled": (
        conv_then_scale,
        lambda x, weight, bias, scale: F.conv2d(x, weight * scale.reshape(-1, 1, 1, 1), bias),
    ),
}
RIGHT = {
    "positive scale": (
        scaled_relu,
        lambda x, scale: x.relu() * scale,
        lambda x, scale: scale > 0 and floats(x=x),
    ),
    "distribution": (lambda a, b, c: a * c - b * c, lambda a, b, c: (a - b) * c, floats),
    "transposed product": (
        lambda a, b: (a @ b).mT,
        lambda a, b: b.mT @ a.mT,
        lambda a, b: min(a.ndim, b.ndim) > 1,
    ),
    "sizes in the pattern": (rotate_half, lambda x: rotate_half(x.neg()).neg(), floats),
    "unpacked shape": (
        lambda x: x.reshape(*x.shape[:-1], 2, -1).relu(),
        lambda x: x.relu().unflatten(-1, (2, -1)),
    ),
    "math on a size": (lambda x: x / math.sqrt(x.shape[-1]), lambda x: x * x.shape[-1] ** -0.5, floats),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_pass_gets_a_counter_example(name):
    with pytest.raises(
        AssertionError, match=r"(?s)Rule is wrong: .*(largest error|NaN|infinite).*Counter-example"
    ):
        check_pass(rule(*WRONG[name], floats))


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_pass_raises_no_alarm(name):
    assert check_pass(rule(*RIGHT[name]), cases=15) == 15


@pytest.mark.parametrize("name", exact_passes())
def test_no_false_alarm_on_a_built_in_pass(name, monkeypatch):
    monkeypatch.setattr(Tuner, "_measure", lambda tuner, rewrite: 0.5)
    # The ops that earlier tests have declared would change what is drawn.
    for family in vars(traits.ops).values():
        if isinstance(family, traits.Family):
            own = [op for op in family._names if op.rpartition("::")[0] in ("", "fxfusion", "mkl", "mkldnn")]
            monkeypatch.setattr(family, "_names", dict.fromkeys(own))
    earlier = ["builtin.OneDnnConv"] * (name == "builtin.ChannelsLast")
    with as_if_large():
        assert check_pass([name, *earlier], cases=4, tune=name == "builtin.MklLinear") > 0


def test_the_counter_example_names_each_argument():
    with pytest.raises(
        AssertionError, match=r"scaled_relu\(x, scale\), where\n  x is an input, (?s:.*)scale is -"
    ):
        check_pass(rule(*WRONG["negative scale through relu"], floats))


def test_a_pass_that_is_wrong_only_for_integers():
    with pytest.raises(AssertionError, match="int64"):
        check_pass(
            rule(
                lambda x: x // 2,
                lambda x: x // 2 if x.is_floating_point() else x.div(2, rounding_mode="trunc"),
            )
        )


def test_a_pass_that_is_wrong_only_for_constants():
    def folded(x, y):
        return x + y.constant.abs()

    with pytest.raises(AssertionError, match="y is a constant"):
        check_pass(rule(lambda x, y: x - y, folded, lambda x, y: y.constant is not None and floats(x=x, y=y)))


def test_a_hook_that_crashes_on_an_awkward_shape():
    with pytest.raises(AssertionError, match=r"(?s)IndexError.*Counter-example"):
        check_pass(rule(lambda x: x.relu(), lambda x: x.clamp(min=0), lambda x: x.shape[1] > 0))


def test_a_lossy_pass_is_held_to_its_own_tolerance():
    assert check_pass(rule(lambda x: x.tanh(), lambda x: x.tanh() * 1.01, floats, tolerance=0.02), cases=10)
    with pytest.raises(AssertionError, match=r"tolerance is 0\.005"):
        check_pass(rule(lambda x: x.tanh(), lambda x: x.tanh() * 1.01, floats, tolerance=0.005))


def test_a_pass_that_never_fires_fails_with_its_reasons():
    with pytest.raises(AssertionError, match=r"(?s)never fired.*refused: not today"):
        check_pass(rule(lambda x: x.relu(), lambda x: x, lambda x: Reject("not today")), cases=1)


@pytest.mark.parametrize("keeps_bias", [True, False])
def test_a_decompose_pass_is_tried_on_its_ops(keeps_bias):
    @REG_DECOMPOSE_PASS(["conv2d"])
    class SplitGroups(DecomposePass):
        def meet_requirements(self, node):
            return node["groups"] > 1 and (node["bias"] is None or not keeps_bias)

        def replacement(self, node):
            groups = node["groups"]
            pairs = zip(node["input"].chunk(groups, -3), node["weight"].chunk(groups, 0))
            options = node["stride"], node["padding"], node["dilation"]
            return torch.cat([torch.conv2d(x, w, None, *options) for x, w in pairs], -3)

    if keeps_bias:
        assert check_pass("SplitGroups", cases=5) >= 5
    else:
        with pytest.raises(AssertionError, match=r"(?s)is wrong.*aten.conv2d"):
            check_pass("SplitGroups")


def test_a_whole_graph_pass_is_tried_on_the_given_patterns():
    @REG_FUSION_PASS()
    class DropsAcos(FusionBasePass):
        def run(self, graph):
            for node in graph.find("acos"):
                SubgraphRewriter(graph).replace(SubgraphBoundary([node]), torch.asin)

    with pytest.raises(AssertionError, match="DropsAcos is wrong"):
        check_pass(DropsAcos, patterns=[lambda x: x.tanh().acos()])


def test_a_whole_graph_pass_is_tried_on_the_stock_programs():
    @REG_FUSION_PASS()
    class DropsNorms(FusionBasePass):
        def run(self, graph):
            for node in graph.find("batch_norm"):
                SubgraphRewriter(graph).replace(SubgraphBoundary([node]), lambda x, *rest: x.clone())

    with pytest.raises(AssertionError, match=r"(?s)DropsNorms is wrong.*BatchNorm.*def forward"):
        check_pass(DropsNorms)


def test_bad_arguments():
    with pytest.raises(ConfigError, match=r"Did you mean .builtin\.DeadCode"):
        check_pass("builtin.DedCode")
    with pytest.raises(ConfigError, match="cases must be"):
        check_pass("builtin.DeadCode", cases=0)


def test_the_caller_s_random_state_is_kept():
    before = torch.get_rng_state()
    check_pass("builtin.DeadCode", cases=1)
    assert torch.equal(before, torch.get_rng_state())
