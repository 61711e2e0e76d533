import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, randomized
from torch import fx, nn
from torch.testing import assert_close

import fxfusion
from fxfusion import InferShapeUtil, TensorDesc
from fxfusion.dataflow import (
    DFPatternCallback,
    assert_structural_equal,
    dominates,
    is_op,
    partition,
    rewrite,
    structural_equal,
    wildcard,
)

trace = fx.symbolic_trace
ADD = is_op("add")(wildcard(), wildcard())


def composites(gm):
    calls = [gm.get_submodule(node.target) for node in gm.graph.find_nodes(op="call_module")]
    return [module for module in calls if hasattr(module, "attrs")]


class Inline(DFPatternCallback):
    def __init__(self, name):
        self.function = wildcard().has_attr({"Composite": name})
        self.pattern = self.function(None)

    def callback(self, pre, post, node_map):
        return node_map[self.function][0](*post.args)


def test_a_shared_operand_is_passed_once():
    gm, x = trace(lambda x: torch.abs(x + x)), torch.randn(3)
    lifted = partition(ADD, gm, {"Composite": "add"})
    (call,) = lifted.graph.find_nodes(op="call_module")
    assert [arg.name for arg in call.args] == ["x"]
    torch.testing.assert_close(lifted.composite_add(x), x + x)
    assert_structural_equal(rewrite(Inline("add"), lifted), gm)


def test_relays_names_for_a_dense_layer():
    gm = trace(lambda x, w, b: torch.nn.functional.linear(x, w) + b)
    layer = is_op("nn.bias_add")(is_op("nn.dense")(wildcard(), wildcard()), wildcard())
    assert [c.attrs["PartitionedFromPattern"] for c in composites(partition(layer, gm))] == ["linear_add_"]


def test_a_composite_add_under_abs_is_inlined():
    class InlineAdd(DFPatternCallback):
        a, b = wildcard(), wildcard()
        pattern = wildcard().has_attr({"Composite": "add"})(a, b)

        def callback(self, pre, post, node_map):
            return node_map[self.a][0] + node_map[self.b][0]

    gm = trace(lambda x, y: torch.abs(x + y))
    lifted = partition(ADD, gm, {"Composite": "add"})
    assert [c.attrs for c in composites(lifted)] == [{"PartitionedFromPattern": "add_", "Composite": "add"}]
    assert is_op("abs")(InlineAdd.pattern).match(lifted.graph.output_node().args[0])
    assert not structural_equal(lifted, gm)
    assert_structural_equal(rewrite(InlineAdd(), lifted), gm)
    assert_structural_equal(rewrite(Inline("add"), lifted), gm)
    assert_structural_equal(rewrite(Inline("other"), lifted), lifted)


@pytest.mark.parametrize("typed", [False, True])
def test_layers_are_lifted_with_their_weights_shared(typed):
    layers = [nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Conv2d(2, 2, 1), nn.Tanh()]
    model, x = randomized(nn.Sequential(*layers)).eval(), torch.randn(3, 2, 4, 4)
    gm = trace(model)
    if typed:
        InferShapeUtil.infer_graph(gm, TensorDesc(("n", 2, 4, 4)))
    pattern = is_op("conv2d")(wildcard(), wildcard()).optional(is_op("batch_norm")).optional(is_op("relu"))
    lifted = pattern.partition(gm, {"Composite": "conv"})
    assert [c.attrs["PartitionedFromPattern"] for c in composites(lifted)] == [
        "conv2d_batch_norm_relu_",
        "conv2d_",
    ]
    assert {*map(id, lifted.parameters())} == {*map(id, model.parameters())}
    assert ("-> float32[n, 2, 4, 4]" in InferShapeUtil.format_graph(lifted)) is typed
    for twin in (lifted, copy.deepcopy(lifted), pickle.loads(pickle.dumps(copy.deepcopy(lifted)))):
        assert_close(twin(x), model(x))
        assert_structural_equal(twin, lifted)
        assert_structural_equal(rewrite(Inline("conv"), twin), gm)
    assert_close(torch.export.export(lifted, (x,)).module()(x), model(x))
    assert_structural_equal(fxfusion.optimize(lifted, x, passes=[]), gm)


