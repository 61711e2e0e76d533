"""A trace that works out each kind of call once is the trace that works out all of them."""

import contextlib
import re

import pytest
import torch
from torch import nn
from torch.export import Dim

from fxfusion.capturing import exporting


class Layer(nn.Module):
    def __init__(self, width, change):
        super().__init__()
        self.up, self.down, self.change = nn.Linear(8, width), nn.Linear(width, 8), change

    def forward(self, x):
        return x + self.down(self.change(self.up(x)))


class Stack(exporting.InferenceOnly):
    def __init__(self, last):
        super().__init__()
        self.layers = nn.Sequential(*(Layer(8, lambda x: x[:, 1:].mean(1, True) * 2) for _ in range(3)), last)

    def forward(self, x):
        return self.layers(x)


def traced(model, dims):
    """The calls, their results, and how many of those are objects of their own."""
    program = exporting.export_module(model, (torch.randn(2, 5, 8),), {}, dims, True)
    vals = [node.meta.get("val") for node in program.graph.nodes]
    kinds = [(x.dtype, x.shape, x.stride(), x.storage_offset()) for x in vals if torch.is_tensor(x)]
    calls = [node for node in program.graph.nodes if "sym_" not in str(node.target)]
    formulas = re.sub(r"(\d+)\*Max\(1, (\w+) - 1\)", r"\1*\2 - \1", str(kinds))  # equal unless it is empty
    spelt = [(x.name, x.target, str(x.args), x.stack_trace, x.meta.get("nn_module_stack")) for x in calls]
    return spelt, formulas, len({*map(id, vals)})


@pytest.mark.parametrize(
    ("width", "change"),
    [
        (12, lambda x: x[:, 1:].mean(1, True) * 2),
        (8, lambda x: x[:, 2:].mean(1, True) * 2.0),
        (8, lambda x: x[:, 1:].mean(1, True).mul_(2)),
        (8, lambda x: (x[:, 1:].double().mean(1, True) * 2).float()),
        (8, lambda x: x.mT.contiguous().mT[:, 1:].mean(1, True) * 2),
        (
            8,
            lambda x: (
                x[..., :4].neg().repeat(1, 1, 2) + x[..., 4:][..., :2].sum() + x[..., :4][..., :2].sum()
            ),
        ),
        (8, lambda x: (x - x) * (x - x.relu()) * (x.relu() - x)),
        (8, lambda x: x.contiguous().float() + x.contiguous().float() + x.clone().contiguous()),
        (8, lambda x: x + x[0, 1].sum() + x[[0, 1]].sum()),
        (8, lambda x: x * torch.tensor(2.0) + x * torch.tensor(3.0)),
        (8, lambda x: x[x > 0].sum() + x[x > 1].sum() + x),
        (8, lambda x: nn.functional.normalize(nn.functional.normalize(x, dim=-1), dim=-1)),
    ],
    ids=[
        "width",
        "literals",
        "write",
        "dtype",
        "strides",
        "offsets",
        "twins",
        "no-ops",
        "tuple and list",
        "constants",
        "masks",
        "several ops",
    ],
)
@pytest.mark.parametrize("dims", [None, ({0: Dim.AUTO, 1: Dim.AUTO},)], ids=["static", "dynamic"])
def test_a_layer_that_differs_is_traced_as_it_is(monkeypatch, width, change, dims):
    model = Stack(Layer(width, change)).eval()
    *quick, worked_out = traced(model, dims)
    monkeypatch.setattr(exporting, "lifting_calls", contextlib.nullcontext)
    monkeypatch.setattr(exporting, "RepeatedCalls", exporting.Respelling)  # which is there anyway
    *plain, all_calls = traced(model, dims)
    assert quick == plain and worked_out <= all_calls - 10


@pytest.mark.parametrize("dims", [None, ({0: Dim.AUTO},)], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "ask",
    [
        lambda a, b: b[:, :4]._is_view(),
        lambda a, b: (a[:, :4], b[:, :4].mul_(1), b._version)[-1],
        lambda a, b: b[:, :4]._base is b,
        lambda a, b: a.untyped_storage() is not b.untyped_storage(),
        lambda a, b: 1 / (a.untyped_storage() is not b.untyped_storage()),  # which fails a quick trace
    ],
)
def test_a_model_that_asks_what_shares_memory_is_told_the_truth(ask, dims):
    class Asking(exporting.InferenceOnly):
        def forward(self, x):
            a, b = x.sin(), x.cos().sin()
            return a[:, :4] + b[:, :4] * (2 if ask(a, b) else 3)

    x = torch.randn(3, 8)
    program = exporting.export_module(Asking().eval(), (x,), {}, dims, True)
    torch.testing.assert_close(program.module()(x), Asking()(x))


def test_the_results_of_like_calls_can_be_operands_of_cond():
    class Branching(exporting.InferenceOnly):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda a, b: a + b, lambda a, b: a - b, (x.sin(), x.cos().sin()))

    x = torch.rand(5, 8)
    module = exporting.export_module(Branching().eval(), (x,), {}, None, True).module()
    for each in (x, -x):
        torch.testing.assert_close(module(each), Branching()(each))
