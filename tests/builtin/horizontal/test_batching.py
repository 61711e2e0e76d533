import itertools
from functools import partial

import pytest
import torch
from builtin.horizontal.mixtures import MIXINGS, OUTPUTS, Mixture
from helpers import Fn, ops, randomized
from torch import nn

from fxfusion import PassRunner
from fxfusion.testing import assert_fires, assert_refused

BATCH = "builtin.BatchLinears"
MATMULS = ("linear", "addmm", "baddbmm", "matmul", "einsum")


def towers(*layers):
    def forward(self, xs):
        return [layer(x) for layer, x in zip(self.layers, xs)]

    return Fn(forward, layers=nn.ModuleList(layers))


def inputs(count, *shape, dtype=torch.float32):
    return ([torch.randn(shape, dtype=dtype) for _ in range(count)],)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_linears_with_and_without_bias_become_one_baddbmm(dtype):
    model = towers(nn.Linear(3, 3), nn.Linear(3, 3, bias=False), nn.Linear(3, 3)).to(dtype)
    result = assert_fires(BATCH, model, inputs(3, 3, 3, dtype=dtype))
    assert (ops(result.module)["baddbmm"], ops(result.module)["linear"]) == (1, 0)


@pytest.mark.parametrize("shape", [(2,), (2, 2, 2), (2, 3, 1, 2)])
def test_inputs_of_any_rank(shape):
    assert_fires(BATCH, towers(*(nn.Linear(2, 2, bias=False) for _ in range(2))), inputs(2, *shape))


def test_linears_that_depend_on_each_other_are_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)).eval()
    assert_refused(BATCH, model, (torch.randn(4, 4),), "depend")


@pytest.mark.parametrize(("rows", "width"), [(1, 1024), (4096, 4), (512, 256)])
def test_large_linears_are_refused(rows, width):
    model = towers(nn.Linear(width, width), nn.Linear(width, width))
    assert_refused(BATCH, model, inputs(2, rows, width), "too large")


def test_a_pair_that_would_need_more_calls_is_refused():
    def forward(self, x, y):
        return x + self.a(x), y * self.b(y)

    model = Fn(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    assert_refused(BATCH, model, (torch.randn(2, 3, 4), torch.randn(2, 3, 4)), "more calls")


def test_one_layer_on_several_inputs_is_not_copied():
    layer = nn.Linear(4, 4)
    assert_refused(BATCH, towers(layer, layer), inputs(2, 4, 4), "used elsewhere")


def test_unfrozen_linears_are_refused():
    model = towers(nn.Linear(4, 4), nn.Linear(4, 4))
    assert_refused(BATCH, model, inputs(2, 4, 4), "not frozen", gradients=True)


def test_deep_towers_are_batched_level_by_level():
    def tower():
        return nn.Sequential(*(part for _ in range(12) for part in (nn.Linear(4, 4), nn.Tanh())))

    model = towers(tower(), tower(), tower())
    result = assert_fires(BATCH, model, inputs(3, 4, 4), times=12, passes=None, target="portable")
    assert [ops(result.module)[op] for op in ("stack", "baddbmm", "tanh", "unbind")] == [1, 12, 12, 1]


def assert_few_calls(module):
    calls = ops(module)
    assert sum(calls[op] for op in MATMULS) == 5
    assert calls["softmax"] == 1
    assert not any(calls[op] for op in ("stack", "cat", "split", "sum"))


@pytest.mark.parametrize(("way", "output"), list(zip(MIXINGS, itertools.cycle(OUTPUTS))), ids=str)
def test_a_mixture_of_experts_has_five_matmuls(way, output):
    # With equal sizes, a wrong axis would still give the right shape.
    model = Mixture(way, output, sizes=(8, 6, 8, 2))
    result = assert_fires(BATCH, model, (torch.randn(8, 8),), times=3, passes=None, target="portable")
    assert_few_calls(result.module)
    assert ops(result.module).total() <= 22


@pytest.mark.parametrize("way", [("stack 1", "bmm"), ("stack -1", "sum")], ids=str)
def test_a_mixture_with_a_dynamic_batch_reads_no_size(way):
    settings = {"dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},), "passes": None, "target": "portable"}
    result = assert_fires(BATCH, Mixture(way, "cat"), (torch.randn(16, 12),), times=3, **settings)
    assert_few_calls(result.module)
    assert not ops(result.module)["sym_size"]


def test_a_mixture_at_batch_one():
    result = assert_fires(BATCH, Mixture(), (torch.randn(1, 12),), times=3, passes=None, target="portable")
    assert_few_calls(result.module)


@pytest.mark.parametrize(
    "between", [nn.GELU, nn.PReLU, partial(nn.LayerNorm, 16)], ids=["gelu", "prelu", "norm"]
)
def test_what_stands_between_the_layers_is_batched_too(between):
    model = randomized(Mixture(between=between))
    result = assert_fires(BATCH, model, (torch.randn(4, 12),), times=3, passes=None, target="portable")
    assert_few_calls(result.module)


def test_an_unfrozen_mixture_keeps_its_gradients():
    model, x = Mixture(("cat 1", "bmm"), "cat"), torch.randn(4, 12)
    module = PassRunner(freeze=False).run(model, (x,)).module
    gradients = [torch.autograd.grad(each(x).sum(), list(model.parameters())) for each in (model, module)]
    torch.testing.assert_close(*gradients)
