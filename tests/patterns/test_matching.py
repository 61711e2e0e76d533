import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, weight
from making import make_pass, run
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxfusion
from fxfusion import PatternMatcherConfig, capture


def matches(matching, forward, *inputs, forms=("module", "traced"), parts=None, **members):
    """How many places match, which must be the same however the model is captured."""
    model, inputs = Fn(forward, **parts or {}), inputs or (torch.randn(4, 4, 4),)
    captured = {
        "module": lambda: model,
        "traced": lambda: torch.fx.symbolic_trace(model),
        "make_fx": lambda: make_fx(model)(*inputs),
    }
    (count,) = {
        run(make_pass(matching, **members), captured[form](), *inputs)[1].match_times for form in forms
    }
    return count


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: torch.relu(x.sin() + x),
        lambda self, x: F.relu(torch.add(x, x.sin()), inplace=True),
        lambda self, x: self.relu(x.sin().add_(x)),
        lambda self, x: torch.add(input=x, other=torch.sin(x), alpha=1).relu_(),
        lambda self, x: torch.ops.aten.relu.default(torch.ops.aten.add(x.sin(), x)),
        lambda self, x: F.dropout(x.sin().float() + x, 0.5, False).relu(),
    ],
)
def test_one_pattern_matches_every_spelling(forward):
    def matching(self, a, b):
        return (a.sin() + b).relu()

    assert (
        matches(matching, forward, parts={"relu": nn.ReLU(True)}, forms=("module", "traced", "make_fx")) == 1
    )


