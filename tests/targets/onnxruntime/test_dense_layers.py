import pytest
import torch
from helpers import Fn, ops, weight
from torch import nn, randn

from fxfusion.benchmarking.models import mmoe
from fxfusion.testing import assert_fires, assert_refused

pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="the pass is for x86"
)
PASS = "builtin.LinearsAsConvs"


def block(hidden=1024):
    return nn.Sequential(
        nn.Linear(16, hidden), nn.GELU(), nn.Linear(hidden, 32, bias=False), nn.ReLU6()
    ).eval()


@pytest.mark.parametrize("shape", [(16,), (1, 16), (2, 3, 16)], ids=str)
def test_a_feed_forward_block_changes_its_layout_once_each_way(shape):
    counts = ops(assert_fires(PASS, block(), randn(shape)).module)
    assert (counts["conv2d"], counts["permute"], counts["linear"]) == (2, 2, 0)


def test_a_lone_linear_on_wide_rows():
    assert_fires(PASS, nn.Linear(2048, 16).eval(), randn(2048, 3).T)


@pytest.mark.parametrize("bias", [(3, 1, 32), (32,), (1,)], ids=str)
def test_batched_linears_are_grouped_convs(bias):
    model = Fn(
        lambda m, x: torch.baddbmm(m.b, x, m.w).tanh() @ m.v,
        w=weight(3, 16, 32),
        b=weight(*bias),
        v=weight(3, 32, 16),
    )
    assert ops(assert_fires(PASS, model, randn(3, 5, 16)).module)["conv2d"] == 2


def test_a_bias_for_each_row_stays_outside():
    model = Fn(
        lambda m, x: torch.baddbmm(m.b, x, m.w).tanh() @ m.v,
        w=weight(3, 16, 32),
        b=weight(5, 32),
        v=weight(3, 32, 16),
    )
    assert_refused(PASS, model, randn(3, 5, 16), "no faster")


def test_a_reshape_that_mixes_rows_ends_the_chain():
    model = Fn(
        lambda m, x: m.a(x).view(2, 4, 16).transpose(0, 1) @ m.w, a=nn.Linear(16, 32), w=weight(4, 16, 16)
    )
    assert_refused(PASS, model, randn(4, 16), "no faster")


def test_narrow_layers_stay():
    assert_refused(PASS, block(512), randn(4, 16), "no faster")


def test_a_shared_weight_is_not_copied():
    model = Fn(lambda m, x: m.a(x) + m.a.weight[:, 0], a=nn.Linear(1024, 16))
    assert_refused(PASS, model, randn(4, 1024), "shared")


@pytest.mark.parametrize("example", [mmoe, lambda: (block(), (randn(3, 5, 16),))], ids=["experts", "block"])
def test_in_onnx_runtime_with_a_dynamic_batch(example):
    pytest.importorskip("onnxruntime")
    dims = ({0: torch.export.Dim("n")},)
    result = assert_fires(PASS, *example(), dynamic_shapes=dims, passes=None, target="onnxruntime")
    assert result.report["engine.onnxruntime"].effect_times == 1


def test_an_expert_that_may_get_no_rows_stays():
    model = Fn(lambda m, x: m.expert(x[x[:, 0] > 0]), expert=block())
    module = assert_refused(PASS, model, randn(6, 16), "may be empty").module
    assert module(-torch.ones(6, 16)).shape == (0, 32)


def test_any_function_of_each_element_stays_inside_the_chain():
    model = Fn(lambda m, x: m.b(1 - 2 * m.a(x).exp()) > 0, a=nn.Linear(16, 1040), b=nn.Linear(1040, 16))
    assert ops(assert_fires(PASS, model, randn(3, 16)).module)["permute"] == 2


def test_a_chain_is_judged_whole():
    model = nn.Sequential(*block(1040), nn.Linear(32, 16)).eval()
    assert_refused(PASS, model, randn(3, 16), "no faster")
