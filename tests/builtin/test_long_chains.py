"""The work of a pass grows with the length of a chain and no faster, and its depth of recursion not at all."""

import inspect
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops
from torch import fx, nn

import fxfusion
from fxfusion.ir.graph import Graph
from fxfusion.ir.provenance import Origin
from fxfusion.support.comparison import difference


def repeated(step, x, count):
    for _ in range(count):
        x = step(x)
    return x


def traced(forward, count):
    return fx.symbolic_trace(
        Fn(lambda self, x: forward(self, x, count), layer=nn.Linear(4, 4), gain=torch.rand(4) / 50 + 1)
    )


FOLDS = {
    "affine after": lambda m, x, n: repeated(lambda y: y * 1.001 + 0.1, m.layer(x), n),
    "affine and relu after": lambda m, x, n: repeated(lambda y: (y * m.gain + 0.1).relu(), m.layer(x), n),
    "between norms": lambda m, x, n: repeated(
        lambda y: F.batch_norm(y * 1.01 - 0.1, m.gain, m.gain), m.layer(x), n
    ),
    "scales before": lambda m, x, n: m.layer(repeated(lambda y: y * 1.001, x, n)),
    "affine before": lambda m, x, n: m.layer(repeated(lambda y: y / m.gain + 0.1, x, n)),
    "between two layers": lambda m, x, n: m.layer(repeated(lambda y: y * 1.001 - 0.1, m.layer(x).sin(), n)),
}


@pytest.mark.parametrize("chain", FOLDS)
def test_ten_times_the_scales_make_at_most_fifteen_times_the_nodes(chain, monkeypatch):
    made, create = [], Graph.create
    monkeypatch.setattr(Graph, "create", lambda *args, **kwargs: made.append(1) or create(*args, **kwargs))
    x, work = torch.randn(2, 4), []
    for count in (10, 100):
        model = traced(FOLDS[chain], count)
        made.clear()
        module = fxfusion.optimize(model, x, target="portable")
        work.append(len(made))
        assert not {"mul", "div"} & set(ops(module))
        assert difference(model(x), module(x)) is None
    assert work[1] <= 15 * work[0]


def test_a_last_scale_that_cannot_be_folded_does_not_hold_up_the_others():
    def forward(m, x, n):
        return repeated(lambda y: y * 1.001 + 0.1, m.layer(x).relu(), n) * -2

    model, x = traced(forward, 100), torch.randn(2, 4)
    result = fxfusion.PassRunner(target="portable").run(model, (x,))
    assert ops(result.module)["mul"] == 1
    assert result.report["builtin.FoldScale"].effect_times < 10
    assert difference(model(x), result.module(x)) is None


def attending(q, k):
    return (q @ k.mT).softmax(-1) @ k


def on_copies(x, count):
    heads = repeated(torch.clone, x[:, :1].repeat_interleave(2, 1), count)
    return F.scaled_dot_product_attention(x, heads, heads)


WALKS = {
    "FoldBias": lambda m, x, n: repeated(lambda y: F.dropout(y, training=False), m.layer(x), n) + m.gain,
    "FoldNormAffine": lambda m, x, n: m.layer(
        repeated(lambda y: y.transpose(0, 1), F.layer_norm(x, [4]), n) * m.gain
    ),
    "Attention": lambda m, x, n: attending(repeated(lambda y: y.mT * 1.001, x, n // 2), x),
    "GroupedQueryAttention": lambda m, x, n: on_copies(x, n),
}


@pytest.mark.parametrize("name", WALKS)
def test_a_pass_follows_a_chain_that_is_longer_than_the_stack_is_deep(name):
    model, x = traced(WALKS[name], 300), torch.randn(2, 2, 4, 4)
    runner = fxfusion.PassRunner(passes=[f"builtin.{name}"], target="portable")
    runner.run(traced(WALKS[name], 2), (x,))  # torch's lazy imports need a deep stack
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack()) + 200)
    try:
        result = runner.run(model, (x,))
    finally:
        sys.setrecursionlimit(limit)
    assert result.report[f"builtin.{name}"].effect_times == 1
    assert difference(model(x), result.module(x)) is None


def test_an_origin_with_a_long_history_names_every_node_and_can_be_pickled():
    origin = Origin(("Fold",), ["first"])
    for index in range(5000):
        origin = Origin(("Fold",), [origin, f"add_{index}", origin])
    assert pickle.loads(pickle.dumps(origin)).nodes == ("first", *(f"add_{index}" for index in range(5000)))