@pytest.mark.parametrize(
    ("matching", "forward", "count"),
    [
        (lambda self, x: x.softmax(-1), lambda self, x: F.softmax(x, dim=2), 1),
        (lambda self, x: x.softmax(-1), lambda self, x: F.softmax(x, dim=1), 0),
        (lambda self, x: x.mean(-1, keepdim=True), lambda self, x: torch.mean(x, [2], True), 1),
        (lambda self, x: x.mean(-1, keepdim=True), lambda self, x: x.mean(-1), 0),
        (lambda self, x: x.sum((1, 2)), lambda self, x: x.sum(dim=(-1, 1)), 1),
        (lambda self, x: x.sum(0), lambda self, x: x.sum(), 0),
        (lambda self, x: x.var(-1, unbiased=False), lambda self, x: x.var(-1, correction=0), 1),
        (lambda self, x: x.var(-1, unbiased=False), lambda self, x: x.var(-1), 0),
        (lambda self, a, b: a + b, lambda self, x: torch.add(x, x.sin(), alpha=3), 0),
        (lambda self, a, b: a + b, lambda self, x: x + 1, 0),
        (lambda self, a, b: a * b, lambda self, x: x * x, 1),
        (lambda self, a: a * a, lambda self, x: x * x.sin(), 0),
        (lambda self, a, b: a.sin() - b, lambda self, x: x - x.sin(), 0),
        (lambda self, x: x / 2, lambda self, x: torch.div(x, 2, rounding_mode="floor"), 0),
        (lambda self, x: x**2, lambda self, x: x.square(), 1),
        (lambda self, x: x * 2, lambda self, x: 2.0 * x, 1),
        (lambda self, x: x * 2, lambda self, x: x.long() * 2.0, 0),
        (lambda self, x: x * 1, lambda self, x: x * True, 0),
        (lambda self, x: x * 0.0, lambda self, x: x * -0.0, 0),
        (lambda self, x: x * 0.7978845608, lambda self, x: x * math.sqrt(2 / math.pi), 1),
        (lambda self, x: x * 0.7978845608, lambda self, x: x * 0.7979, 0),
        (lambda self, x: x / 8, lambda self, x: x / torch.tensor(8.0), 1),
        (lambda self, x: 1 - x, lambda self, x: torch.rsub(x, 1), 1),
        (lambda self, x: F.gelu(x), lambda self, x: F.gelu(x, approximate="tanh"), 0),
        (lambda self, x: F.relu6(x), lambda self, x: F.hardtanh(x, 0.0, 6.0), 1),
        (lambda self, x: x.transpose(-1, -2), lambda self, x: x.permute(0, 2, 1), 1),
        (lambda self, x: x.transpose(-1, -2), lambda self, x: x.permute(1, 2, 0), 0),
        (lambda self, x: x.flatten(1), lambda self, x: x.view(x.size(0), 16), 1),
        (lambda self, x: x.flatten(1), lambda self, x: x.view(16, 4), 0),
        (lambda self, x: x.view(*x.shape[:-1], 2, -1), lambda self, x: x.unflatten(2, (2, 2)), 1),
        (lambda self, x: x[..., : x.shape[-1] // 2], lambda self, x: x[:, :, 0:2], 1),
        (lambda self, x: x[..., : x.shape[-1] // 2], lambda self, x: x[:, :, 0:3], 0),
        (lambda self, x: x / math.sqrt(x.size(-1)), lambda self, x: x / 2, 1),
        (lambda self, a, b: torch.cat([a.relu(), b], 1), lambda self, x: torch.concat((x.relu(), x), -2), 1),
        (lambda self, a, b: torch.cat([a, b], 1), lambda self, x: torch.cat((x, x, x), 1), 0),
        (lambda self, x: x.max(1).values, lambda self, x: torch.max(x, 1)[0], 1),
        (lambda self, x: x.max(1).values, lambda self, x: torch.max(x, 1)[1], 0),
        (lambda self, x: x * torch.arange(4.0), lambda self, x: x * torch.tensor([0.0, 1, 2, 3]), 1),
        (lambda self, x: x * torch.arange(4.0), lambda self, x: x * torch.tensor([0.0, 1, 2, 4]), 0),
        (
            lambda self, x: F.interpolate(x, scale_factor=2.0),
            lambda self, x: F.interpolate(x, scale_factor=2),
            1,
        ),
        (
            lambda self, x: F.interpolate(x, scale_factor=2.0),
            lambda self, x: F.interpolate(x, scale_factor=3),
            0,
        ),
    ],
)
def test_what_matches(matching, forward, count):
    assert matches(matching, forward) == count


@pytest.mark.parametrize(
    ("setting", "matching", "forward", "count"),
    [
        ({"commutative": False}, lambda self, a, b: a.sin() + b, lambda self, x: x + x.sin(), 0),
        ({"match_attrs": False}, lambda self, x: x.softmax(-1), lambda self, x: x.softmax(0), 1),
        ({"match_constants": False}, lambda self, x: x * 2, lambda self, x: x * 3, 1),
        ({"rtol": 1e-2}, lambda self, x: x * 0.797, lambda self, x: x * 0.798, 1),
    ],
)
def test_config(setting, matching, forward, count):
    assert matches(matching, forward, config=PatternMatcherConfig(**setting)) == count
    assert matches(matching, forward) == 1 - count


def test_literals_optional_tensors_and_inner_values_are_captured():
    seen = []

    def matching(self, x, w, bias: Tensor | None, eps: float, dim: int):
        return (capture("product", F.linear(x, w, bias)) + eps).softmax(dim)

    def look(self, match):
        seen.append(
            (match["bias"], match["eps"], match["dim"], tuple(match["product"].shape), match["w"].constant)
        )
        return False

    model = Fn(lambda self, x: (self.layer(x) + 0.25).softmax(0), layer=nn.Linear(4, 3, bias=False))
    run(make_pass(matching, meet_requirements=look), model, torch.randn(2, 4))
    assert seen[0][:4] == (None, 0.25, 0, (2, 3))
    assert torch.equal(seen[0][4], model.layer.weight)


def test_a_refused_binding_goes_on_to_the_next():
    cls = make_pass(
        lambda self, x, gain: x * gain,
        lambda self, match: match["x"] / match["gain"].constant.reciprocal(),
        meet_requirements=lambda self, match: match["gain"].constant is not None,
    )
    module, entry = run(cls, Fn(lambda self, x: self.gain * x, gain=weight(4)), torch.randn(4))
    assert (entry.match_times, entry.effect_times, entry.rejections, ops(module)["div"]) == (1, 1, [], 1)


def test_several_outputs():
    cls = make_pass(
        lambda self, x: (x.amin(1), x.amax(1)), lambda self, match: torch.aminmax(match["x"], dim=1)
    )
    module, entry = run(cls, Fn(lambda self, x: x.amax(-1).exp() * x.amin(1)), torch.randn(3, 5))
    assert (entry.effect_times, ops(module)["aminmax"], ops(module)["amax"]) == (1, 1, 0)


def test_the_larger_alternative_wins():
    cls = make_pass(
        lambda self, x: x.neg(),
        lambda self, match: match["y"] - match["x"] if "y" in match else 0 - match["x"],
        larger=fxfusion.pattern(lambda self, x, y: x.neg() + y),
    )
    module, _ = run(cls, Fn(lambda self, x: -x + x.exp()), torch.randn(3))
    assert ops(module) == {"exp": 1, "sub": 1}


@torch.library.custom_op("fxfusion_tests::scaled", mutates_args=())
def scaled(x: Tensor, factor: float = 2.0) -> Tensor:
    return x * factor


scaled.register_fake(lambda x, factor=2.0: torch.empty_like(x))


def test_a_users_own_op():
    def matching(self, x, factor: float):
        return scaled(x, factor)

    cls = make_pass(matching, lambda self, match: match["x"] * match["factor"])
    model = Fn(lambda self, x: torch.ops.fxfusion_tests.scaled(scaled(x), factor=3))
    assert ops(run(cls, model, torch.randn(3))[0]) == {"mul": 2}


@pytest.mark.parametrize(
    ("matching", "message"),
    [
        (lambda self, x: x, "must return the result of an op"),
        (lambda self, x, unused: x.relu(), "cannot bind 'unused'"),
        (lambda self, x, dim: x.softmax(dim), r"Annotate parameters"),
        (lambda self, x: x.relu() if x.sum() > 0 else x, "cannot be traced"),
    ],
)
def test_a_malformed_pattern_is_named(matching, message):
    with pytest.raises(fxfusion.ConfigError, match=message):
        run(make_pass(matching), Fn(lambda self, x: x.relu()), torch.randn(3))
