import copy

import pytest
import torch
from helpers import Fn, randomized, weight
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import fxfusion

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
routes = pytest.mark.parametrize("route", ["optimize", "compile", "dynamo graph"])


@pytest.fixture
def rewritten(matmul_add, reports):
    """Gives the model with MatMulAdd applied, and how often that fired."""

    def rewrite(route, model, x, dynamic=False):
        if route == "compile":
            fast = torch.compile(model, backend="fxfusion", dynamic=dynamic, options={"passes": [matmul_add]})
            fast(x.clone())
            return fast, sum(report["MatMulAdd"].effect_times for report in reports())
        runner, results = fxfusion.PassRunner(passes=[matmul_add], freeze=False), []
        if route == "optimize":
            results.append(
                runner.run(model, x, dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.AUTO},) if dynamic else None)
            )
            fast = results[0].module
        else:
            fast = torch.compile(
                model, backend=lambda *a: results.append(runner.run(*a)) or results[-1].module
            )
            fast(x.clone())
        return fast, sum(result.report["MatMulAdd"].effect_times for result in results)

    return rewrite


def model_of(forward):
    return Fn(forward, w=weight(4, 4), b=weight(4))


def assert_same_gradients(fast, model, x):
    outputs = [run(x) for run in (fast, model)]
    assert_close(*outputs)
    assert [y.requires_grad for y in outputs[0]] == [y.requires_grad for y in outputs[1]]
    assert_close(*(torch.autograd.grad(ys[0].sum(), [model.w, model.b]) for ys in outputs))


@routes
def test_both_branches_of_a_cond_are_rewritten(rewritten, route):
    def forward(m, x):
        return (torch.cond(x.sum() > 0, lambda x: x @ m.w + m.b, lambda x: (x @ m.w + x).sin(), (x,)) * 2,)

    model, x = model_of(forward), torch.randn(3, 4)
    fast, times = rewritten(route, model, x)
    assert times == 2
    for given in (x, -x):
        assert_close(fast(given), model(given))


@routes
def test_no_gradient_flows_through_a_no_grad_region(rewritten, route):
    def forward(m, x):
        with torch.no_grad():
            target = (x @ m.w + m.b).relu()
            product = x @ m.w
            with torch.enable_grad():
                inner = x @ m.w + m.b
            largest = inner.max(1)
        return (x @ m.w + m.b) * target + inner * largest.values[:, None], product + m.b, target

    model, x = model_of(forward), torch.randn(3, 4)
    fast, times = rewritten(route, model, x)
    assert times == 4
    assert_same_gradients(fast, model, x)
    assert torch.is_grad_enabled()


@routes
def test_a_no_grad_region_may_update_a_weight(rewritten, route):
    def forward(m, x):
        with torch.no_grad():
            m.b.add_((x @ m.w + x).mean(0))
        return (x @ m.w + m.b,)

    model, x = model_of(forward), torch.randn(3, 4)
    fast, times = rewritten(route, model, x)
    twin = copy.deepcopy(model)
    assert times == 2
    for _ in range(2):
        assert_close(fast(x), twin(x))
    assert_close(model.b, twin.b)


@routes
def test_an_autocast_region_is_rewritten_in_its_own_dtypes(rewritten, route):
    def forward(m, x):
        with torch.autocast("cpu"):
            low = x @ m.w
            fused, mixed = low @ m.w + low, x @ m.w + m.b
            with torch.autocast("cpu", enabled=False):
                exact = x @ m.w + m.b
        return fused, mixed, exact

    model, x = model_of(forward), torch.randn(3, 4)
    fast, times = rewritten(route, model, x)
    assert times == 2
    actual, expected = fast(x), model(x)
    assert_close(actual[0], expected[0], atol=0.1, rtol=0.05)
    assert_close(actual[1:], expected[1:])


@pytest.mark.parametrize("route", ["optimize", "compile"])
def test_a_body_knows_sizes_that_its_operands_hold_only_as_a_product(rewritten, route):
    def forward(m, x):
        flat = x.flatten(0, 1)
        with torch.autocast("cpu"):
            low = flat @ m.w
            return ((low @ m.w + low).reshape(flat.shape[0] * 2, 2),)

    model = model_of(forward)
    fast, times = rewritten(route, model, torch.randn(3, 5, 4), dynamic=True)
    x = torch.randn(7, 2, 4)
    assert times == 1
    assert_close(fast(x), model(x), atol=0.2, rtol=0.05)


def test_inference_mode_and_a_setting_that_outlasts_the_graph(rewritten):
    def forward(m, x):
        with torch.inference_mode():
            y = x @ m.w + m.b
        torch.set_grad_enabled(False)
        return y, x @ m.w + m.b

    model, x = model_of(forward), torch.randn(3, 4)
    with torch.enable_grad():
        fast, times = rewritten("compile", model, x)
    with torch.enable_grad():
        actual = fast(x)
        assert not torch.is_grad_enabled()
        assert_close(actual, model(x))
    assert times == 2 and not any(y.requires_grad for y in actual)


def test_frozen_weights_are_folded_in_a_branch_and_survive_a_copy():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda x: m.norm(m.conv(x)).relu(), lambda x: m.conv(x).relu(), (x,))

    model = randomized(Fn(forward, conv=nn.Conv2d(3, 8, 1), norm=nn.BatchNorm2d(8)))
    x = torch.randn(2, 3, 8, 8)
    result = fxfusion.PassRunner().run(model, x)
    assert "batch_norm" in {step.op for rewrite in result.report.rewrites for step in rewrite.before}
    for fast in (result.module, copy.deepcopy(result.module)):
        for given in (x, -x):
            assert_close(fast(given), model(given), atol=1e-4, rtol=1e-4)
