"""Every check takes a kernel that computes in float32, and none takes a gain that is a few percent off."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn

import fxfusion
from fxfusion import REG_FUSION_PASS, PatternFusionPass
from fxfusion.testing import assert_fires, check_pass


def norm(x, gain):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * gain


def quantized(dtype):
    def quantize(x, gain):
        gated = F.silu(x) * gain
        scale = gated.abs().amax(-1, keepdim=True).float().clamp(min=1e-10) / 256
        return (gated / scale).to(dtype), scale

    return quantize


def round_trip(x, gain):
    values, scale = quantized(torch.float8_e4m3fn)(x, gain)
    return values.float() * scale


def through_a_buffer(x, gain):
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    quantize_into(out, F.silu(x) * gain)
    return out.float()


@torch.library.custom_op("low_precision::quantize_into", mutates_args=["out"])
def quantize_into(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(x.float().clamp(-448, 448))


CHECKS = {
    "default": lambda fuse, model, inputs: fxfusion.optimize(model, inputs, passes=[fuse]),
    "verify": lambda fuse, model, inputs: fxfusion.optimize(model, inputs, passes=[fuse], verify=True),
    "assert_fires": lambda fuse, model, inputs: assert_fires(fuse, model, inputs),
    "check_pass": lambda fuse, model, inputs: check_pass(fuse, examples=(model, inputs), cases=12),
}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    ("unfused", "error"),
    [
        (norm, 1.04),
        (quantized(torch.float8_e4m3fn), 1.05),
        (quantized(torch.float8_e5m2), 1.1),
        (round_trip, 1.05),
        (through_a_buffer, 1.05),
    ],
)
def test_a_wide_kernel_passes_and_a_wrong_gain_does_not(check, unfused, error):
    def run(factor):
        def replacement(self, match):
            wide = unfused(match["x"].float(), match["gain"].float() * factor)
            results = wide if isinstance(wide, tuple) else [wide]
            return [new.to(old.dtype) for new, old in zip(results, match.outputs)]

        body = {"patterns": lambda self: [unfused], "replacement": replacement}
        fuse = REG_FUSION_PASS(name=f"Times{factor}")(type("Fuse", (PatternFusionPass,), body))
        inputs = torch.randn(8, 128).bfloat16(), (torch.rand(128) + 0.5).bfloat16()
        CHECKS[check](fuse, Fn(lambda m, x, gain: unfused(x, gain)), inputs)

    run(1)
    with pytest.raises((fxfusion.PassError, AssertionError), match="error is"):
        run(error)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float8_e4m3fn, 1.05), (torch.float8_e5m2, 1.1)])
@pytest.mark.parametrize("check", CHECKS)
def test_a_wrong_scale_shows_in_float8_values_alone(check, dtype, error):
    def unfused(x, scale):
        return (x / scale).clamp(-448, 448).to(dtype)

    def replacement(self, match):
        return unfused(match["x"], match["scale"] * error)

    fuse = REG_FUSION_PASS()(
        type("Fuse", (PatternFusionPass,), {"patterns": lambda self: [unfused], "replacement": replacement})
    )
    with pytest.raises((fxfusion.PassError, AssertionError), match="error is"):
        CHECKS[check](
            fuse, Fn(lambda m, x, scale: unfused(x, scale)), (torch.randn(16, 64), torch.tensor([0.05]))
        )
