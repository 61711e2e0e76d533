import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, weight
from torch import nn

from fxfusion import REG_DECOMPOSE_PASS, DecomposePass, PassRunner
from fxfusion.testing import assert_fires, assert_refused

LINEARS, CONVS = "builtin.MergeLinears", "builtin.MergeConvs"
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def heads(*layers):
    return Fn(lambda self, x: [layer(x) for layer in self.layers], layers=nn.ModuleList(layers))


@pytest.mark.parametrize("dtype", DTYPES)
def test_linears_of_any_width_with_and_without_bias_merge(dtype):
    model = heads(nn.Linear(6, 6), nn.Linear(6, 3, bias=False), nn.Linear(6, 6), nn.Linear(6, 1)).to(dtype)
    result = assert_fires(LINEARS, model, (torch.randn(6, 6, 6, dtype=dtype),))
    assert ops(result.module)["linear"] == 1


def test_batch_and_length_may_be_dynamic():
    dynamic = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    model = heads(nn.Linear(4, 4), nn.Linear(4, 4))
    assert_fires(LINEARS, model, (torch.randn(3, 5, 4),), dynamic_shapes=dynamic)


def test_every_spelling_of_a_dense_layer_merges():
    def forward(self, x):
        return x @ self.a, torch.addmm(self.bias, x, self.b), x @ self.c.T + self.shift, self.layer(x)

    weights = {name: weight(5, 5) for name in "abc"}
    model = Fn(forward, **weights, bias=weight(5), shift=weight(1, 5), layer=nn.Linear(5, 2))
    result = assert_fires(LINEARS, model, (torch.randn(5, 5),), passes=None, target="portable")
    assert [ops(result.module)[op] for op in ("linear", "matmul", "addmm")] == [1, 0, 0]


def test_unfrozen_weights_stay_apart_and_keep_their_gradients():
    model = heads(nn.Linear(4, 4), nn.Linear(4, 4))
    assert_refused(LINEARS, model, (torch.randn(3, 4),), "not frozen", gradients=True)


@pytest.mark.parametrize("reuse", [lambda y, w: F.linear(y, w), lambda y, w: y @ w])
def test_a_tied_weight_is_not_stored_twice_and_blocks_no_other(reuse):
    def forward(self, x):
        return self.q(x), reuse(self.k(x).relu(), self.k.weight), self.v(x)

    model = Fn(forward, **{name: nn.Linear(4, 4) for name in "qkv"})
    result = assert_fires(LINEARS, model, (torch.randn(3, 4),), passes=None, target="portable")
    assert ops(result.module)["linear"] == 3
    assert "used elsewhere" in result.report[LINEARS].rejections[0].reason


def test_a_weight_computed_from_a_sibling_blocks_no_other():
    def forward(self, x):
        q = self.q(x)
        return F.linear(x, q.tanh()), self.v(x)

    result = assert_fires(LINEARS, Fn(forward, q=nn.Linear(4, 4), v=nn.Linear(4, 4)), (torch.randn(4, 4),))
    assert ops(result.module)["linear"] == 2


def test_siblings_merge_on_each_side_of_a_mutation():
    def forward(self, x):
        y = x.exp()
        before = self.a(y), self.b(y)
        y[0].mul_(2)
        return *before, self.c(y), self.d(y)

    model = Fn(forward, **{name: nn.Linear(4, 4) for name in "abcd"})
    assert_fires(LINEARS, model, (torch.randn(4, 4),), times=2)


def test_a_result_that_is_written_keeps_its_own_memory():
    def forward(self, x):
        a, b = self.a(x), self.b(x)
        a.view(-1)[::2].zero_()
        return a, b

    assert_fires(LINEARS, Fn(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), (torch.randn(4, 4),))


def test_results_reach_the_caller_contiguous_and_apart():
    result = assert_fires(LINEARS, heads(nn.Linear(4, 4), nn.Linear(4, 4)), (torch.randn(3, 4),))
    a, b = result.module(torch.randn(3, 4))
    assert a.is_contiguous() and b.is_contiguous()
    assert a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr()


def test_what_a_user_split_stays_split_and_blocks_no_other():
    @REG_DECOMPOSE_PASS(["linear"])
    class Halve(DecomposePass):
        def meet_requirements(self, node):
            return node.shape[-1] == 8

        def replacement(self, node):
            halves = zip(node["weight"].constant.chunk(2), node["bias"].constant.chunk(2))
            return torch.cat([F.linear(node["input"], w, b) for w, b in halves], -1)

    model, x = heads(nn.Linear(4, 3), nn.Linear(4, 8), nn.Linear(4, 5)), torch.randn(3, 4)
    result = PassRunner(target="portable").run(model, (x,))
    assert ops(result.module)["linear"] == 3
    torch.testing.assert_close(result.module(x), model(x))


def test_equal_activations_become_neighbours_and_one_call():
    def forward(self, x):
        return self.a(x).relu(), self.b(x).tanh(), self.c(x).relu()

    model = Fn(forward, a=nn.Linear(4, 3), b=nn.Linear(4, 3), c=nn.Linear(4, 5))
    result = assert_fires([LINEARS, "builtin.BatchPieces"], model, (torch.randn(3, 4),))
    assert ops(result.module)["relu"] == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("conv", "shape"), [(nn.Conv1d, (4, 4)), (nn.Conv2d, (4, 4, 4, 4))])
def test_convs_merge_batched_or_not(conv, shape, dtype):
    model = heads(conv(4, 4, 3, padding=1), conv(4, 2, 3, padding=1, bias=False)).to(dtype)
    assert_fires(CONVS, model, (torch.randn(shape, dtype=dtype),))


def test_the_activation_directly_follows_the_merged_conv():
    model = heads(*(nn.Sequential(nn.Conv2d(3, width, 1), nn.SiLU()) for width in (4, 6, 4)))
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    result = assert_fires(
        [CONVS, "builtin.BatchPieces"], model, (torch.randn(2, 3, 5, 5),), dynamic_shapes=dynamic
    )
    assert list(ops(result.module))[:3] == ["conv2d", "silu", "split"]
    assert ops(result.module)["silu"] == 1


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"kernel_size": 1}, "kernel size"),
        ({"stride": 2}, "stride"),
        ({"padding": 0}, "padding"),
        ({"dilation": 2}, "dilation"),
        ({"groups": 2}, "grouped"),
    ],
)
def test_convs_of_another_geometry_are_refused(other, reason):
    usual = {"kernel_size": 3, "padding": 1}
    model = heads(nn.Conv2d(4, 4, **usual), nn.Conv2d(4, 4, **usual | other))
    assert_refused(CONVS, model, (torch.randn(1, 4, 6, 6),), reason)


def test_large_convs_with_different_activations_stay_apart():
    model = heads(nn.Sequential(nn.Conv2d(2, 32, 1), nn.ReLU()), nn.Conv2d(2, 32, 1))
    assert_refused(CONVS, model, (torch.randn(1, 2, 64, 64),), "activation")
    assert_fires(CONVS, model, (torch.randn(1, 2, 8, 8),))
