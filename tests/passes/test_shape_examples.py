"""The examples that rearrange convs, matmuls, concats and norms."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, randomized, weight
from torch import fx, nn
from torch.export import Dim

import fxfusion
from fxfusion.testing import assert_fires, assert_refused

BATCH = ({0: Dim("n")},)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])


@pytest.mark.parametrize(
    ("conv", "options", "shape"),
    [
        (nn.Conv1d, {"groups": 2, "stride": 2, "dtype": torch.float64}, (4, 4, 4)),
        (nn.Conv2d, {"groups": 4, "padding": "same", "dilation": 2}, (4, 4, 4, 4)),
        (nn.Conv2d, {"groups": 2, "bias": False, "dtype": torch.bfloat16}, (4, 4, 4)),
        (nn.Conv3d, {"groups": 2, "padding": 1, "dtype": torch.float16}, (4, 4, 4, 4, 4)),
    ],
)
def test_grouped_conv_is_split(conv, options, shape):
    model = conv(4, 8, 3, **options).eval()
    found = ops(
        assert_fires("SplitGroupedConv", model, (torch.randn(shape, dtype=model.weight.dtype),)).module
    )
    assert (found[conv.__name__.lower()], found["cat"]) == (options["groups"], 1)


def test_split_conv_with_a_dynamic_batch_and_gradients():
    inputs = (torch.randn(4, 4, 4, 4),)
    assert_fires(
        "SplitGroupedConv", nn.Conv2d(4, 4, 3, groups=2), inputs, dynamic_shapes=BATCH, gradients=True
    )
    assert_refused("SplitGroupedConv", nn.Conv2d(4, 4, 3), inputs, "one group")


@each_dtype
def test_matmul_is_flattened(dtype):
    model = Fn(lambda m, x: x.transpose(1, 2) @ m.w, w=weight(4, 4, dtype=dtype))
    sizes = ({0: Dim("b"), 2: Dim("m")},)
    inputs = (torch.randn(4, 4, 4, dtype=dtype),)
    result = assert_fires("FlattenBatchMatMul", model, inputs, dynamic_shapes=sizes, gradients=True)
    assert ops(result.module)["reshape"] == 2


@pytest.mark.parametrize("shapes", [((4, 4), (4, 4)), ((4, 4, 4), (4, 4, 4)), ((4, 4, 4), (4,))])
def test_other_ranks_are_not_flattened(shapes):
    assert_refused("FlattenBatchMatMul", Fn(lambda m, a, b: a @ b), tuple(map(torch.randn, shapes)), "is not")


@each_dtype
def test_relu_moves_before_concat(dtype):
    model = Fn(lambda m, x: F.relu(torch.cat([x, x.sin(), -x], -1), inplace=True))
    inputs = (torch.randn(4, 4, dtype=dtype),)
    result = assert_fires("ReluBeforeConcat", model, inputs, dynamic_shapes=BATCH, gradients=True)
    assert ops(result.module)["relu"] == 3


def test_relu_moves_without_example_inputs():
    model = fx.symbolic_trace(lambda x: torch.cat([x, -x]).relu())
    module, x = fxfusion.optimize(model, passes=["ReluBeforeConcat"]), torch.randn(4)
    assert ops(module)["relu"] == 2
    assert torch.equal(module(x), model(x))


def test_concat_with_another_user_stays():
    model = Fn(lambda m, x: (y := torch.cat([x, x])).relu() + y)
    assert_refused("ReluBeforeConcat", model, (torch.randn(4, 4),), "outside user")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int32])
def test_short_matmul_becomes_multiply_and_sum(dtype):
    inputs = (torch.randn(4, 4, 4, 4) * 5).to(dtype), (torch.randn(4, 4, 1) * 5).to(dtype)
    result = assert_fires(
        "MatMulAsMultiplySum", Fn(lambda m, a, b: a @ b), inputs, dynamic_shapes=(*BATCH, None)
    )
    assert "matmul" not in ops(result.module)


@pytest.mark.parametrize(
    ("shapes", "reason"),
    [
        (((4, 4), (4, 1)), "not batched"),
        (((4, 4, 4), (4, 4, 2)), "one column"),
        (((4, 4, 9), (4, 9, 1)), "over 8"),
    ],
)
def test_other_matmuls_stay(shapes, reason):
    assert_refused("MatMulAsMultiplySum", Fn(lambda m, a, b: a @ b), tuple(map(torch.randn, shapes)), reason)


def test_inner_size_is_an_option():
    inputs = torch.randn(4, 4, 9), torch.randn(4, 9, 1)
    model = Fn(lambda m, a, b: torch.bmm(a, b))
    assert_fires("MatMulAsMultiplySum", model, inputs, options={"max_inner_size": 9}, gradients=True)


@each_dtype
@pytest.mark.parametrize(("shape", "options"), [(4, {"eps": 0.1}), ((4, 4), {"elementwise_affine": False})])
def test_layer_norm_is_decomposed(dtype, shape, options):
    model = randomized(nn.LayerNorm(shape, **options)).to(dtype)
    inputs = (torch.randn(4, 4, 4, dtype=dtype) * 300,)
    result = assert_fires("DecomposeLayerNorm", model, inputs, dynamic_shapes=BATCH)
    assert "layer_norm" not in ops(result.module)
