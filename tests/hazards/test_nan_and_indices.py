"""On every target, a NaN reaches the outputs that it reaches in eager, and a lookup out of range raises."""

import io
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxfusion

TARGETS = ["native", "codegen", "onnxruntime"]


def built(model, inputs, target, **settings):
    if target == "onnxruntime":
        pytest.importorskip("onnxruntime")
    return fxfusion.optimize(model, inputs, target=target, verify=False, **settings)


def assert_same(model, module, *inputs):
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        expected = model(*inputs)
    torch.testing.assert_close(module(*inputs), expected, equal_nan=True, atol=1e-4, rtol=1e-4)


def spoilt(x, *index, number=math.nan):
    x = x.clone()
    x[index] = number
    return x


@pytest.mark.parametrize("target", TARGETS)
def test_activations_and_pools_behind_layers(target):
    def forward(m, x, rows):
        y = F.max_pool2d(m.stem(x).relu(), 3, 1, 1)
        y = (m.last(F.relu6(m.middle(y))) + y).relu()
        return y, F.hardsigmoid(m.linear(rows.sqrt())), F.max_pool2d(x, 2, dilation=2)

    convs = {name: nn.Conv2d(8, 8, 1) for name in ("stem", "middle", "last")}
    model, x, rows = (
        Fn(forward, linear=nn.Linear(512, 512), **convs),
        torch.randn(2, 8, 32, 32),
        torch.rand(4, 512),
    )
    torch.save(built(model, (x, rows), target), file := io.BytesIO())
    module = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert not ops(module).keys() & {"relu", "hardtanh", "hardsigmoid"}
    assert_same(model, module, x, rows)
    assert_same(model, module, spoilt(x, 0, 3, 8, 8), rows)
    assert_same(model, module, x, spoilt(rows, 1, 7, number=-1))  # the model makes this NaN itself


def test_a_trace_of_the_result_keeps_a_nan_too(fresh_dynamo):
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.ReLU()).eval()
    traced = torch.compile(
        built(model, x := torch.randn(1, 2, 3, 3), "native"), backend="eager", fullgraph=True
    )
    assert_same(model, traced, x)
    assert_same(model, traced, spoilt(x, 0, 1, 1, 1))


def test_a_nan_in_a_weight():
    model, x = (
        nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.ReLU()).eval(),
        torch.randn(1, 2, 3, 3),
    )
    model[0].weight.data[1, 0] = math.nan
    assert_same(model, built(model, x, "native"), x)


ATTENTIONS = {
    "written out": lambda q, k, v: (q @ k.mT).softmax(-1) @ v,
    "on three axes": lambda q, k, v: F.scaled_dot_product_attention(q[0], k[0], v[0]),
    "idle mask": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, torch.zeros(1, k.shape[2])),
}


@pytest.mark.parametrize("target", ["portable", *TARGETS])
@pytest.mark.parametrize("keys", [3, 16])
def test_attention_on_a_nan_query_or_nan_keys(target, keys):
    model = Fn(lambda m, *x: [each(*x) for each in ATTENTIONS.values()])
    q, k, v = torch.randn(3, 1, 2, keys, 8)
    module = built(model, (q, k, v), target)
    assert "softmax" not in ops(module)
    assert_same(model, module, spoilt(q, 0, 1, 2, 5), k, v)
    assert_same(model, module, q, spoilt(k, 0, 1), v)


@pytest.mark.parametrize("target", ["portable", *TARGETS])
def test_attention_replaces_a_score_by_its_fill(target):
    fills = -1e4, -1e9, torch.finfo().min, -math.inf
    model = Fn(
        lambda m, q, k, v, hidden: [(q @ k.mT).masked_fill(hidden, fill).softmax(-1) @ v for fill in fills]
    )
    (q, k, v), hidden = torch.randn(3, 1, 2, 5, 8), torch.eye(5).bool() | (torch.arange(5) == 4)
    module = built(model, (q, k, v, hidden), target, switches={"builtin.CommonSubexpressions": "off"})
    assert "softmax" not in ops(module)
    assert_same(model, module, q, spoilt(k, 0, 0, 4), v, hidden)  # no query sees this key
    assert_same(model, module, q, k, v, spoilt(hidden, 2, number=True))
    assert_same(model, module, spoilt(q, 0, 0, 2), k, v, spoilt(hidden, 2, number=True))
    assert_same(model, module, q.abs() * 300, -k.abs() * 300, v, hidden)  # below the weakest fill


LOOKUPS = {
    "embedding": lambda x, ids: F.embedding(ids, x),
    "int32": lambda x, ids: F.embedding(ids.int(), x),
    "index_select": lambda x, ids: x.index_select(1, ids),
    "gather": lambda x, ids: x.gather(0, ids[None]),
}


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_negative_index_does_not_count_from_the_end(target, name):
    model, x, ids = Fn(lambda m, *x: LOOKUPS[name](*x) * 2), torch.randn(5, 5), torch.tensor([0, 4])
    module = built(model, (x, ids), target)
    assert_same(model, module, x, ids)
    with pytest.raises((IndexError, RuntimeError, fxfusion.InputError)):
        module(x, torch.tensor([0, -1]))
