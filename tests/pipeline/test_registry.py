import pytest
from pipeline.pass_samples import idle_pass, source_of, users_passes

from fxfusion import (
    REG_DECOMPOSE_PASS,
    REG_FUSION_PASS,
    ConfigError,
    DecomposePass,
    FusionBasePass,
    PassRunner,
    PatternFusionPass,
    pattern,
)
from fxfusion.pipeline.registry import registered_passes


def hook(self, subject):
    return subject


@pattern
def negation(self, x):
    return -x


def run_cell(source, namespace):
    exec(source, namespace)
    return namespace


def test_a_pass_is_named_after_its_class_unless_told_otherwise():
    idle_pass("Plain")
    REG_FUSION_PASS(type("Bare", (FusionBasePass,), {"run": hook}))
    REG_FUSION_PASS(name="vendor.Named")(type("Other", (FusionBasePass,), {"run": hook}))
    assert users_passes() == ["Bare", "Plain", "vendor.Named"]


def test_running_a_cell_again_replaces_its_class():
    notebook = {"__name__": "notebook"}
    first = run_cell(source_of("Mine"), notebook)["Mine"]
    second = run_cell(source_of("Mine"), notebook)["Mine"]
    assert registered_passes()["Mine"].cls is second is not first


def test_a_name_that_another_class_has_is_refused():
    first = run_cell(source_of("Mine"), {"__name__": "one"})["Mine"]
    with pytest.raises(ConfigError, match="'Mine' is taken by the class Mine of one"):
        run_cell(source_of("Mine"), {"__name__": "two"})
    assert registered_passes()["Mine"].cls is first


@pytest.mark.parametrize(
    ("base", "body", "message"),
    [
        (object, {}, "must be a subclass"),
        (FusionBasePass, {}, "must define run"),
        (FusionBasePass, {"run": lambda self: None}, "run must take self and one argument"),
        (PatternFusionPass, {"replacement": hook}, "marked @pattern"),
        (PatternFusionPass, {"p": negation}, "must define replacement"),
        (PatternFusionPass, {"p": negation, "replacement": hook, "config": {}}, "PatternMatcherConfig"),
        (PatternFusionPass, {"p": negation, "replacement": hook, "meets_requirements": hook}, "never called"),
        (PatternFusionPass, {"p": negation, "replacement": hook, "MeetRequirements": hook}, "never called"),
        (DecomposePass, {"replacement": hook}, "register it with @REG_DECOMPOSE_PASS"),
    ],
)
def test_a_malformed_class_is_refused_when_it_is_defined(base, body, message):
    with pytest.raises(ConfigError, match=message):
        REG_FUSION_PASS()(type("Bad", (base,), body))
    assert users_passes() == []


@pytest.mark.parametrize(
    ("registration", "message"),
    [
        ({"stage": "late"}, "must be a CustomPassStage"),
        ({"name": "builtin.Mine"}, "reserved"),
        ({"name": "all"}, "cannot be named"),
        ({"name": ""}, "cannot be named"),
        ({"tolerance": -1}, "from 0 up"),
        ({"default": "off"}, "True or False"),
        ({"after": 3}, "by its class or its name"),
        ({"before": [FusionBasePass]}, "not a registered pass"),
    ],
)
def test_a_wrong_registration_is_refused(registration, message):
    with pytest.raises(ConfigError, match=message):
        REG_FUSION_PASS(**registration)(type("Bad", (FusionBasePass,), {"run": hook}))
    assert users_passes() == []


@pytest.mark.parametrize(
    ("ops", "base", "message"),
    [
        (["conv2dd"], DecomposePass, "Did you mean 'conv2d'"),
        ([], DecomposePass, "needs the ops"),
        (["conv2d"], FusionBasePass, "subclass of DecomposePass"),
    ],
)
def test_a_wrong_decomposition_is_refused(ops, base, message):
    with pytest.raises(ConfigError, match=message):
        REG_DECOMPOSE_PASS(ops)(type("Bad", (base,), {"replacement": hook}))


def test_a_pass_is_asked_for_by_name_or_by_its_own_class():
    parent = idle_pass("Parent")
    with pytest.raises(ConfigError, match="Did you mean 'Parent'"):
        PassRunner(passes=["Praent"])
    with pytest.raises(ConfigError, match="Child is not a registered pass"):
        PassRunner(passes=[type("Child", (parent,), {})])
    with pytest.raises(ConfigError, match="by its class or its name"):
        PassRunner(passes=[parent()])
