import pytest
import torch
from click.testing import CliRunner
from helpers import Fn
from torch import nn

from benchmarks import sweep
from benchmarks.architectures import ARCHITECTURES, Architecture
from benchmarks.realistic import REALISTIC
from fxfusion import REG_DECOMPOSE_PASS, DecomposePass


def run(*arguments):
    return CliRunner().invoke(sweep.main, arguments)


@pytest.mark.parametrize("name", ["torchvision/regnet", "timm/mlp_mixer", "transformers/clip"])
def test_a_slice_of_the_sweep(name):
    pytest.importorskip(name.partition("/")[0])
    result = run(name)
    assert result.exit_code == 0, result.output
    assert "1 architectures, 4 runs, 0 failed" in result.output


def add_toy(monkeypatch, forward):
    toy = Architecture(lambda: Fn(forward, layer=nn.Linear(4, 4)), lambda batch: {"x": torch.randn(batch, 4)})
    monkeypatch.setitem(ARCHITECTURES, "toy", toy)
    monkeypatch.setitem(REALISTIC, "toy", toy)


@pytest.mark.parametrize(
    ("replace", "symptom"), [(torch.sigmoid, "largest error"), (lambda x: 1 / 0, "ZeroDivisionError")]
)
def test_a_wrong_or_crashing_pass_fails_the_sweep(monkeypatch, replace, symptom):
    @REG_DECOMPOSE_PASS(["tanh"])
    class Wrong(DecomposePass):
        def replacement(self, node):
            return replace(node["input"])

    add_toy(monkeypatch, lambda self, x: self.layer(x).tanh())
    result = run("toy")
    assert result.exit_code == 1
    assert result.output.count(symptom) == 4


@pytest.mark.parametrize(
    ("change", "symptom"),
    [
        (lambda y: y, None),
        (lambda y: y * 1.02, "as far as eager"),
        (lambda y: y * torch.nan, "as far as eager"),
        (lambda y: y.flatten(), "other shapes"),
    ],
)
def test_the_sweep_holds_16_bits_against_float32(change, symptom):
    model = Fn(lambda self, x: self.layer(x), layer=nn.Linear(8, 8)).bfloat16()
    calls = [{"x": torch.randn(batch, 8).bfloat16()} for batch in (2, 3)]
    times, problem = sweep.disagreement_in_16_bits(model, lambda x: change(model(x)), calls)
    assert symptom in problem if symptom else (times, problem) == (1, None)


def test_a_model_that_ignores_its_input_fails_the_sweep(monkeypatch):
    add_toy(monkeypatch, lambda self, x: self.layer(x * 1e-9))
    result = run("toy")
    assert result.exit_code == 1
    assert "ignores the input" in result.output


def test_each_architecture_has_a_realistic_size():
    assert list(REALISTIC) == list(ARCHITECTURES)


def test_the_realistic_sweep_checks_and_times(monkeypatch):
    add_toy(monkeypatch, lambda self, x: self.layer(x).tanh())
    result = run("toy", "--realistic", "--seconds", "0")
    assert result.exit_code == 0, result.output
    assert "1 of 1 agree with eager. Over `native`, the geometric mean is" in result.output

    @REG_DECOMPOSE_PASS(["tanh"])
    class Wrong(DecomposePass):
        def replacement(self, node):
            return node["input"].sigmoid()

    result = run("toy", "--realistic", "--seconds", "0")
    assert result.exit_code == 1
    assert "0 of 1 agree" in result.output and "largest error" in result.output


def test_shards_cover_every_architecture_once(monkeypatch):
    swept = []
    monkeypatch.setattr(sweep, "sweep_one", lambda name, *rest: swept.append(name) or [])
    for index in "123":
        run("--shard", index, "3")
    assert sorted(swept) == sorted(ARCHITECTURES)
    assert len(swept) >= 40


@pytest.mark.parametrize(
    ("arguments", "message"), [(["nothing"], "No architecture"), (["--shard", "3", "2"], "no shard 3")]
)
def test_bad_arguments(arguments, message):
    result = run(*arguments)
    assert result.exit_code == 2
    assert message in result.output
