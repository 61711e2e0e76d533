"""Targets that a user registers: their passes, their fallbacks, where they are found, and what is refused."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, randomized
from patterns.whole_passes import FoldConvNorm
from torch import nn

import fxfusion
from fxfusion import (
    REG_DECOMPOSE_PASS,
    REG_TARGET,
    ConfigError,
    CustomPassStage,
    DecomposePass,
    PassRunner,
    Reject,
    Target,
)
from fxfusion.pipeline import loading
from fxfusion.pipeline.registry import registered_passes
from fxfusion.pipeline.target_registry import registered_targets
from fxfusion.support.comparison import difference
from fxfusion.support.timing import Timing
from fxfusion.targets import auto


def engine(name, takes, **members):
    def supports(self, node):
        return node.op in takes or Reject("no kernel")

    def compile(self, region, inputs):
        return region

    return REG_TARGET(name)(
        type(name.title(), (Target,), {"supports": supports, "compile": compile} | members)
    )


def relu_as_clamp(**settings):
    @REG_DECOMPOSE_PASS(["relu"], **settings)
    class AsClamp(DecomposePass):
        def meet_requirements(self, node):
            return not self.context.options.get("refuse") or Reject(f"refused for {self.context.target}")

        def replacement(self, node):
            return node["input"].clamp(min=0)

    return AsClamp


def network():
    def forward(m, x):
        return m.head(m.norm(m.conv(x)).relu().flatten(1))

    layers = {"conv": nn.Conv2d(3, 8, 3), "norm": nn.BatchNorm2d(8), "head": nn.Linear(8 * 36, 1024)}
    return randomized(Fn(forward, **layers)), torch.randn(4, 3, 8, 8)


def run(**settings):
    model, x = network()
    result = PassRunner(**settings).run(model, x)
    assert difference(model(x), result.module(x)) is None
    return result


@pytest.mark.parametrize("default", [False, True])
def test_a_listed_pass_runs_for_its_target_alone_and_obeys_options_and_switches(default):
    engine("acme", {"conv2d"}, passes=[relu_as_clamp(default=default)])
    assert run(target="acme").report["AsClamp"].effect_times == 1
    assert run(target="native").report["AsClamp"].skipped
    assert run(target="acme", switches={"AsClamp": "off"}).report["AsClamp"].skipped == "switched off"
    (refusal,) = run(target="acme", options={"refuse": True}).report["AsClamp"].rejections
    assert refusal.reason == "refused for acme"


def test_a_pattern_pass_feeds_the_engine():
    @REG_TARGET("acme")
    class Acme(Target):
        passes = [FoldConvNorm]
        fallback = "native"

        def supports(self, node):
            return node.op in {"conv2d", "relu", "add"} or Reject("no kernel")

        def compile(self, region, inputs):
            return region

    result = run(target="acme", verify=True)
    assert result.report["FoldConvNorm"].effect_times == result.report["engine.acme"].effect_times == 1
    assert ops(result.module.region.compiled) == {"conv2d": 1, "relu": 1}


def test_listing_a_pass_takes_it_from_nobody_who_had_it():
    engine("acme", {"conv2d"}, passes=[relu_as_clamp(default=False), "builtin.FoldBatchNorm"])
    report = run(target="portable", switches={"AsClamp": "on"}).report
    assert report["AsClamp"].effect_times == report["builtin.FoldBatchNorm"].effect_times == 1


def test_with_a_list_of_passes_nothing_else_runs():
    engine("acme", {"conv2d"}, passes=[relu_as_clamp(default=False)], fallback="native")
    assert list(run(target="acme", passes=["builtin.FoldBatchNorm"]).report) == ["builtin.FoldBatchNorm"]


def test_the_fallback_lowers_only_what_the_engine_refuses():
    engine("acme", {"conv2d", "relu"}, fallback="native")
    result = run(target="acme", verify=True)
    assert result.report["builtin.OneDnnConv"].effect_times == 0
    assert (
        result.report["builtin.OneDnnLinear"].effect_times == result.report["engine.acme"].effect_times == 1
    )
    assert [each.reason for each in result.report["engine.acme"].rejections] == ["no kernel"] * 2


def test_fallbacks_chain_and_each_one_s_passes_wait_for_its_turn():
    engine("first", {"relu"}, fallback="second")
    engine("second", {"conv2d", "clamp"}, fallback="native", passes=[relu_as_clamp()])
    report = run(target="first").report
    made = [rewrite.pass_name for rewrite in report.rewrites]
    assert made[-3:] == ["engine.first", "engine.second", "builtin.OneDnnLinear"]
    assert "AsClamp" not in made


def test_a_pass_that_is_ordered_after_the_fallback_s_lowering_runs_after_it():
    engine("acme", {"conv2d"}, fallback="native")
    relu_as_clamp(stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, after="builtin.OneDnnLinear")
    made = [rewrite.pass_name for rewrite in run(target="acme").report.rewrites]
    assert made[-3:] == ["engine.acme", "builtin.OneDnnLinear", "AsClamp"]


def test_every_built_in_lowering_belongs_to_a_target():
    listed = {info.name for target in registered_targets().values() for info in target.passes}
    last = CustomPassStage.AFTER_GRAPH_OPTIMIZE
    assert listed == {name for name, info in registered_passes().items() if info.stage is last}


def test_torch_compile_finds_it(fresh_dynamo):
    regions = []
    engine("acme", {"conv2d", "relu"}, compile=lambda self, region, inputs: regions.append(region) or region)
    model, x = network()
    with torch.no_grad():
        compiled = torch.compile(
            model, backend="fxfusion", options={"target": "acme", "freeze": True}, dynamic=True
        )
        for batch in (x, x[:3]):
            assert difference(model(batch), compiled(batch)) is None
    assert [ops(region) for region in regions] == [{"conv2d": 1, "relu": 1}]


def test_auto_tries_it(monkeypatch):
    for name in ("codegen", "inductor", "onnxruntime"):
        monkeypatch.setattr(registered_targets()[name].cls, "tried_by_auto", False)
    engine("acme", {"conv2d"})
    engine("idle", {"sin"})
    engine("lost", {"conv2d"}, fallback="nowhere")
    engine("wrong", {"relu"}, compile=lambda self, region, inputs: lambda x: (F.gelu(x),))
    seconds = {"native": 2.0, "acme": 1.0}
    monkeypatch.setattr(
        auto,
        "time_interleaved",
        lambda calls, *_: {name: Timing(seconds[name], 0, 1, (seconds[name],)) for name in calls},
    )
    notes = " ".join(run(target="auto").report.notes)
    for part in (
        "chose acme",
        "left out idle: no kernel",
        "left out lost: The fallback",
        "wrong, whose answer",
    ):
        assert part in notes


PLUGIN = """
from fxfusion import REG_TARGET, Target

