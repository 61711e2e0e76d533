"""The examples that serving and training engines write. The one over collectives is in torch_compile/two_ranks.py."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, weight
from torch import nn
from torch._library.custom_ops import OPDEFS
from torch.export import Dim
from torch.testing import assert_close

import fxfusion
from fxfusion.testing import assert_fires, assert_refused

engine = torch.ops.fxfusion_examples


def quantized_layers(also_reads_norm):
    def forward(m, x, residual):
        x = x @ m.w
        for _ in range(2):
            engine.add_rms_norm_(x, residual, m.gain, 1e-6)
            engine.quantize(out := torch.empty_like(x, dtype=torch.float8_e4m3fn), x, m.scale)
            y = (out.to(x.dtype) @ m.w) * 0.05
            x = y + x if also_reads_norm else y
        return x

    return Fn(forward, w=weight(64, 64), gain=torch.rand(64) + 0.5, scale=torch.tensor([0.05]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_add_norm_and_quantize(dtype):
    inputs = torch.randn(8, 64, dtype=dtype), torch.randn(8, 64, dtype=dtype)
    result = assert_fires("FuseAddNormQuant", quantized_layers(False).to(dtype), inputs, 2, verify=None)
    assert ops(result.module)["fxfusion_examples::add_rms_norm_quant"] == 2 and "clone" not in ops(
        result.module
    )
    assert_refused(
        "FuseAddNormQuant", quantized_layers(True).to(dtype), inputs, "in-place mutation of `.*drops it"
    )


def attention(m, x, cos, sin, cache, slots):
    def rotate(x):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    for keys, values in cache:
        q, k, v = (x @ m.qkv).chunk(3, -1)
        q, k = rotate(q), rotate(k)
        keys[slots] = k
        values[slots] = v
        x = (q @ keys.T).softmax(-1) @ values
    return x


def tokens(count):
    return *torch.randn(3, count, 8).unbind(), torch.randn(2, 2, 32, 8), torch.randperm(32)[:count]


@pytest.mark.parametrize("entry", ["optimize", "backend"])
@pytest.mark.usefixtures("fresh_dynamo")
def test_rotary_and_cache_write_for_few_tokens(entry, monkeypatch):
    example = OPDEFS["fxfusion_examples::rotary_cache_write"]._init_fn.__globals__
    model, settings = Fn(attention, qkv=weight(8, 24)), {"switches": {"FuseRotaryCacheWrite": "on"}}
    varies = {0: Dim("tokens", max=32)}
    if entry == "optimize":
        fast = fxfusion.optimize(model, tokens(5), None, (varies, varies, varies, None, varies), **settings)
    else:
        fast = torch.compile(model, backend="fxfusion", options=settings)
    for count, launches in ((5, 2), (16, 2), (17, 0)):
        theirs = tokens(count)
        with torch.no_grad():
            fast(*(x.clone() for x in theirs))
            ours = [x.clone() for x in theirs]
            with monkeypatch.context() as patch:
                patch.setitem(example, "rotate", kernel_rotations := Mock(wraps=example["rotate"]))
                result = fast(*ours)
            assert_close((result, ours), (model(*theirs), theirs), atol=1e-3, rtol=1e-3)
        assert kernel_rotations.call_count == 2 * launches


class Experts(nn.Module):
    def __init__(self, numbers):
        super().__init__()
        self.router, self.numbers = nn.Linear(8, 4), numbers
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 16, bias=False), nn.SiLU(), nn.Linear(16, 8, bias=False))
            for _ in numbers
        )

    def forward(self, x):
        gates, ids = self.router(x).softmax(-1).topk(2, -1)
        result = torch.zeros_like(x)
        for number, expert in zip(self.numbers, self.experts):
            token, choice = torch.where(ids == number)
            result.index_add_(0, token, expert(x[token]) * gates[token, choice, None])
        return result


def test_experts():
    x, dims = torch.randn(6, 8), ({0: Dim("tokens", max=64)},)
    model = nn.Sequential(Experts(range(4)), Experts(range(4))).eval()
    result = assert_fires("FuseExperts", model, (x,), 2, dynamic_shapes=dims, verify=None)
    assert ops(result.module)["fxfusion_examples::experts"] == 2 and "where" not in ops(result.module)
    assert_refused("FuseExperts", Experts([3, 2, 1]).eval(), (x,), "not numbered from 0 up")


def test_linear_and_cross_entropy_in_chunks():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
        use_cache=False, tie_word_embeddings=True,
    )  # fmt: skip
    llama, ids = transformers.LlamaForCausalLM(config), torch.randint(50, (2, 150))
    mask = torch.full((2, 1, 150, 150), -torch.inf).triu(1)  # transformers 4 would make it with vmap
    model = Fn(lambda m, ids: m.llama(ids, mask, labels=ids).loss, llama=llama).train()
    result = assert_fires("ChunkLinearCrossEntropy", model, (ids,), gradients=True, verify=None)
    assert "cross_entropy_loss" not in ops(result.module)
    assert_refused(
        "ChunkLinearCrossEntropy",
        llama,
        None,
        "outside user",
        example_kwargs={"input_ids": ids, "attention_mask": mask, "labels": ids},
    )
    smoothed = Fn(lambda m, x, y: F.cross_entropy(F.linear(x, m.w), y, label_smoothing=0.1), w=weight(50, 4))
    assert_fires("ChunkLinearCrossEntropy", smoothed, (torch.randn(150, 4), ids[0]), times=0)
