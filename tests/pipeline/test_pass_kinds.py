"""The two passes of the manual, on every kind of model."""

import pytest
import torch
from helpers import Fn, ops, weight
from readme_pass import MatMulAdd
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxfusion
from fxfusion import (
    REG_DECOMPOSE_PASS,
    REG_FUSION_PASS,
    CustomPassStage,
    DecomposePass,
)


@REG_DECOMPOSE_PASS(["conv2d"], stage=CustomPassStage.AFTER_INFER_SHAPE)
class SplitGroups(DecomposePass):
    def meet_requirements(self, node):
        return node["groups"] > 1 and node["bias"] is None

    def replacement(self, node):
        groups = node["groups"]
        pairs = zip(node["input"].chunk(groups, -3), node["weight"].chunk(groups, 0))
        options = node["stride"], node["padding"], node["dilation"]
        return torch.cat([torch.conv2d(x, w, None, *options) for x, w in pairs], -3)


FORMS = {
    "module": lambda model, x: model,
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model),
    "make_fx": lambda model, x: make_fx(model)(x),
    "exported": lambda model, x: torch.export.export(model, (x,)),
}


def network():
    def forward(self, x):
        y = self.relu(self.conv(x))
        y += 1
        return {"logits": self.bias + y.view(y.size(0), -1) @ self.w, "rest": [y[:, 1:3], None]}

    conv = nn.Conv2d(4, 6, 3, groups=2, bias=False)
    return Fn(forward, conv=conv, relu=nn.ReLU(inplace=True), w=weight(54, 5), bias=weight(5))


@pytest.mark.parametrize("form", FORMS)
def test_both_passes_fire(form):
    model, x = network(), torch.randn(2, 4, 5, 5)
    result = fxfusion.PassRunner(passes=[MatMulAdd, SplitGroups]).run(FORMS[form](model, x), (x,))
    for name in ("MatMulAdd", "SplitGroups"):
        assert (result.report[name].match_times, result.report[name].effect_times) == (1, 1)
    assert (ops(result.module)["addmm"], ops(result.module)["conv2d"]) == (1, 2)
    torch.testing.assert_close(result.module(x), model(x))


@pytest.mark.parametrize("form", ["module", "symbolic_trace"])
@pytest.mark.parametrize("example_batch", [1, 3])
def test_dynamic_batch(form, example_batch):
    model, x = network(), torch.randn(example_batch, 4, 5, 5)
    dims = ({0: torch.export.Dim("batch", max=40)},)
    result = fxfusion.PassRunner(passes=[MatMulAdd, SplitGroups]).run(FORMS[form](model, x), (x,), None, dims)
    assert [entry.effect_times for entry in result.report.values()] == [1, 1]
    for batch in (1, 2, 33):
        other = torch.randn(batch, 4, 5, 5)
        torch.testing.assert_close(result.module(other), model(other))
    with pytest.raises(fxfusion.InputError, match="batch <= 40"):
        result.module(torch.randn(41, 4, 5, 5))


def test_the_report_gives_the_reason_and_the_line():
    model = Fn(lambda self, x: x @ self.w + 1 * self.b, w=weight(4, 4), b=weight(4))
    report = fxfusion.PassRunner(passes=[MatMulAdd]).run(model, (torch.randn(2, 3, 4),)).report
    (rejection,) = report["MatMulAdd"].rejections
    assert (rejection.node, rejection.reason) == ("add", "addmm takes matrices")
    assert "addmm takes matrices" in str(report)


def test_new_nodes_record_their_origin():
    x = torch.randn(2, 4, 5, 5)
    module = fxfusion.optimize(torch.fx.symbolic_trace(network()), (x,), passes=[MatMulAdd])
    (node,) = [node for node in module.graph.nodes if node.target is torch.ops.aten.addmm.default]
    assert (node.meta["origin"].pass_name, node.meta["origin"].nodes) == ("MatMulAdd", ("matmul", "add_1"))


def test_without_inputs_only_the_first_stage_runs():
    @REG_FUSION_PASS(stage=CustomPassStage.BEFORE_INFER_SHAPE)
    class Early(MatMulAdd):
        def meet_requirements(self, match):
            return True

    model, x = network(), torch.randn(2, 4, 5, 5)
    with pytest.warns(UserWarning, match="SplitGroups"):
        result = fxfusion.PassRunner(passes=[Early, SplitGroups]).run(torch.fx.symbolic_trace(model))
    assert (result.report["Early"].effect_times, result.report["Early"].unchecked) == (1, 1)
    torch.testing.assert_close(result.module(x), model(x))


@pytest.mark.parametrize("inputs", [None, (torch.ones(2, 4, 5, 5),)])
def test_a_shape_before_infer_shape_is_an_error_that_names_the_stage(inputs):
    @REG_FUSION_PASS(stage=CustomPassStage.BEFORE_INFER_SHAPE)
    class TooEarly(MatMulAdd):
        pass

    with pytest.raises(fxfusion.PassError, match=r"TooEarly.*BEFORE_INFER_SHAPE"):
        fxfusion.optimize(torch.fx.symbolic_trace(network()), inputs, passes=[TooEarly])
