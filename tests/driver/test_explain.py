import pytest
import torch
from helpers import Fn, randomized
from torch import fx, nn

from fxfusion import (
    REG_DECOMPOSE_PASS,
    REG_FUSION_PASS,
    ConfigError,
    CustomPassStage,
    DecomposePass,
    FusionBasePass,
    PatternFusionPass,
    Reject,
    SubgraphBoundary,
    SubgraphRewriter,
    explain,
    pattern,
)

X = (torch.arange(27.0).reshape(3, 3, 3) / 27,)
LATE = CustomPassStage.AFTER_BUILTIN_FUSION


def attend(**registration):
    @REG_FUSION_PASS(name="Attend", **registration)
    class Attend(PatternFusionPass):
        @pattern
        def scores(self, q, k, v):
            return (q @ k).softmax(-1) @ v

        def replacement(self, match):
            return (match["q"] @ match["k"]).log_softmax(-1).exp() @ match["v"]

    return Attend


def conv_norm():
    return randomized(nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3))).eval()


def test_a_wrong_argument_comes_first_with_its_source_line():
    def forward(self, x):
        other = x.sin() @ x
        probabilities = (x @ x).softmax(1)
        return probabilities @ other

    found = explain(attend(), Fn(forward), X)
    assert found[0].reason == "expected `softmax` with dim=-1, found dim=1"
    assert found[0].source.endswith("probabilities = (x @ x).softmax(1)")
    assert "expected `softmax` as input of `matmul`, found `sin`" in str(found)
    assert str(found).index("found dim=1") < str(found).index("found `sin`")


def test_a_refusal_is_nearer_than_any_mismatch():
    def forward(self, x):
        scores = x @ x
        return (x @ x.cos()).softmax(0) @ x, scores.softmax(-1) @ x, scores.sin()

    attend()
    found = explain("Attend", Fn(forward), X)
    assert "`matmul` is also used by `sin`" in found[0].reason
    assert "found dim=0" in found[1].reason


def test_a_place_that_lacks_only_the_last_op():
    found = explain(attend(), Fn(lambda s, x: (x @ x).softmax(-1) * x), X)
    assert found[0].reason == "expected `matmul` after `softmax` (softmax), found `mul` (mul)"


def test_a_pass_that_fires_has_no_misses_there():
    found = explain(attend(), Fn(lambda s, x: (x @ x).softmax(-1) @ x), X)
    assert (len(found.rewrites), len(found)) == (1, 0)
    assert "Rewritten: 1." in str(found)


def test_an_earlier_pass_that_took_a_part_of_the_match():
    @REG_DECOMPOSE_PASS(["softmax"])
    class ByHand(DecomposePass):
        def replacement(self, node):
            return node["input"].log_softmax(-1).exp()

    found = explain(attend(stage=LATE), Fn(lambda s, x: (x @ x).softmax(-1) @ x), X, passes=[ByHand])
    assert "an earlier pass, ByHand, rewrote `softmax`" in found[0].reason
    assert "on a graph already changed by ByHand" in str(found)


def test_a_decompose_pass_that_a_builtin_pass_forestalls():
    @REG_DECOMPOSE_PASS(["batch_norm"], stage=LATE)
    class Late(DecomposePass):
        def replacement(self, node):
            return node["input"] * 1

    assert (
        "an earlier pass, builtin.FoldBatchNorm, rewrote this node" in explain(Late, conv_norm(), X)[0].reason
    )
    assert explain(Late, conv_norm(), X, switches={"builtin.FoldBatchNorm": "off"}, freeze=False).rewrites


def test_a_whole_graph_pass():
    @REG_FUSION_PASS(stage=LATE)
    class Whole(FusionBasePass):
        def run(self, graph):
            rewriter = SubgraphRewriter(graph)
            for node in graph.find("batch_norm"):
                rewriter.replace(SubgraphBoundary([node]), lambda x, *rest: x * 1)
            for node in graph.find("sin"):
                rewriter.reject(node, "sines stay")
            return Reject("no cosines, please") if graph.find("cos") else None

    assert "an earlier pass, builtin.FoldBatchNorm" in explain(Whole, conv_norm(), X)[0].reason
    assert explain(Whole, Fn(lambda s, x: x.sin()), X)[0].reason == "sines stay"
    assert "does not apply to this graph: no cosines, please" in str(
        explain(Whole, Fn(lambda s, x: x.cos()), X)
    )
    assert "neither proposed a rewrite nor gave a reason" in str(explain(Whole, nn.ReLU(), X))


def test_an_op_that_the_graph_lacks():
    @REG_DECOMPOSE_PASS(["conv2d"])
    class Convs(DecomposePass):
        def replacement(self, node):
            return Reject("never")

    assert "no call to `conv2d`. Did you mean 'conv1d'?" in str(explain(Convs, conv_norm(), X))


@pytest.mark.parametrize(
    ("registration", "settings", "words"),
    [
        ({"default": False}, {}, "it is off by default"),
        ({}, {"switches": {"Attend": "off"}}, "it is switched off"),
        ({}, {"switches": {"ALL": "off"}}, "it is switched off"),
        ({}, {"passes": ["builtin.DeadCode"]}, "it is not among the passes of this run"),
    ],
)
def test_a_pass_that_is_off_says_so_and_what_it_would_do(registration, settings, words):
    found = explain(attend(**registration), Fn(lambda s, x: (x @ x).softmax(-1) @ x), X, **settings)
    assert words in str(found)
    assert len(found.rewrites) == 1


def test_a_pass_that_is_skipped():
    with pytest.warns(UserWarning, match="Attend"):
        found = explain(attend(), fx.symbolic_trace(nn.Sequential(nn.ReLU())))
    assert str(found) == "Attend does not run: it needs shapes, and there are no example inputs."


def test_repeated_layers_are_shown_once():
    def forward(self, x):
        for _ in range(4):
            x = (x @ x).softmax(1) @ x
        return x

    text = str(explain(attend(), Fn(forward), X))
    assert text.count("found dim=1") == 1
    assert "and 3 more like it" in text


def test_a_misspelt_name():
    attend()
    with pytest.raises(ConfigError, match="Did you mean 'Attend'"):
        explain("Atend", nn.ReLU(), X)