@REG_TARGET({name!r})
class Plugged(Target):
    def supports(self, node):
        return node.op == {op!r}

    def compile(self, region, inputs):
        return region
"""


def test_a_file_s_targets_are_replaced_when_it_changes_and_kept_when_it_breaks(tmp_path, monkeypatch):
    file = tmp_path / "plugged.py"
    monkeypatch.setenv(loading.PATH_VARIABLE, str(tmp_path))
    file.write_text(PLUGIN.format(name="old", op="relu"))
    assert "relu" not in ops(run(target="old").module)
    file.write_text(PLUGIN.format(name="new", op="conv2d"))
    assert "conv2d" not in ops(run(target="new").module)
    before = registered_targets()
    assert "old" not in before
    file.write_text(PLUGIN.format(name="newer", op="relu") + "\n1 / 0")
    with pytest.raises(ConfigError, match="ZeroDivisionError"):
        fxfusion.load_passes(file)
    assert registered_targets() == before


def test_the_command_line_finds_it(tmp_path):
    from click.testing import CliRunner

    from fxfusion.cli import main

    (tmp_path / "plugged.py").write_text(PLUGIN.format(name="plugged", op="conv2d"))
    result = CliRunner().invoke(
        main, ["optimize", "cnn", "--pass-path", str(tmp_path), "--target", "plugged"]
    )
    assert result.exit_code == 0 and "engine.plugged" in result.output


@pytest.mark.parametrize(
    ("name", "members", "message"),
    [
        ("native", {}, "taken by the class Native"),
        ("two words", {}, "cannot be named"),
        ("bad", {"compile": Target.compile}, "both supports"),
        ("bad", {"compile": Target.compile, "supports": Target.supports}, "lowers nothing"),
        ("bad", {"compile": lambda self, region: region}, r"compile\(self, region, inputs\)"),
        ("bad", {"supports": {"relu"}}, r"supports\(self, node\)"),
        ("bad", {"__init__": lambda self, device: None}, r"__init__\(self\)"),
        ("bad", {"passes": "builtin.SiLU"}, "a list of passes"),
        ("bad", {"passes": [nn.ReLU]}, "not a registered pass"),
        ("bad", {"passes": ["builtin.OneDnnCnov"]}, "builtin.OneDnnConv"),
        ("bad", {"fallback": Target}, "the name of a target"),
        ("bad", {"fallback": "bad"}, "its own fallback"),
        ("bad", {"fall_back": "native"}, "Did you mean 'fallback'"),
        ("bad", {"packages": "numpy"}, "a list of top-level modules"),
        ("bad", {"guarded": "no"}, "True or False"),
    ],
)
def test_a_malformed_class_is_refused_when_it_is_registered(name, members, message):
    before = registered_targets()
    with pytest.raises(ConfigError, match=message) as caught:
        engine(name, (), **members)
    assert name.title() in str(caught.value)
    assert registered_targets() == before


def test_the_decorator_needs_a_name_and_a_target():
    with pytest.raises(ConfigError, match="Nameless needs a name"):
        REG_TARGET(type("Nameless", (Target,), {}))
    with pytest.raises(ConfigError, match=r"subclass of Target.*ReLU"):
        REG_TARGET("relu")(nn.ReLU)


@pytest.mark.parametrize(
    ("fallback", "message"),
    [
        ("natve", "Did you mean 'native'"),
        ("other", "cycle: acme -> other -> acme"),
        ("auto", "cannot be 'auto'"),
    ],
)
def test_an_impossible_fallback_is_refused_before_the_model_is_captured(fallback, message):
    engine("acme", (), fallback=fallback)
    engine("other", (), fallback="acme")
    with pytest.raises(ConfigError, match=f"Acme.*{message}"):
        PassRunner(target="acme")


def test_a_target_that_cannot_start_is_named():
    engine("acme", (), __init__=lambda self: 1 / 0)
    with pytest.raises(ConfigError, match=r"Acme.*ZeroDivisionError"):
        run(target="acme")
