import pytest
import torch
from helpers import Fn, ops, weight

from fxfusion.testing import assert_fires, assert_refused

DROP = "builtin.DropBroadcast"


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda self, x, w: torch.bmm(x, w.repeat(x.shape[0], 1, 1)), torch.float32),
        (lambda self, x, w: w[None].tile(x.shape[0], 1, 1) @ x, torch.float64),
        (lambda self, x, w: x @ w.expand(x.shape[0], -1, -1), torch.bfloat16),
        (lambda self, x, w: x * w[:, :1].repeat(1, 4), torch.float16),
    ],
)
def test_a_product_broadcasts_by_itself(function, dtype):
    examples = torch.randn(4, 4, 4, dtype=dtype), torch.randn(4, 4, dtype=dtype)
    dynamic = {0: torch.export.Dim.DYNAMIC}, None
    result = assert_fires(DROP, Fn(function), examples, dynamic_shapes=dynamic, gradients=True)
    assert not {"repeat", "tile", "expand"} & set(ops(result.module))


def test_a_repeated_constant_ends_as_a_linear():
    model = Fn(lambda self, x: x @ self.w.repeat(4, 1, 1), w=weight(4, 4))
    result = assert_fires(DROP, model, (torch.randn(4, 4, 4),), passes=None, target="portable")
    assert ops(result.module) == {"linear": 1}


def test_a_batch_of_weights_that_differ_in_the_middle_stays():
    w = torch.randn(4, 4)
    model = Fn(lambda self, x: x @ self.w, w=torch.stack([w, -w, w]))
    assert_fires(DROP, model, (torch.randn(3, 4, 4),), times=0)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda self, x: x @ x[:2].repeat(2, 1, 1), "longer than 1"),
        (lambda self, x: x @ x[:, :1].expand(4, 4, 4), "rows or columns"),
        (lambda self, x: x[0] @ x[1].repeat(4, 1, 1), "lacks the repeated axes"),
        (lambda self, x: x * x[0, 0, 0].double().expand(4), "dtype .* would change"),
    ],
)
def test_a_repeat_that_broadcasting_would_not_make_is_refused(function, reason):
    assert_refused(DROP, Fn(function), (torch.randn(4, 4, 4),), reason)


@pytest.mark.parametrize("between", [lambda y: y, torch.Tensor.contiguous])
@pytest.mark.parametrize("writes_copies", [False, True])
def test_a_write_between_the_repeat_and_the_product_is_not_lost(between, writes_copies):
    def forward(self, x):
        row = x[:1].sin()
        copies = between(row.repeat(4, 1))
        (copies if writes_copies else row)[0].zero_()
        return copies * x

    assert_fires(DROP, Fn(forward), (torch.randn(4, 4),), times=0)
