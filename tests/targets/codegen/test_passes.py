import pytest
import torch
from targets.codegen.pass_cases import PASSES
from targets.codegen.together import Together, kernels_of, regions_of, steps_of
from torch import nn

import fxfusion
from fxfusion.pipeline.registry import registered_passes
from fxfusion.targets.codegen import fusions

# A step that the pass makes of its first case. The gate and the rotation have tests of their own.
STEPS = {
    "builtin.Winograd": ("winograd", ["fxfusion::winograd_conv2d"]),
    "builtin.InvertedResidual": ("sliding", ["conv2d", "hardtanh", "conv2d", "hardtanh"]),
    "builtin.ConvPool": ("sliding", ["conv2d", "relu", "max_pool2d"]),
    "builtin.GatedMlp": ("product", ["linear", "getitem", "silu", "getitem", "mul"]),
    "builtin.Epilogue": ("product", ["linear", "add", "clamp"]),
}


def first_case(name):
    return next(iter(PASSES[name]()[0].values()))


def test_every_fusion_has_cases():
    known = registered_passes().items()
    assert {*PASSES} == {
        "builtin.Winograd",
        *(name for name, info in known if info.cls.__module__ == fusions.__name__),
    }


@pytest.mark.parametrize("name", PASSES)
def test_a_pass_fires_but_not_on_near_misses(name):
    hits, misses = PASSES[name]()
    built = Together(hits | misses, planar=False)
    assert built.rewritten_by(name) == set(hits)
    assert built.left_to_torch == []
    if name in STEPS:
        assert STEPS[name] in steps_of(built.module)
    built.assert_agrees()
    Together(hits | misses).assert_agrees()


def test_with_the_passes_off_each_kernel_computes_one_call():
    built = Together({name: first_case(name) for name in PASSES}, off=PASSES, planar=False)
    assert all(
        len(calls) == 1 for name, calls in steps_of(built.module) if name not in ("loop", "transposition")
    )
    assert "winograd" not in kernels_of(built.module)
    built.assert_agrees()


@pytest.mark.parametrize("off", [[], ["builtin.SqueezeExcitation"]], ids=["on", "off"])
def test_a_gated_image_is_never_stored(off):
    steps = steps_of(
        Together({"block": first_case("builtin.SqueezeExcitation")}, off=off, planar=False).module
    )
    assert any("mul" in calls for name, calls in steps if name != "product") == bool(off)


def test_a_rotation_is_one_loop():
    steps = steps_of(Together({"heads": first_case("builtin.Rotary")}).module)
    assert any({"neg", "cat", "mul", "add"} <= set(calls) for _, calls in steps)
    assert all(calls == ["add"] for _, calls in steps[1:])  # a copy into the output's layout


def test_winograd_stops_before_the_weights_grow_too_much():
    model = nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=1, bias=False) for _ in range(6))).eval()
    module = fxfusion.optimize(model, torch.randn(1, 32, 32, 32), target="codegen")
    held = sum(x.nbytes for region in regions_of(module) for x in region.code.tensors)
    assert 1.5 < held / sum(x.nbytes for x in model.parameters()) <= 2.35
    assert kernels_of(module)[0] == "winograd"
