import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, randomized, weight

from fxfusion import (
    REG_DECOMPOSE_PASS,
    REG_FUSION_PASS,
    DecomposePass,
    PassRunner,
    PatternFusionPass,
    pattern,
)
from fxfusion.testing import assert_fires, assert_refused

LAYER_NORM = ["builtin.LayerNorm", "builtin.NormAffine"]
RMS_NORM = ["builtin.RMSNorm", "builtin.NormAffine"]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
EPS = 0.1  # large, so that losing it shows


def mean(x, dim=-1):
    return x.mean(dim, keepdim=True)


def bert(self, x):
    centre = mean(x)
    variance = mean((x - centre).pow(2))
    return self.gain * ((x - centre) / torch.sqrt(variance + EPS)) + self.shift


def gain_first(self, x):
    return self.gain * (x - mean(x)) / (x.var(-1, unbiased=False, keepdim=True) + EPS) ** 0.5 + self.shift


def var_mean(self, x):
    variance, centre = torch.var_mean(x, dim=2, correction=0, keepdim=True)
    return (x - centre) * torch.rsqrt(EPS + variance) * self.gain + self.shift


def sums(self, x):
    centre = x.sum(-1, keepdim=True) / x.shape[-1]
    variance = ((x - centre) * (x - centre)).sum(-1, keepdim=True) / x.shape[-1]
    return self.shift + (x - centre) * (1 / (variance + EPS).sqrt()) * self.gain.view(1, 1, -1)


def centred_anew(self, x):
    return (x - mean(x)) / (mean((x - mean(x)) * (x - mean(x))) + EPS).sqrt() * self.gain + self.shift


def variance_of_centred(self, x):
    centred = x - mean(x)
    return centred / (centred.var(-1, False, True) + EPS).sqrt() * self.gain + self.shift


def upcast(self, x):
    wide = x.float()
    centred = wide - mean(wide)
    return (centred * (mean(centred.square()) + EPS).pow(-0.5)).type_as(x) * self.gain + self.shift


def plain(self, x):
    return x / torch.sqrt(mean(x * x) + EPS) * self.gain


def rms_gain_first(self, x):
    return self.gain * x * torch.rsqrt(mean(x**2) + EPS)


def llama(self, x):
    wide = x.to(torch.float32)
    return self.gain * (wide * torch.rsqrt(mean(wide.pow(2)) + EPS)).to(x.dtype)


def t5(self, x):
    return self.gain * (x * torch.rsqrt(mean(x.to(torch.float32).pow(2)) + EPS)).to(self.gain.dtype)


def norm(forward, dtype=torch.float32, gain=(8,)):
    return Fn(forward, gain=weight(*gain), shift=weight(8)).to(dtype)


def example(dtype=torch.float32):
    return (torch.randn(8, 8, 8, dtype=dtype) + 0.5,)


def computing(module):
    return {op: count for op, count in ops(module).items() if op != "reshape"}


@pytest.mark.parametrize(
    "forward", [bert, gain_first, var_mean, sums, centred_anew, variance_of_centred, upcast]
)
def test_layer_norm_spellings(forward):
    result = assert_fires(LAYER_NORM, norm(forward), example(), gradients=True)
    assert computing(result.module) == {"layer_norm": 1}


@pytest.mark.parametrize("forward", [plain, rms_gain_first, llama, t5])
def test_rms_norm_spellings(forward):
    result = assert_fires(RMS_NORM, norm(forward), example(), gradients=True)
    assert ops(result.module) == {"rms_norm": 1}


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_other_dtypes(dtype):
    assert ops(assert_fires(LAYER_NORM, norm(bert, dtype), example(dtype)).module) == {"layer_norm": 1}
    assert ops(assert_fires(RMS_NORM, norm(plain, dtype), example(dtype)).module) == {"rms_norm": 1}


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
@pytest.mark.parametrize(("passes", "forward"), [(LAYER_NORM, upcast), (RMS_NORM, llama), (RMS_NORM, t5)])
def test_upcasts_go_and_large_values_do_not_overflow(passes, forward, dtype):
    result = assert_fires(passes, norm(forward, dtype), (1000 * example(dtype)[0],))
    assert sum(ops(result.module).values()) == 1


def test_an_upcast_that_others_read_stays_for_them():
    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(mean(wide**2) + EPS)).to(x.dtype), wide

    result = assert_fires(RMS_NORM, Fn(forward), example(torch.bfloat16))
    assert ops(result.module) == {"to": 1, "rms_norm": 1}


def test_a_cast_down_from_float64_stays():
    result = assert_fires(RMS_NORM, norm(llama, torch.float64), example(torch.float64))
    assert ops(result.module)["to"] == 2


def test_a_float32_result_of_a_narrow_input():
    model = Fn(lambda self, x: x * torch.rsqrt(mean(x.float().pow(2)) + EPS))
    assert ops(assert_fires(RMS_NORM, model, example(torch.bfloat16)).module) == {"to": 1, "rms_norm": 1}


def test_channels_first():
    def forward(self, x):
        centred = x - mean(x, 1)
        return (self.gain[:, None] * (centred / torch.sqrt(mean(centred**2, 1) + EPS))).view(8, -1)

    assert ops(assert_fires(LAYER_NORM, norm(forward), example(), gradients=True).module)["layer_norm"] == 1


