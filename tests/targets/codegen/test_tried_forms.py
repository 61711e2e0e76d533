"""Calls that look alike to a form are tried once, and all others each for itself."""

import gc
from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F
from helpers import Fn, weight
from torch import nn

import fxfusion
from fxfusion import Reject
from fxfusion.ir.ops import op_name
from fxfusion.targets.codegen.forms import calls
from fxfusion.targets.codegen.target import Codegen


def tried(model, *inputs):
    """How often each op's form was tried, and codegen's reasons by node. Nothing is compiled."""
    names = Counter()

    def formed(node, *rest, formed=calls.formed):
        names[op_name(node)] += 1
        return formed(node, *rest)

    with (
        mock.patch.object(calls, "formed", formed),
        mock.patch.object(Codegen, "compile", return_value=Reject("unwanted")),
    ):
        report = fxfusion.optimize(model, inputs, verify=False).report
    refused = report["engine.codegen"].rejections
    return names, {each.node: each.reason for each in refused if "unwanted" not in each.reason}


def test_a_repeated_layer_is_tried_once_but_for_its_weights():
    layers = [layer for _ in range(4) for layer in (nn.Linear(8, 8), nn.Softmax(-1), nn.Tanh())]
    names, reasons = tried(nn.Sequential(*layers).eval(), torch.randn(2, 8))
    assert (names, reasons) == ({"linear": 4, "tanh": 1, "softmax": 1}, {})


def test_a_weight_with_other_numbers_gets_its_own_answer():
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Conv2d(4, 4, 1), nn.Tanh())))
    model[2].weight.data[0, 0] = torch.inf
    _, reasons = tried(model.eval(), torch.randn(1, 4, 5, 5))
    assert [*reasons] == ["conv2d_1"]
    assert "not finite" in reasons["conv2d_1"]


def test_a_weight_that_is_no_constant_gets_its_own_answer():
    model = Fn(lambda m, x, w: (F.conv2d(x, m.w), F.conv2d(x, w)), w=weight(4, 4, 2, 2))
    _, reasons = tried(model, torch.randn(1, 4, 5, 5), torch.randn(4, 4, 2, 2))
    assert reasons == {"conv2d_1": "its weight is not a frozen constant"}


def test_another_literal_or_dtype_gets_its_own_answer():
    def forward(m, x, y):
        return *(F.pad(x, (1, 1), mode) for mode in ("reflect", "circular")), x.tanh(), y.tanh()

    _, reasons = tried(Fn(forward), torch.randn(2, 3, 4), torch.randn(2, 3, 4).double())
    assert reasons == {"pad_1": "its mode is circular", "tanh_1": "it is not tested in torch.float64"}


def test_a_call_of_which_other_results_are_read_is_tried_again():
    names, _ = tried(
        Fn(lambda m, *xs: (xs[0].max(1)[0], xs[1].max(1)[0], xs[2].max(1)[1])), *torch.randn(3, 4, 4)
    )
    assert names == {"max": 2}


def test_nothing_outlasts_the_run():
    gc.collect()
    before = len(calls._trials)
    tried(nn.Linear(8, 8).eval(), torch.randn(2, 8))
    gc.collect()
    assert len(calls._trials) <= before
