"""The budget itself, on a lossy pass of a user's, which needs no kernel."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from torch import nn

import fxfusion
from fxfusion import (
    REG_DECOMPOSE_PASS,
    REG_TARGET,
    ConfigError,
    DecomposePass,
    InputError,
    PassError,
    Report,
    Target,
)
from fxfusion.budget import ranking
from fxfusion.budget.error import error_of, squares_of
from fxfusion.budget.replay import Run
from fxfusion.torch_compile.backend import backend


@REG_DECOMPOSE_PASS(["tanh"], default=False, tolerance=0.3)
class RoughTanh(DecomposePass):
    def replacement(self, node):
        return node["input"].clamp(-1, 1)


def branches(*gains):
    """Each tanh loses about a seventh of its size, and counts with its gain."""
    return Fn(lambda m, x: x + sum(gain * (x + n / 100).tanh() for n, gain in enumerate(gains)))


def run(model, x, dynamic_shapes=None, **settings):
    settings = {"passes": [RoughTanh], "target": "portable"} | settings
    return fxfusion.PassRunner(**settings).run(model, x, dynamic_shapes=dynamic_shapes)


def error(module, model, inputs):
    expected, actual = (torch.cat([each(x) for x in inputs]) for each in (model, module))
    return ((actual - expected).norm() / expected.norm()).item()


def test_the_layers_that_cost_most_stay_exact_and_the_report_has_the_true_error():
    model, inputs = branches(0.01, 3, 0.02, 2, 0.01), [torch.randn(rows, 8) for rows in (5, 9, 2)]
    result = run(model, inputs[0], ({0: torch.export.Dim("rows")},), calibration=iter(inputs), max_error=0.01)
    kept = sorted(name for name, precision in result.report.precisions.items() if precision == "float32")
    assert kept == ["tanh_1", "tanh_3"] and result.report["RoughTanh"].effect_times == 3
    assert 0 < result.report.error == pytest.approx(error(result.module, model, inputs), rel=1e-3)
    assert "costs too much of max_error=0.01" in result.report["RoughTanh"].rejections[0].reason
    assert "3 of 5 layers. The error on 3 calibration inputs" in str(result.report)
    again = Report.from_json(result.report.to_json())
    assert (again.error, again.precisions) == (result.report.error, result.report.precisions)


@pytest.mark.parametrize("max_error", [0.005, 0.02, 0.04])
def test_errors_that_add_up_in_step_are_held_too(max_error):
    model, x = branches(*[0.1] * 12), torch.randn(9, 8)
    result = run(model, x, max_error=max_error)
    assert error(result.module, model, [x]) <= max_error
    assert (result.report["RoughTanh"].effect_times > 0) == (max_error > 0.005)


@pytest.mark.parametrize("end", [lambda y: y, lambda y: (y * 1e4).long()], ids=["gradients", "none"])
def test_many_layers_are_ranked_in_a_few_runs_where_there_are_gradients(end, monkeypatch):
    gains = [3 if n in (7, 40) else 1e-6 for n in range(ranking.MOST_TRIALS + 1)]
    model, x = Fn(lambda m, x: end(m.sum(x)), sum=branches(*gains)), torch.randn(9, 8)
    trials = mock.create_autospec(Run.outputs_if, side_effect=Run.outputs_if)
    monkeypatch.setattr(Run, "outputs_if", trials)
    report = run(model, x, max_error=0.04).report
    kept = {name for name, precision in report.precisions.items() if precision == "float32"}
    assert {"tanh_7", "tanh_40"} <= kept and len(kept) < 30
    assert trials.call_count == (0 if end(x) is x else len(gains))
    if end(x) is x:
        alone = 3 * (x + 0.07).tanh().sub((x + 0.07).clamp(-1, 1)).norm() / model(x).norm()
        assert report["RoughTanh"].rejections[0].reason.endswith(f"an error of {alone:.2g}")


def test_a_budget_that_no_layer_meets_gives_the_exact_result():
    model, x = branches(1, 2), torch.randn(4, 8)
    result = run(model, x, max_error=1e-4)
    torch.testing.assert_close(result.module(x), model(x))
    assert (
        "all float32, since no layer meets max_error=0.0001 on the example inputs" in result.report.notes[-1]
    )


def test_a_layer_over_its_tolerance_is_left_alone_where_verify_alone_raises():
    @REG_DECOMPOSE_PASS(["tanh"], default=False, tolerance=0.01)
    class Identity(DecomposePass):
        def replacement(self, node):
            return node["input"] * 1

    model, x = Fn(lambda m, x: (x / 100).tanh() + x.tanh() / 100), torch.randn(4, 8)
    with pytest.raises(PassError, match="verify failed"):
        run(model, x, passes=[Identity], verify=True)
    report = run(model, x, passes=[Identity], verify=True, max_error=0.9).report
    assert report.precisions == {"tanh": "Identity", "tanh_1": "float32"}
    assert "over its tolerance on the calibration inputs" in report["Identity"].rejections[0].reason
    assert "Without lossy passes: Compared the finished module" in str(report)


def test_whole_numbers_may_be_off_by_the_steps_that_a_pass_declares():
    def rounding_down(**settings):
        @REG_DECOMPOSE_PASS(["to"], default=False, **settings)
        class RoundUp(DecomposePass):
            def replacement(self, node):
                return node.with_args(input=node["input"] + 0.5)

        return {"passes": [RoundUp]}

    model, x = Fn(lambda m, x: x.clamp(-9, 9).long()), torch.randn(4, 8)
    with pytest.raises(PassError, match="differ, by up to 1"):
        run(model, x, verify=True, **rounding_down())
    assert run(model, x, verify=True, **rounding_down(steps=1)).report["RoundUp"].effect_times == 1
    assert run(model, x, max_error=0.01, **rounding_down(steps=1)).report["RoundUp"].effect_times == 1
    with pytest.raises(ConfigError, match="steps= of RoundUp must be a whole number"):
        rounding_down(steps=0.5)


def test_calibrating_changes_neither_the_model_nor_the_inputs_nor_the_result():
    def forward(m, x):
        m.count.add_(1)
        return x.mul_(2).tanh() + 3 * x.add(1).tanh() + m.count

    model, x = Fn(forward, count=torch.zeros(1)), torch.randn(4, 8) / 8
    before = x.clone()
    result = run(model, x, max_error=0.01)
    assert torch.equal(x, before) and model.count == 0 and result.report["RoughTanh"].effect_times == 1
    assert (
        error(
            lambda x: result.module(x.clone()),
            lambda x: forward(Fn(None, count=torch.zeros(1)), x.clone()),
            [x],
        )
        < 0.01
    )


def test_a_vendor_offers_a_precision_and_sees_exact_values_once():
    seen = []

    @REG_DECOMPOSE_PASS(["linear"], default=False, tolerance=0.5)
    class Coarse(DecomposePass):
        precision = "int4"

        def largest(self, layer):
            seen.append(values := self.context.calibration.values(layer["input"]))
            return max(x.abs().max().item() for x in values)

        def replacement(self, layer):
            step = self.context.calibration.once(layer, self.largest) / 7
            return F.linear(layer["input"].div(step).round() * step, layer["weight"], layer["bias"])

    @REG_TARGET("acme")
    class Acme(Target):
        passes, precisions = [Coarse], ["int4"]

    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).eval(), torch.randn(4, 8)
    report = run(model, x, passes=None, target="acme", precision="int4", max_error=1).report
    assert list(report.precisions.values()) == ["int4", "int4"]
    torch.testing.assert_close(seen, [[x], [model[:2](x)]])
    run(model, x, passes=None, target="acme", precision="int4", max_error=1e-6)
    assert len(seen) == 4


def test_each_output_is_measured_by_itself_and_over_all_calls():
    ones, mask = torch.ones(4), torch.tensor([1, -torch.inf, torch.finfo().min])
    calls = [squares_of((100 * ones, ones, mask), (100 * ones, gain * ones, mask)) for gain in (1, 1, 1, 2)]
    assert error_of(calls) == 0.5
    assert error_of([squares_of(torch.arange(4), torch.tensor([0, 1, 3, 9]), steps=1)]) == 0.25
    assert error_of([squares_of(ones, ones * torch.nan)]) == torch.inf


X = torch.ones(4, 8)


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        (
            {"precision": "int3"},
            ConfigError,
            "precision must be 'bfloat16', 'int4', 'int8' or None, not 'int3'",
        ),
        ({"precision": torch.bfloat16}, ConfigError, "Did you mean 'bfloat16'"),
        (
            {"precision": "int8"},
            ConfigError,
            "'portable' does not offer precision='int8'. Use target='codegen'",
        ),
        *(({"max_error": x}, ConfigError, "must be a number above 0") for x in (0, -1, torch.nan, "1", True)),
        ({"calibration": []}, InputError, "calibration is empty"),
        ({"max_error": 0.1}, InputError, "are blank"),
        ({"calibration": 3}, ConfigError, "must be an iterable of example inputs"),
        ({"calibration": itertools.repeat(X)}, InputError, "more than 1024 inputs"),
        ({"calibration": [X, X * torch.nan]}, InputError, "Calibration input 1 holds a NaN"),
        ({"calibration": [X.to("meta")]}, InputError, "holds no real values"),
        (
            {"calibration": [X, X[:2]]},
            InputError,
            r"input 1 is unlike the example inputs: x has the shape \[2, 8\]",
        ),
        ({"calibration": [(X, X)]}, InputError, "input 0 is unlike the example inputs: too many"),
        ({"calibration": [{"y": X}]}, InputError, "input 0 is unlike the example inputs"),
        ({"max_error": 0.1, "freeze": False}, ConfigError, "needs frozen weights"),
    ],
)
def test_bad_input(settings, kind, message):
    with pytest.raises(kind, match=message):
        run(branches(1), X, **settings)


def test_examples_without_values_cannot_stand_in():
    with pytest.raises(InputError, match="holds no real values"):
        run(torch.fx.symbolic_trace(branches(1)), fxfusion.TensorDesc((4, 8), torch.float32), max_error=0.1)


def test_the_backend_points_to_accelerate(fresh_dynamo):
    with pytest.raises(Exception, match=r"fxfusion\.accelerate"):
        torch.compile(branches(1), backend=backend, options={"max_error": 0.1})(X)


def test_benchmark_and_explain_take_a_budget():
    model, x, settings = branches(0.1, 3), torch.randn(4, 8), {"passes": [RoughTanh], "max_error": 0.01}
    measured = fxfusion.benchmark(model, x, seconds=0, **settings)
    assert measured.mismatch is None and measured.largest_error > 1e-3
    assert (
        "max_error is 0.01"
        in fxfusion.benchmark(model, x, seconds=0, calibration=[x / 99], **settings).mismatch
    )
    assert len(fxfusion.explain(RoughTanh, model, x, **settings).rewrites) == 2