def test_several_dynamic_axes():
    model = Fn(lambda self, x: (x - mean(x, (1, 2))) / (x.var((-1, -2), False, True) + EPS).sqrt())
    assert_fires(LAYER_NORM, model, example(), dynamic_shapes=([torch.export.Dim.AUTO] * 3,))


@pytest.mark.parametrize(
    ("reason", "function"),
    [
        ("outside the root", lambda x: (x - mean(x)) / (x.var(-1, False, True).sqrt() + EPS)),
        ("unbiased", lambda x: (x - mean(x)) / (x.var(-1, keepdim=True) + EPS).sqrt()),
        ("different axes", lambda x: (x - mean(x, 1)) / (x.var(-1, False, True) + EPS).sqrt()),
        ("the last axes", lambda x: (x - mean(x, (0, 2))) / (x.var((0, 2), False, True) + EPS).sqrt()),
        ("keepdim", lambda x: (x - x.mean(-1)) / (x.var(-1, False, True) + EPS).sqrt()),
        (
            "outside user",
            lambda x: ((x - (centre := mean(x))) / (x.var(-1, False, True) + EPS).sqrt(), centre),
        ),
    ],
)
def test_layer_norm_near_misses(reason, function):
    assert_refused(LAYER_NORM, Fn(lambda self, x: function(x)), example(), reason)


@pytest.mark.parametrize(
    ("reason", "function"),
    [
        ("outside the root", lambda x: x / (mean(x * x).sqrt() + EPS)),
        ("the last axes", lambda x: x * torch.rsqrt(mean(x * x, (0, 1)) + EPS)),
        ("keepdim", lambda x: x * torch.rsqrt((x * x).mean(-1) + EPS)),
        ("mutation", lambda x: torch.rsqrt(mean(x * x) + EPS) * (x[0].add_(1), x)[1]),
    ],
)
def test_rms_norm_near_misses(reason, function):
    assert_refused(RMS_NORM, Fn(lambda self, x: function(x)), example(), reason)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.sqrt(mean(x * x) + EPS),
        lambda x: x / torch.rsqrt(mean(x * x) + EPS),
        lambda x: x * torch.rsqrt(mean(x**4) + EPS),
        lambda x: x * torch.rsqrt((x * x).sum(-1, keepdim=True) / 7 + EPS),
        lambda x: x.flip(0) * torch.rsqrt(mean(x * x) + EPS),
        lambda x: x * torch.rsqrt(x.var(-1, False, True) + EPS),
        lambda x: (x - mean(x)) * torch.rsqrt(mean(x * x) + EPS),
        lambda x: torch.sub(x, mean(x), alpha=2) * torch.rsqrt(x.var(-1, False, True) + EPS),
    ],
)
def test_other_functions_do_not_match(function):
    result = assert_fires([*LAYER_NORM, *RMS_NORM], Fn(lambda self, x: function(x)), example(), times=0)
    assert not ops(result.module)["rms_norm"]


@pytest.mark.parametrize("shape", [(8, 1), (8, 8), (1,)])
def test_a_gain_that_is_not_for_each_channel_stays_outside(shape):
    model = norm(lambda self, x: F.layer_norm(x, (8,)) * self.gain, gain=shape)
    assert_refused("builtin.NormAffine", model, example(), "each normalised position")


def test_a_wider_gain_stays_outside():
    model = norm(lambda self, x: F.rms_norm(x, (8,)) * self.gain)
    assert_refused("builtin.NormAffine", model, example(torch.bfloat16), "another dtype")


def test_a_gain_after_the_shift_stays_outside():
    model = norm(lambda self, x: (F.layer_norm(x, (8,)) + self.shift) * self.gain)
    assert ops(assert_fires("builtin.NormAffine", model, example()).module) == {"layer_norm": 1, "mul": 1}


def test_a_users_decomposition_is_left_alone():
    @REG_DECOMPOSE_PASS(["layer_norm"])
    class WriteOut(DecomposePass):
        def replacement(self, node):
            centred = node["input"] - mean(node["input"])
            return centred * torch.rsqrt(mean(centred * centred) + node["eps"])

    result = PassRunner(target="portable").run(Fn(lambda self, x: F.layer_norm(x, (8,))), example())
    assert ops(result.module).keys() == {"mean", "sub", "mul", "add", "rsqrt"}
    assert "undo" in result.report["builtin.LayerNorm"].rejections[0].reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_users_pattern_matches_hugging_faces_llama_norm(dtype):
    modeling = pytest.importorskip("transformers.models.llama.modeling_llama")

    @REG_FUSION_PASS()
    class LlamaNorm(PatternFusionPass):
        @pattern
        def as_the_model_writes_it(self, hidden_states, weight, eps: float):
            input_dtype = hidden_states.dtype
            hidden_states = hidden_states.to(torch.float32)
            variance = hidden_states.pow(2).mean(-1, keepdim=True)
            hidden_states = hidden_states * torch.rsqrt(variance + eps)
            return weight * hidden_states.to(input_dtype)

        def replacement(self, match):
            return F.rms_norm(match["hidden_states"], match["weight"].shape, match["weight"], match["eps"])

    model = randomized(modeling.LlamaRMSNorm(8, eps=EPS)).to(dtype).eval()
    assert ops(assert_fires(LlamaNorm, model, example(dtype)).module) == {"rms_norm": 1}
