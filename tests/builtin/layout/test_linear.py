import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, weight

from fxfusion import optimize
from fxfusion.testing import assert_fires, assert_refused

TO_LINEAR, UNFLATTEN = "builtin.MatMulToLinear", "builtin.UnflattenLinear"
DYNAMIC = torch.export.Dim.DYNAMIC


def dense(function, bias=(4,), dtype=torch.float32):
    return Fn(
        lambda self, x: function(x, self.w, self.b), w=weight(4, 4, dtype=dtype), b=weight(*bias, dtype=dtype)
    )


@pytest.mark.parametrize("shape", [(4,), (4, 4), (4, 4, 4), (2, 4, 4, 4)])
@pytest.mark.parametrize("function", [lambda x, w, b: x @ w + b, lambda x, w, b: b + x @ w.T])
def test_matmul_and_add_of_any_rank_is_linear(function, shape):
    assert ops(assert_fires(TO_LINEAR, dense(function), (torch.randn(shape),)).module) == {"linear": 1}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes_and_a_bias_with_leading_axes(dtype):
    model = dense(lambda x, w, b: x @ w + b, (1, 1, 4), dtype)
    assert ops(assert_fires(TO_LINEAR, model, (torch.randn(4, 4, 4, dtype=dtype),)).module) == {"linear": 1}


def test_unfrozen_weights_keep_their_gradients():
    model, x = dense(lambda x, w, b: x @ w + b), torch.randn(3, 4, 4)
    assert_fires(TO_LINEAR, model, (x,), gradients=True, dynamic_shapes=({0: DYNAMIC},))


@pytest.mark.parametrize(
    ("function", "bias"),
    [
        (lambda x, w, b: x @ w + b, (4, 1)),
        (lambda x, w, b: x @ w + b, (4, 4)),
        (lambda x, w, b: x @ w + b, (1, 1, 1, 4)),
        (lambda x, w, b: x @ w + b.double(), (4,)),
        (lambda x, w, b: torch.add(x @ w, b, alpha=3), (4,)),
        (lambda x, w, b: ((product := x @ w) + b, product), (4,)),
    ],
)
def test_an_add_that_is_no_bias_stays(function, bias):
    calls = ops(assert_fires(TO_LINEAR, dense(function, bias), (torch.randn(4, 4, 4),)).module)
    assert (calls["linear"], calls["add"]) == (1, 1)


@pytest.mark.parametrize(
    ("options", "bias", "reason"),
    [({"alpha": 2}, (4,), "alpha"), ({"beta": 0}, (4,), "beta"), ({}, (4, 1), "each column")],
)
def test_an_addmm_that_is_no_linear_is_refused(options, bias, reason):
    model = dense(lambda x, w, b: torch.addmm(b, x, w, **options), bias)
    assert_refused(TO_LINEAR, model, (torch.randn(4, 4),), reason)


@pytest.mark.parametrize("function", [lambda self, a, b, c: a @ b + c, lambda self, a, b, c: a @ b.T + c])
def test_two_matrices_that_are_not_weights_give_addmm(function):
    examples = torch.randn(4, 4), torch.randn(4, 4), torch.randn(4)
    result = assert_fires("builtin.MatMulAdd", Fn(function), examples, passes=None, target="native")
    assert ops(result.module)["addmm"] == 1


def test_a_flattened_addmm_becomes_a_linear_next_to_its_activation():
    model = dense(lambda x, w, b: F.gelu(torch.addmm(b, x.view(-1, 4), w).view(*x.shape[:-1], 4)))
    settings = {"dynamic_shapes": ({0: DYNAMIC, 1: DYNAMIC},), "passes": None, "target": "portable"}
    result = assert_fires(UNFLATTEN, model, (torch.randn(2, 3, 4),), **settings)
    assert ops(result.module) == {"linear": 1, "gelu": 1}


@pytest.mark.parametrize(("given", "wanted"), [((4, 2, 2), (2, 2, 4)), ((2, 2, 4), (4, 2, 2))])
def test_one_reshape_stays_if_it_changes_the_last_axis(given, wanted):
    model = dense(lambda x, w, b: F.linear(x.reshape(4, 4), w, b).reshape(wanted))
    assert ops(assert_fires(UNFLATTEN, model, (torch.randn(given),)).module) == {"linear": 1, "reshape": 1}


def test_reshapes_that_both_change_the_last_axis_are_refused():
    model = dense(lambda x, w, b: F.linear(x.reshape(4, 4), w, b).reshape(2, 8))
    assert_refused(UNFLATTEN, model, (torch.randn(2, 8),), "last axis")


def test_a_transposed_constant_is_not_copied():
    model = dense(lambda x, w, b: F.linear(x @ w, w))
    module = optimize(model, (torch.randn(4, 4),), target="portable")
    assert len({buffer.untyped_storage().data_ptr() for buffer in module.buffers()}) == 1
