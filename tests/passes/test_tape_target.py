import pytest
import torch
from helpers import ops, randomized
from torch.export import Dim

from fxfusion import PassRunner
from fxfusion.support.comparison import difference


def test_it_runs_every_conv_of_a_resnet():
    resnet = pytest.importorskip("torchvision.models.resnet")
    model = randomized(resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], num_classes=10)).eval()
    result = PassRunner(target="tape").run(model, torch.randn(2, 3, 32, 32), None, ({0: Dim("batch")},))
    assert not [op for op in ops(result.module) if "conv" in op or "linear" in op]
    assert "the device has no kernel for max_pool2d" in [
        r.reason for r in result.report["engine.tape"].rejections
    ]
    x = torch.randn(3, 3, 32, 32)
    assert difference(model(x), result.module(x)) is None


def test_it_runs_a_llama_of_any_length():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, use_cache=False, **sizes)
    model = randomized(transformers.LlamaForCausalLM(config)).eval()
    dims = {"input_ids": {1: Dim("length", max=64)}}
    result = PassRunner(target="tape").run(model, (), {"input_ids": torch.randint(50, (1, 6))}, dims)
    assert result.report["SiLUAsProduct"].effect_times == 2
    assert not [op for op in ops(result.module) if op in ("silu", "sigmoid") or "linear" in op]
    # transformers 4 branches on a length of 1, so its graph is refused there.
    for length in (2 if transformers.__version__.startswith("4.") else 1, 6, 11):
        ids = torch.randint(50, (1, length))
        assert difference(model(input_ids=ids).logits, result.module(input_ids=ids).logits) is None
