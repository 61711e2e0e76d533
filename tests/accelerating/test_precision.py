import copy

import pytest
import torch
from helpers import Fn
from torch import nn

import fxfusion
from fxfusion import acceleration_report as report_of
from fxfusion.accelerating.samples import FIRST_CALLS
from fxfusion.support.comparison import difference
from fxfusion.targets.codegen.precision import passes as precision

INT8 = {"target": "codegen", "precision": "int8", "progress": False}


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(precision, "SPEED_UPS", {("int8", dot): 3.0 for dot in (1, 2, 4)})
    with torch.no_grad():
        yield


def cnn():
    return nn.Sequential(nn.Conv2d(32, 64, 2), nn.ReLU()).eval()


def error(fast, model, x):
    return ((fast(x) - model(x)).norm() / model(x).norm()).item()


def test_the_budget_is_taken_on_the_calibration_whatever_the_first_call_is():
    model = cnn()
    fast = fxfusion.accelerate(model, calibration=[torch.randn(2, 32, 6, 6) for _ in range(4)], **INT8)
    fast(torch.zeros(1, 32, 6, 6))
    assert 1e-4 < error(fast, model, torch.randn(3, 32, 6, 6)) < 0.05
    assert len(report_of(fast).graphs) == 1 and "The error on 4 calibration inputs" in str(report_of(fast))


def test_a_blank_first_call_does_not_set_the_ranges_for_good():
    model = cnn()
    fast = fxfusion.accelerate(model, **INT8)
    for _ in range(2 * FIRST_CALLS):
        fast(torch.zeros(1, 32, 6, 6))
    assert len(report_of(fast).graphs) == 1
    assert all(1e-4 < error(fast, model, torch.randn(1, 32, 6, 6)) < 0.075 for _ in range(2 * FIRST_CALLS))
    assert len(report_of(fast).graphs) == 2 and "The error on its first 2 calls" in str(report_of(fast))


def test_calibration_that_the_model_does_not_take_is_an_error_at_once():
    with pytest.raises(fxfusion.InputError, match=r"Calibration input 0 is no input of Sequential\.forward"):
        fxfusion.accelerate(cnn(), calibration=[torch.randn(2, 5)], **INT8)


def test_generation_gets_int8_weights():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, eos_token_id=None, pad_token_id=0, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(2, 64, (1, 5))
    fast = fxfusion.accelerate(model, **INT8)
    settings = {
        "max_new_tokens": 2,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    expected, actual = (each.generate(ids, **settings).logits[1] for each in (model, fast))
    assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.05
    assert {x for graph in report_of(fast).graphs for x in graph.report.precisions.values()} == {
        "int8 weights"
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_whose_roundings_grow_is_still_accelerated(dtype):
    def forward(m, x):
        for layer in m.layers:
            x = layer(x * x.square().mean(1, True).rsqrt()).mul(4).sin()
        return x.float()

    model = Fn(forward, layers=nn.ModuleList(nn.Linear(64, 64) for _ in range(5))).to(dtype)
    x = torch.randn(50, 64).to(dtype)
    fast = fxfusion.accelerate(model, progress=False)
    found, eager, exact = fast(x), model(x), copy.deepcopy(model).float()(x.float())
    assert difference(eager, found) and len(report_of(fast).graphs) == 1
    assert (found - exact).norm() < 1.5 * (eager - exact).norm()


def test_a_wrong_pass_is_not_taken_for_the_rounding_of_16_bits():
    @fxfusion.REG_DECOMPOSE_PASS(["tanh"])
    class Wrong(fxfusion.DecomposePass):
        def replacement(self, node):
            return node["input"].clamp(-1, 1)

    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh()).bfloat16().eval()
    with pytest.raises(fxfusion.PassError):
        fxfusion.accelerate(model, progress=False)(torch.randn(50, 64).bfloat16())


@pytest.mark.parametrize(("name", "most"), [("int8", 0.05), ("int4", 0.25)])
def test_a_decoder_in_bfloat16_narrows_its_weights_for_prompts_and_steps(name, most):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=300, tie_word_embeddings=True)
    model, ids = transformers.LlamaForCausalLM(config).bfloat16().eval(), torch.randint(300, (1, 9))
    fast = fxfusion.accelerate(model, precision=name, progress=False)
    result = fast.generate(
        ids, min_new_tokens=12, max_new_tokens=12, output_logits=True, return_dict_in_generate=True
    )
    assert {(*graph.report.precisions.values(),) for graph in report_of(fast).graphs} == {
        (f"{name} weights",) * 10
    }
    expected = model(result.sequences).logits[0, 8:-1].float()
    assert (torch.cat(result.logits) - expected).norm() < most * expected.norm()
