import itertools

import pytest
import torch
from pipeline.pass_samples import idle_pass, running, users_running

from fxfusion import REG_FUSION_PASS, ConfigError, CustomPassStage, FusionBasePass, PassError, PassRunner

FOLD = "builtin.FoldBatchNorm"


@pytest.mark.parametrize("names", list(itertools.permutations("ABC")))
def test_the_order_of_definition_does_not_matter(names):
    for name in names:
        idle_pass(name)
    assert users_running() == ["A", "B", "C"]


def test_passes_run_by_stage_and_then_as_ordered():
    idle_pass("A", stage=CustomPassStage.AFTER_BUILTIN_FUSION)
    idle_pass("B", after="D")
    idle_pass("E", before=[idle_pass("C"), "D"])
    idle_pass("D")
    idle_pass("Z", stage=CustomPassStage.BEFORE_INFER_SHAPE)
    ran = []
    PassRunner(options={"ran": ran}).run(torch.nn.ReLU(), torch.randn(2))
    assert list(dict.fromkeys(ran)) == ["Z", "E", "C", "D", "B", "A"]


def test_users_passes_come_before_built_in_ones_unless_ordered_after():
    idle_pass("Early", stage=CustomPassStage.BUILTIN_FUSION)
    idle_pass("Late", stage=CustomPassStage.BUILTIN_FUSION, after=FOLD)
    order = running()
    assert order.index("Early") < order.index(FOLD) < order.index("Late")


def test_a_list_gives_exactly_its_passes_in_its_order():
    idle_pass("A")
    idle_pass("B")
    opt_in = idle_pass("OptIn", default=False)
    assert running(passes=[opt_in, "B", "OptIn"]) == ["OptIn", "B"]
    assert running(passes=[opt_in, "B"], switches={"B": "off"}) == ["OptIn"]
    assert running(passes=[]) == []


def test_an_order_against_a_pass_that_does_not_run_is_ignored():
    idle_pass("A", after="B")
    idle_pass("B", after="A")
    assert users_running(switches={"B": "off"}) == ["A"]


def test_a_cycle_names_its_passes():
    idle_pass("A", after="B")
    idle_pass("B", after="C")
    idle_pass("C", after="A")
    with pytest.raises(ConfigError, match=r"a cycle: \w -> \w -> \w -> \w"):
        PassRunner()


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ({"after": "FoldBatchNorm"}, f"A is ordered against 'FoldBatchNorm'.*Did you mean '{FOLD}'"),
        ({"after": FOLD}, f"{FOLD} cannot run before A: its stage, BUILTIN_FUSION, comes later"),
        ({"before": "A"}, "cycle: A -> A"),
    ],
)
def test_an_impossible_order_is_refused(order, message):
    idle_pass("A", **order)
    with pytest.raises(ConfigError, match=message):
        PassRunner()


def test_only_frozen_graphs_are_lowered_and_only_for_the_native_target():
    def reasons(frozen, **settings):
        schedule = PassRunner(**settings).schedule(frozen)
        return next(skipped for info, skipped in schedule if info.name == "builtin.OneDnnConv")

    assert reasons(True) is None
    assert reasons(False) == "only frozen graphs are lowered"
    assert reasons(True, target="portable") == "the target is portable"


def test_each_run_has_its_own_instance_and_a_read_only_context():
    seen = []

    @REG_FUSION_PASS(stage=CustomPassStage.AFTER_BUILTIN_FUSION)
    class Reads(FusionBasePass):
        def run(self, graph):
            seen.append(self)
            if self.context.options["write"]:
                self.context.options["write"] = False

    runner = PassRunner(passes=[Reads], options={"write": False}, target="portable")
    for model in (torch.nn.ReLU().eval(), torch.nn.ReLU().train()):
        runner.run(model, torch.randn(2))
    assert seen[0] is not seen[1]
    assert [each.context.frozen for each in seen] == [True, False]
    assert (seen[0].context.stage, seen[0].context.target) == (
        CustomPassStage.AFTER_BUILTIN_FUSION,
        "portable",
    )
    with pytest.raises(PassError, match="Reads"):
        PassRunner(passes=[Reads], options={"write": True}).run(torch.nn.ReLU(), torch.randn(2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "natvie"}, "Did you mean 'native'"),
        ({"options": ["a"]}, "options must be a dict"),
        ({"max_rewrites": -1}, "from 0 up"),
    ],
)
def test_a_wrong_setting_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        PassRunner(**settings)
