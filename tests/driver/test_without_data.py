"""Models whose tensors hold no data: on the meta device, and fake ones on a GPU that is not there."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, weight
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import fxfusion


def test_a_llama_on_the_meta_device_gets_the_structural_passes():
    pytest.importorskip("transformers", "5.0")  # an older Llama cannot run on the meta device
    from benchmarks.large_model import meta_llama, rewrite

    model = meta_llama(layers=2)
    fast = rewrite(model, tokens=16).module
    assert (ops(fast)["rms_norm"], ops(fast)["scaled_dot_product_attention"]) == (5, 2)
    logits = fast(torch.zeros(1, 16, dtype=torch.long, device="meta"), use_cache=False).logits
    assert logits.is_meta and logits.shape == (1, 16, model.config.vocab_size)


def block(dtype):
    def forward(m, image):
        x = m.norm(m.conv(image)).relu().flatten(2).transpose(1, 2)
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * m.gain
        q, k, v = (layer(x).view(2, -1, 2, 8).transpose(1, 2) for layer in (m.q, m.k, m.v))
        future = torch.ones(16, 16, dtype=torch.bool, device=x.device).triu(1)
        mixed = (q @ k.transpose(-1, -2) / 3).masked_fill(future, -torch.inf).softmax(-1) @ v
        y = mixed.transpose(1, 2).reshape(-1, 16) @ m.w + m.gain
        return y * y.sigmoid(), F.dropout(mixed, training=False)

    layers = {name: nn.Linear(16, 16, dtype=dtype) for name in "qkv"}
    layers |= {"conv": nn.Conv2d(3, 16, 3, dtype=dtype), "norm": nn.BatchNorm2d(16, dtype=dtype)}
    return Fn(forward, gain=weight(16, dtype=dtype), w=weight(16, 16, dtype=dtype), **layers)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need a CUDA build")
@pytest.mark.parametrize("target", ["portable", "native"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_portable_passes_keep_a_cuda_model_on_its_device(target, dtype):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.device("cuda"):
        model, image = block(dtype), torch.empty(2, 3, 6, 6, dtype=dtype)
    fast = fxfusion.optimize(model, image, target=target)
    assert {"rms_norm", "scaled_dot_product_attention", "silu"} <= ops(fast).keys()
    assert not any("::" in name for name in ops(fast))
    vals = [node.meta.get("val") for node in fast.graph.nodes]
    assert all(val.is_cuda for val in vals if torch.is_tensor(val))
    with mode, torch.no_grad():
        actual, expected = (
            [(y.shape, y.stride(), y.dtype, y.device) for y in run(image)] for run in (fast, model)
        )
    assert actual == expected