def test_inputs_come_in_the_order_of_the_pattern():
    lifted = partition(wildcard() * is_op("relu")(wildcard()), trace(lambda x, y: x.relu() * y))
    assert [node.name for node in lifted.graph.find_nodes(op="call_module")[0].args] == ["y", "x"]
    assert_close(lifted(torch.tensor(-1.0), torch.tensor(2.0)), torch.tensor(0.0))


def test_a_match_with_an_outside_user_is_refused():
    gm = trace(lambda x, y: ((total := x + y).relu(), total))
    with pytest.warns(UserWarning, match="outside user"):
        assert_structural_equal(partition(is_op("relu")(ADD), gm), gm)
    with pytest.warns(UserWarning, match="at relu"):
        shorter = partition(ADD.optional(is_op("relu")), gm)
    assert [c.attrs["PartitionedFromPattern"] for c in composites(shorter)] == ["add_"]


def test_overlapping_matches_are_lifted_once():
    gm, x = trace(lambda x: x.sin().sin().sin().sin().sin()), torch.randn(3)
    lifted = partition(is_op("sin")(is_op("sin")(wildcard())), gm)
    assert len(composites(lifted)) == 2
    assert_close(lifted(x), gm(x))


def test_composites_are_no_barriers_and_can_nest():
    gm, x = trace(lambda x: (x.neg() * (x + x).relu()).tanh()), torch.randn(3)
    inner = partition(ADD, gm, {"Composite": "add"})
    assert_structural_equal(partition(ADD, inner), inner)
    across = partition(is_op("neg")(wildcard()) * wildcard(), inner)
    nested = partition(is_op("relu")(wildcard().has_attr({"Composite": "add"})(None)), across)
    assert [len(composites(each)) for each in (across, nested, composites(nested)[0])] == [2, 2, 1]
    assert_close(pickle.loads(pickle.dumps(nested))(x), gm(x))


def test_check_turns_a_match_down():
    lifted = partition(ADD, trace(lambda x: x + 1 + 2), check=lambda add: add["other"] == 2)
    assert len(composites(lifted)) == 1
    assert_close(composites(lifted)[0](torch.zeros(1)), torch.full((1,), 2.0))


def test_a_dominated_region_is_lifted_whole():
    gm, x = trace(lambda x: ((y := x.exp()).relu().tanh() + y.relu()).neg()), torch.randn(3)
    lifted = partition(dominates(is_op("exp"), wildcard(), ADD), gm)
    assert [ops(part).total() for part in (lifted, *composites(lifted))] == [2, 5]
    assert_close(lifted(x), gm(x))


@pytest.mark.parametrize("typed", [False, True])
def test_a_call_with_several_results(typed):
    gm, x = trace(lambda x: (parts := x.relu().chunk(3))[0] - parts[-1] * parts[1]), torch.randn(6)
    if typed:
        InferShapeUtil.infer_graph(gm, x)
    lifted = partition(is_op("chunk")(is_op("relu")), gm)
    assert len(composites(lifted)) == 1
    assert_close(lifted(x), gm(x))


def test_sizes_stay_dynamic_inside_a_composite():
    gm = trace(lambda x: x.view(x.size(0), -1).relu())
    InferShapeUtil.infer_graph(gm, torch.randn(2, 3, 4))
    lifted = partition(is_op("relu")(is_op("reshape")), gm)
    assert len(composites(lifted)) == 1
    assert lifted(torch.randn(4, 3, 4)).shape == (4, 12)


def test_random_draws_keep_their_order():
    gm, x = trace(Fn(lambda self, x: F.dropout(x).relu() - F.dropout(x).relu())), torch.randn(50)
    lifted = partition(is_op("relu")(is_op("dropout")), gm)
    assert len(composites(lifted)) == 2
    torch.manual_seed(1)
    expected = gm(x)
    torch.manual_seed(1)
    assert_close(lifted(x), expected)


def test_a_name_stays_text():
    lifted = partition(ADD, trace(lambda x: x + 1), {"Composite": "dnnl.add'); raise #"})
    assert_close(lifted(torch.zeros(1)), torch.ones(1))
