"""The built-in passes leave what the examples made."""

import pytest
import torch
from helpers import Fn, ops, randomized, weight
from torch import nn

import fxfusion
from fxfusion import REG_DECOMPOSE_PASS, CustomPassStage
from fxfusion.pipeline.registry import registered_passes
from fxfusion.testing import assert_fires

pytestmark = pytest.mark.parametrize("target", ["portable", "native"])


def with_defaults(name, model, x, target):
    return assert_fires(name, model, (x,), passes=None, switches={name: "on"}, target=target).module


def count(module, word):
    return sum(times for op, times in ops(module).items() if word in op)


def test_examples_are_off_by_default(target, loaded):
    report = fxfusion.PassRunner(target=target).run(nn.ReLU(), (torch.randn(4),)).report
    assert len(loaded) == 15
    assert {report[name].skipped for name in loaded} == {"off by default"}


@pytest.mark.parametrize("stage", [CustomPassStage.AFTER_INFER_SHAPE, CustomPassStage.AFTER_BUILTIN_FUSION])
def test_decomposed_layer_norm_stays(target, stage):
    @REG_DECOMPOSE_PASS(["layer_norm"], stage=stage, default=False)
    class Decompose(registered_passes()["DecomposeLayerNorm"].cls):
        pass

    model = randomized(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))).eval()
    module = with_defaults("Decompose", model, torch.randn(2, 4, 8), target)
    assert (count(module, "norm"), count(module, "mean"), count(module, "rsqrt")) == (0, 2, 1)


def test_split_conv_stays(target):
    model = randomized(nn.Sequential(nn.Conv2d(8, 8, 3, groups=4), nn.BatchNorm2d(8), nn.ReLU())).eval()
    module = with_defaults("SplitGroupedConv", model, torch.randn(2, 8, 6, 6), target)
    assert (count(module, "conv"), count(module, "cat")) == (4, 1)


def test_flattened_matmul_stays(target):
    model = Fn(lambda m, x: (x @ m.w + m.b) * 2, w=weight(8, 8), b=weight(8))
    module = with_defaults("FlattenBatchMatMul", model, torch.randn(2, 4, 8), target)
    assert count(module, "reshape") == 2
