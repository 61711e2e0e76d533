"""Models that come quantised. PT2E's ops are torch's own, so only the last tests need torchao."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # it registers those ops
import torch.nn.functional as F
from helpers import Fn, ops
from targets.codegen.together import steps_of
from torch import nn

import fxfusion
from fxfusion.support.comparison import difference

pt2e = torch.ops.quantized_decomposed


def rounded(x, dtype=torch.uint8, zero=100):
    """With a scale that is a power of two, and such weights, no rounding can fall the other way."""
    numbers = 2**-5, zero, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
    return pt2e.dequantize_per_tensor(pt2e.quantize_per_tensor(x, *numbers), *numbers)


def weights(*shape, zero=0):
    return {
        "w": torch.randint(-128, 128, shape, dtype=torch.int8),
        "scales": 2.0 ** torch.randint(-13, -10, shape[:1]),
        "zeros": torch.full(shape[:1], zero),
    }


def weight(m):
    return pt2e.dequantize_per_channel(m.w, m.scales, m.zeros, 0, -128, 127, torch.int8)


def block(m, x):
    x = rounded(x)
    y = F.conv2d(x, weight(m), padding=1) + x
    per_tensor = pt2e.dequantize_per_tensor(m.head, 0.01, 0, -128, 127, torch.int8)
    return F.linear(rounded(y.relu().flatten(1), torch.int8, -20), per_tensor, m.bias)


def converted():
    head = torch.randint(-128, 128, (5, 200), dtype=torch.int8)
    return Fn(block, head=head, bias=torch.randn(5), **weights(8, 8, 3, 3)), torch.randn(2, 8, 5, 5)


def run(model, x, target="codegen", **settings):
    result = fxfusion.PassRunner(target=target, **settings).run(model, x)
    with torch.no_grad():
        assert difference(model(x), result.module(x)) is None
    return result


def test_pt2e_becomes_int8_kernels_in_one_region():
    model, x = converted()
    program = torch.export.export(model, (x,)).module()
    assert program.training  # as convert_pt2e leaves it
    result = run(program, x, verify=True)
    assert result.report["builtin.QuantizedLayer"].effect_times == 2
    assert result.report["builtin.QuantizeDequantize"].effect_times == 1
    assert result.report.nodes_after == 2 and "All run on int8 kernels" in str(result.report)


def test_native_dequantises_the_weights_once():
    result = run(*converted(), target="native")
    assert result.report["builtin.DequantizeOnce"].effect_times == 2
    assert "quantized_decomposed::dequantize_per_channel" not in ops(result.module)
    assert "1 as PT2E's dequantize_per_channel" in str(result.report)
    assert "Those that run on int8 kernels: 0" in str(result.report)


def test_a_linear_on_a_float_input_keeps_its_weight_in_int8():
    result = run(Fn(lambda m, x: F.linear(x, weight(m)), **weights(7, 9)), torch.randn(3, 9))
    assert steps_of(result.module) == [("product", ["fxfusion::quantized_linear"])]


@pytest.mark.parametrize(
    ("groups", "zero", "reason"), [(1, 3, "its weight has a zero point"), (2, 0, "only convs without groups")]
)
def test_near_misses_stay_right(groups, zero, reason):
    model = Fn(
        lambda m, x: F.conv2d(rounded(x), weight(m), groups=groups),
        **weights(4, 8 // groups, 1, 1, zero=zero),
    )
    result = run(model, torch.randn(1, 8, 3, 3))
    assert result.report["builtin.QuantizedLayer"].rejections[0].reason.startswith(reason)


def quantized(config, **settings):
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(32, 16), nn.ReLU()).eval()
    quantization.quantize_(model, getattr(quantization, config)(**settings))
    return model, torch.randn(2, 3, 32)


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_torchao_int8_tensors(config):
    result = run(*quantized(config))
    assert result.report["builtin.Int8Tensor"].effect_times == 1 and result.report.nodes_after == 2
    assert result.report["builtin.RowScales"].effect_times == ("Dynamic" in config)
    assert run(*quantized(config), target="native").report["builtin.Int8Tensor"].effect_times == 0


def test_another_format_is_named():
    result = run(*quantized("IntxWeightOnlyConfig", weight_dtype=torch.int4))
    assert "1 as torchao's IntxUnpackedToInt8Tensor. Those that run on int8 kernels: 0" in str(result.report)


@pytest.mark.filterwarnings("ignore")
def test_a_graph_from_torchao():
    x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(72, 4)
    ).eval()
    x, quantizer = torch.randn(2, 3, 5, 5), x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
    observed = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    observed(x)
    assert run(convert_pt2e(observed), x).report["builtin.QuantizedLayer"].effect_times == 2
