"""Long sums and variances are measured against float64, since eager itself loses digits on some of them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from strict_codegen import as_if_large, reruns
from targets.codegen.together import Together, case, kernels_of
from torch import nn

import fxfusion
from fxfusion.targets.codegen.precision.layers import our


def errors(built):
    wide = [[x.double() for x in own] for own in built.example]
    with torch.no_grad(), reruns() as given_up:
        pairs = zip(built.cases, copy.deepcopy(built.model).double()(wide), built.module(built.example))
    assert not given_up
    return {name: ((found - exact).abs().max() / exact.abs().max()).item() for name, exact, found in pairs}


def test_values_far_from_zero_keep_their_spread():
    seconds = 1.7e9 + 300 * torch.randn(4, 6, 50)
    cases = {
        "var": case(lambda m, x: x.var(2), seconds),
        "std of columns": case(lambda m, x: x.std((0, 1), correction=0), seconds),
        "tiny std": case(lambda m, x: x.std(2), 1e-25 * torch.randn(4, 6, 50)),
        "layer norm": case(lambda m, x: F.layer_norm(x, (50,)), seconds),
        "group norm": case(lambda m, x: F.group_norm(x, 2), seconds),
    }
    assert {
        name: error for name, error in errors(Together(cases, verify=False)).items() if not error < 2e-6
    } == {}


def test_small_terms_are_not_lost_behind_a_large_one():
    count = 1 << 20
    scores, values = torch.full((1, 1, count, 1), -21.5), torch.full((1, 1, count, 1), 3.0)
    scores[:, :, 0], values[:, :, 0] = 0, 1
    terms = torch.full((3, 1 << 15), 5e-8)
    terms[:, 0] = 1
    cases = {
        f"{queries} queries": case(
            lambda m, *x: F.scaled_dot_product_attention(*x), torch.ones(1, 1, queries, 1), scores, values
        )
        for queries in (1, 9)
    }
    cases["rising scores"] = case(
        lambda m, *x: F.scaled_dot_product_attention(*x),
        torch.rand(1, 1, 17, 1),
        torch.linspace(-9, 9, 20000).view(1, 1, -1, 1),
        1 + torch.rand(1, 1, 20000, 5),
    )
    cases["product"] = case(lambda m, x: x @ m.ones, terms, ones=torch.ones(1 << 15, 3))
    assert {
        name: error for name, error in errors(Together(cases, verify=False)).items() if not error < 6e-5
    } == {}


def test_a_large_zero_point_is_taken_off_exactly():
    weight = torch.randint(128, (8, 16384), dtype=torch.int8)
    model = Fn(
        lambda m, x: our.quantized_linear(our.quantize(x, 1.0, 230, 0, 255), m.w, None, None, 230), w=weight
    )
    x = torch.zeros(3, 16384)
    x[1, 5] = -1
    found = fxfusion.optimize(model, x, target="codegen")
    assert kernels_of(found) == ["product"]
    assert torch.equal(found(x), x @ weight.float().T)


def test_an_image_shrinks_by_a_power_of_two_in_a_loop():
    built = Together({"shrunk": case(lambda m, x: F.interpolate(x.relu(), size=(2, 6)), [1, 2, 128, 3])})
    assert built.left_to_torch == []
    built.assert_agrees(threads=[1])


@pytest.fixture(scope="module", params=[(24, 11), (96, 3)], ids=["own tiles", "shared tiles"])
def winograd(request):
    channels, size = request.param
    torch.manual_seed(0)
    built = Together(
        {"conv": case(nn.Conv2d(channels, channels, 3, padding=1, bias=False), [1, channels, size, size + 2])}
    )
    assert kernels_of(built.module) == ["winograd"]
    return built


def results(built, x):
    with torch.no_grad(), as_if_large(2), reruns() as given_up:
        return built.model([[x]])[0], built.module([[x]])[0], bool(given_up)


def test_winograd_gives_exact_zeros_for_a_blank_window_by_itself(winograd):
    x = winograd.example[0][0].relu()
    x[..., 2:] = 0
    expected, found, gave_up = results(winograd, x)
    assert torch.equal(found == 0, expected == 0) and not gave_up


@pytest.mark.parametrize("outlier", [100, -999, -9999, 1e6, 1e20, 9.97e36])
def test_winograd_keeps_an_outlier_within_its_windows(winograd, outlier):
    for column in range(5):
        x = winograd.example[0][0].clone()
        x[0, 1, 1, column] = outlier
        expected, found, _ = results(winograd, x)
        for y in (expected, found):
            y[..., :3, max(column - 1, 0) : column + 2] = 0
        assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()


READERS = {
    "peaks": (lambda y: y * (F.max_pool2d(y, 3, 1, 1) == y), False),
    "argmax": (lambda y: y.relu().flatten(2).argmax(2), False),
    "sign": (lambda y: y.sign(), False),
    "floor": (lambda y: (y * 2).floor(), False),
    "floored quotient": (lambda y: y.div(2, rounding_mode="floor"), False),
    "continuous": (lambda y: F.normalize(F.max_pool2d(y.relu(), 2)).softmax(1), True),
}


@pytest.mark.parametrize("reader", READERS)
def test_winograd_is_not_used_in_front_of_a_jump(reader):
    read, is_used = READERS[reader]
    built = Together({reader: case(lambda m, x: read(m.conv(x)), [1, 8, 8, 8], conv=nn.Conv2d(8, 8, 3))})
    assert ("winograd" in kernels_of(built.module)) == is_used


def test_logarithms_are_rounded_as_float64_would_round_them():
    x = torch.randint(-(2**31), 2**31, (1 << 14,)).int().view(torch.float32)
    special = torch.tensor([0, -0.0, 1, -1, torch.inf, -torch.inf, torch.nan, 1e-45, 3.4028235e38])
    x = torch.cat([x, special, torch.arange(1.0, 4097)])
    built = Together(
        {"logs": case(lambda m, x: torch.stack([x.log(), x.log1p(), x.log2()]), x)}, verify=False
    )
    (found,), (exact,) = built.module([[x]]), built.model([[x.double()]])
    torch.testing.assert_close(found, exact.float(), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit()[found == 0], exact.signbit()[found == 0])
