"""Dynamic sizes of 1 and 0."""

import pytest
import torch
from helpers import Fn, ops, randomized
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import fxfusion
from fxfusion import InputError

BATCH = ({0: Dim("batch", min=1)},)
SQUEEZES = {
    "dim": lambda m, x: x.squeeze(0).softmax(0),
    "dims": lambda m, x: torch.squeeze(x, (-2, 1)).softmax(0),
    "all": lambda m, x: x[:, None].squeeze().cumsum(0) + 0,
    "in place": lambda m, x: (x * 2).squeeze_(0).softmax(0),
    "copy": lambda m, x: torch.squeeze_copy(x, 0).transpose(0, -1).transpose(0, -1).sum(0),
    "last": lambda m, x: x.squeeze(0),
}


def build(form, model, inputs, dims, **settings):
    if form == "program":
        return fxfusion.optimize(export(model, inputs, dynamic_shapes=dims), **settings)
    if form == "backend":
        return torch.compile(model, backend="fxfusion", dynamic=True)
    model = torch.fx.symbolic_trace(model) if form == "graph" else model
    return fxfusion.optimize(model, inputs, dynamic_shapes=dims, **settings)


@pytest.mark.parametrize("form", ["module", "graph", "program", "backend"])
@pytest.mark.parametrize("name", SQUEEZES)
def test_a_squeeze_of_a_dynamic_axis(name, form, fresh_dynamo):
    model, one, many = Fn(SQUEEZES[name]), torch.randn(1, 5), torch.randn(4, 5)
    fast = build(form, model, (torch.randn(3, 5),), BATCH)
    assert_close(fast(many), model(many))
    if form == "program" and name != "last":  # nothing says what the model did with the other rank
        with pytest.raises(InputError, match=">= 2"):
            fast(one)
    else:
        assert_close(fast(one), model(one))


@pytest.mark.parametrize("form", ["module", "graph"])
def test_a_classifier_that_squeezes_takes_any_batch(form):
    body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1))
    model = randomized(Fn(lambda m, x: m.head(m.body(x).squeeze()), body=body, head=nn.Linear(8, 2)))
    fast = build(form, model, (torch.randn(1, 3, 6, 6),), BATCH)
    assert "batch_norm" not in ops(fast)
    for x in (torch.randn(1, 3, 6, 6), torch.randn(3, 3, 6, 6)):
        assert_close(fast(x), model(x))


def test_a_squeeze_that_cannot_meet_a_one_keeps_its_shapes():
    dims = ({0: Dim("batch", min=2)},)
    fast = build("module", Fn(SQUEEZES["dim"]), (torch.randn(3, 5),), dims)
    assert "squeeze" not in ops(fast)
    with pytest.raises(InputError, match="batch >= 2"):
        fast(torch.randn(1, 5))


def test_python_that_reads_the_rank_after_a_squeeze():
    model = Fn(lambda m, x: (y := x[1:].squeeze(0)) * y.ndim)
    fast, x = build("module", model, (torch.randn(4, 5),), ({0: Dim.DYNAMIC},)), torch.randn(3, 5)
    assert_close(fast(x), model(x))
    with pytest.raises(InputError):
        fast(x[:2])


def test_a_squeeze_inside_a_layer_that_stays_whole():
    traced = torch.fx.symbolic_trace(Fn(lambda m, x: m.a(x).reshape(-1, 5), a=nn.Identity()))
    traced.a.register_forward_hook(lambda _, given, out: out.squeeze(0))
    fast, x = fxfusion.optimize(traced, torch.randn(3, 5), dynamic_shapes=BATCH), torch.randn(1, 5)
    assert_close(fast(x), x)


@pytest.mark.parametrize("form", ["module", "graph", "program"])
def test_a_dynamic_size_that_broadcasts(form):
    model = Fn(lambda m, a, b: (a + b).expand_as(b).sum(0) / b.shape[0])
    fast = build(form, model, (torch.randn(3, 2), torch.randn(3, 2)), ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}))
    a, b = torch.randn(2, 4, 2)
    assert_close([fast(a, b), fast(a[:1], b[:1])], [model(a, b), model(a[:1], b[:1])])
    with pytest.raises(InputError):
        fast(a[:1], b)


@pytest.mark.parametrize("form", ["module", "graph", "program"])
@pytest.mark.parametrize("target", ["portable", "native"])
def test_an_empty_batch(form, target):
    layers = nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 64), nn.ReLU()
    model, x = nn.Sequential(*layers).eval(), torch.randn(3, 8, 6, 6)
    fast = build(form, model, (x,), ({0: Dim("batch", min=0)},), target=target)
    assert_close(fast(x[:0]), model(x[:0]))


def test_a_branch_on_an_empty_input_is_not_taken_wrongly():
    model = Fn(lambda m, x: x.sum(0) if x.shape[0] > 0 else x.new_ones(2))
    fast = build("module", model, (torch.randn(3, 2),), ({0: Dim("n", min=0)},))
    with pytest.raises(InputError, match=r"n >= 1.*Give it to the model itself"):
        fast(torch.ones(0, 2))


def test_any_number_of_boxes_may_survive():
    nms = pytest.importorskip("torchvision").ops.nms
    model, n = Fn(lambda m, boxes, scores: boxes[nms(boxes, scores, 0.5)]), Dim("n", min=0)
    apart = torch.tensor([0.0, 0, 1, 1]) + torch.arange(3)[:, None] * 2
    fast = build("module", model, (apart, torch.rand(3)), ({0: n}, {0: n}))
    for boxes in (apart, apart[:1].repeat(4, 1), apart[:1], apart[:0]):
        scores = torch.rand(len(boxes))
        assert_close(fast(boxes, scores), model(boxes, scores))
