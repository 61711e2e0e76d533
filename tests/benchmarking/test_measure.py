import copy
import statistics

import pytest
import torch
from helpers import Fn, randomized
from torch import nn

import fxfusion
from fxfusion import REG_DECOMPOSE_PASS, ConfigError, DecomposePass, InputError, TensorDesc
from fxfusion.benchmarking.models import EMBEDDED


def conv_net():
    return randomized(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.5), nn.ReLU()))


def scaling_pass(**registration):
    @REG_DECOMPOSE_PASS(["relu"], **registration)
    class OnePercentOff(DecomposePass):
        def replacement(self, node):
            return node["input"].clamp(min=0) * 1.01

    return OnePercentOff


@pytest.mark.parametrize("form", ["module", "program", "graph"])
def test_it_measures_and_prints_every_kind_of_model(form):
    model, x = conv_net().eval(), torch.randn(2, 3, 8, 8)
    if form == "program":
        result = fxfusion.benchmark(torch.export.export(model, (x,)), seconds=0)
    else:
        result = fxfusion.benchmark(
            model if form == "module" else torch.fx.symbolic_trace(model), x, seconds=0
        )
    assert result.report["builtin.FoldBatchNorm"].effect_times == 1
    assert result.mismatch is None and 0 < result.largest_error < 1e-5
    rounds = zip(result.original.turns, result.optimized.turns)
    assert result.speedup == statistics.median(before / after for before, after in rounds)
    for part in ("median ms", "spread ms", f"{result.speedup:.2f}x", "Largest error", str(result.report)):
        assert part in str(result)


def test_a_result_with_packed_weights_can_itself_be_measured():
    x = torch.randn(2, 3, 8, 8)
    assert fxfusion.benchmark(fxfusion.optimize(conv_net().eval(), x), x, seconds=0).mismatch is None


def test_a_wrong_pass_shows_as_an_error_of_its_size():
    for measure in (fxfusion.benchmark, fxfusion.profile):
        with pytest.raises(fxfusion.PassError):
            measure(nn.ReLU(), torch.randn(9), passes=[scaling_pass()], seconds=0)
    result = fxfusion.benchmark(nn.ReLU(), torch.randn(9), passes=[scaling_pass()], seconds=0, verify=False)
    assert result.largest_error == pytest.approx(0.01, rel=1e-3)
    assert "DISAGREE" in str(result)


def test_a_lossy_pass_is_allowed_its_tolerance():
    result = fxfusion.benchmark(nn.ReLU(), torch.randn(9), passes=[scaling_pass(tolerance=0.02)], seconds=0)
    assert result.mismatch is None and result.largest_error > 0.009


def test_a_training_model_and_the_random_state_are_left_alone():
    model, x = conv_net().train(), torch.randn(2, 3, 8, 8)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert fxfusion.benchmark(model, x, seconds=0).mismatch is None
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("freeze", [True, False])
def test_a_model_that_writes_to_its_input_and_its_state(freeze):
    model = Fn(lambda self, x, *, step: x.add_(self.count.add_(step)), count=torch.zeros(3))
    x = torch.ones(3)
    assert fxfusion.benchmark(model, x, {"step": 2}, seconds=0, freeze=freeze).mismatch is None
    assert (x.tolist(), model.count.tolist()) == ([1, 1, 1], [0, 0, 0])


@pytest.mark.parametrize(
    ("model", "inputs", "seconds", "error", "message"),
    [
        (torch.fx.symbolic_trace(nn.ReLU()), None, 0, InputError, "needs example inputs"),
        (torch.fx.symbolic_trace(nn.ReLU()), TensorDesc((2,)), 0, InputError, "real tensors"),
        (nn.Linear(2, 2, device="meta"), torch.empty(2, device="meta"), 0, InputError, "meta device"),
        (nn.ReLU(), torch.ones(2), float("nan"), ConfigError, "seconds must be"),
    ],
)
def test_what_cannot_be_timed_is_refused(model, inputs, seconds, error, message):
    with pytest.raises(error, match=message):
        fxfusion.benchmark(model, inputs, seconds=seconds)


@pytest.mark.parametrize("name", EMBEDDED)
def test_an_embedded_model_is_the_same_each_time_and_leaves_the_seed_alone(name):
    first, inputs = EMBEDDED[name]()
    torch.manual_seed(5)
    random_state = torch.get_rng_state()
    second, same_inputs = EMBEDDED[name]()
    torch.testing.assert_close(first(*inputs), second(*same_inputs), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
