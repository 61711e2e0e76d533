import copy
import io

import pytest
import torch
from helpers import Fn, ops, randomized
from torch import nn

import fxfusion
from fxfusion.support.comparison import difference
from fxfusion.support.timing import Timing
from fxfusion.targets import auto
from fxfusion.targets.inductor.target import Inductor
from fxfusion.targets.onnxruntime.target import OnnxRuntime

pytest.importorskip("onnxruntime")


@torch.library.custom_op("fxfusion_tests::flat_cumsum", mutates_args=())
def flat_cumsum(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1).cumsum(0).view(x.shape)


flat_cumsum.register_fake(torch.empty_like)


def one_turn(seconds):
    return Timing(seconds, 0, 1, (seconds,))


def network():
    def forward(self, x, *, shift):
        y = flat_cumsum(self.norm(self.conv(x)).relu())
        return {"out": self.head(y.view(x.shape[0], -1)) + shift, "first": x[:, 0]}

    return randomized(Fn(forward, conv=nn.Conv2d(3, 4, 3), norm=nn.BatchNorm2d(4), head=nn.Linear(16, 5)))


@pytest.mark.parametrize("target", ["onnxruntime", "inductor"])
def test_regions_go_to_the_engine_and_a_custom_op_stays_in_torch(target):
    model, x, shift = network(), torch.randn(1, 3, 4, 4), torch.randn(5)
    dims = {"x": {0: torch.export.Dim("n")}, "shift": None}
    result = fxfusion.PassRunner(target=target).run(model, x, {"shift": shift}, dims)
    assert ops(result.module) == {
        "call_module": 2,
        "getitem": 2,
        "fxfusion_tests::flat_cumsum": 1,
        "select": 1,
    }
    saved = io.BytesIO()
    torch.save(result.module, saved)
    saved.seek(0)
    x = torch.randn(3, 3, 4, 4)
    for module in (result.module, torch.load(saved, weights_only=False)):
        assert difference(model(x, shift=shift), module(x, shift=shift)) is None
    with pytest.raises(fxfusion.InputError, match="gradient"):
        result.module(x.requires_grad_(), shift=shift)


def test_writes_and_output_strides_are_kept():
    def forward(self, x):
        x.mul_(2)
        return (x.exp() + 1).T.sin()

    model, x = Fn(forward), torch.randn(3, 4)
    module = copy.deepcopy(fxfusion.optimize(model, x, target="onnxruntime"))
    ours, theirs = x.clone(), x.clone()
    actual, expected = module(ours), model(theirs)
    assert ops(module)["call_module"] == 1
    assert difference((expected, theirs), (actual, ours)) is None
    assert actual.stride() == expected.stride()


def test_an_unfrozen_model_stays_in_torch():
    result = fxfusion.PassRunner(target="onnxruntime").run(nn.Linear(3, 3), torch.ones(2, 3))
    assert "frozen" in result.report["engine.onnxruntime"].skipped
    assert ops(result.module) == {"linear": 1}


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(OnnxRuntime, "packages", ("not_installed_here",))
    with pytest.raises(fxfusion.ConfigError, match="pip install not_installed_here"):
        fxfusion.optimize(nn.Linear(3, 3).eval(), torch.ones(2, 3), target="onnxruntime")


@pytest.mark.parametrize("fastest", ["native", "onnxruntime"])
def test_auto_keeps_the_fastest_and_leaves_state_alone(monkeypatch, fastest):
    def measure(calls, *limits):
        for call in calls.values():
            call()
        return {name: one_turn(1.0 if name == fastest else 2.0) for name in calls}

    monkeypatch.setattr(Inductor, "packages", ["not_installed_here"])
    monkeypatch.setattr(auto, "time_interleaved", measure)
    model = Fn(
        lambda self, x: self.layer(x).exp() + self.count.add_(1), layer=nn.Linear(3, 3), count=torch.zeros(3)
    )
    x = torch.randn(2, 3)
    result = fxfusion.PassRunner(target="auto").run(model, x)
    assert f"auto chose {fastest}" in str(result.report)
    assert ops(result.module)["call_module"] == (fastest == "onnxruntime")
    assert difference(model(x), result.module(x)) is None


def test_auto_times_close_targets_again(monkeypatch):
    rounds = [{"native": 1.0, "onnxruntime": 1.05}, {"native": 1.3, "onnxruntime": 1.2}]
    monkeypatch.setattr(fxfusion.targets.codegen.target.Codegen, "tried_by_auto", False)
    monkeypatch.setattr(Inductor, "packages", ["not_installed_here"])
    monkeypatch.setattr(
        auto, "time_interleaved", lambda *_: {name: one_turn(s) for name, s in rounds.pop(0).items()}
    )
    result = fxfusion.PassRunner(target="auto").run(nn.Linear(3, 3).eval(), torch.randn(2, 3))
    assert "auto chose onnxruntime" in str(result.report)


@pytest.mark.parametrize("target", ["onnxruntime", "inductor"])
def test_verify_covers_the_regions(target):
    result = fxfusion.PassRunner(target=target, verify=True).run(
        network(), torch.randn(2, 3, 4, 4), {"shift": torch.randn(5)}
    )
    count = len(result.report.rewrites)
    assert result.report[f"engine.{target}"].effect_times == 2
    assert f"Verified {count} of {count} rewrites." in result.report.notes


def test_verify_catches_an_engine_that_is_wrong(monkeypatch):
    from fxfusion.targets.onnxruntime.forms import FORMS

    monkeypatch.setitem(FORMS, "aten.sin.default", FORMS["aten.cos.default"])
    with pytest.raises(fxfusion.PassError, match=r"engine.onnxruntime.*verify failed"):
        fxfusion.optimize(Fn(lambda m, x: x.sin()), torch.randn(3), target="onnxruntime", verify=True)
