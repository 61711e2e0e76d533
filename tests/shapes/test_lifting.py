"""What is lifted from primes holds at every size, and what holds only for some sizes is not lifted."""

import itertools

import pytest
import torch

from fxfusion.ir.literals import map_leaves
from fxfusion.shapes.inference import ShapeInference
from fxfusion.shapes.lifting import lifted

aten = torch.ops.aten


def tensors(n, m, make):
    """``make`` takes a shape, strides and a dtype."""
    return {
        "x": make([n, m, 6], [6 * m, 6, 1], torch.float32),
        "turned": make([n, m, 6], [6, 6 * n, 1], torch.float32),
        "cut": make([n, m, 4], [6 * m, 6, 1], torch.float32),
        "longer": make([n, m + 3, 6], [6 * (m + 3), 6, 1], torch.float32),
        "square": make([n, n, 6], [6 * n, 6, 1], torch.float32),
        "row": make([m, 1], [1, 1], torch.float64),
        "heads": make([n, 2, m, 4], [8 * m, 4, 8, 1], torch.float64),
        "ids": make([n, m], [m, 1], torch.int64),
        "weight": make([101, 6], [6, 1], torch.float32),
        "n": n,
        "m": m,
    }


def symbolic(n=3, m=5):
    shapes = ShapeInference()
    sizes = shapes.symbols.declare("n", n), shapes.symbols.declare("m", m)
    return shapes, sizes, tensors(*sizes, lambda *layout: shapes.empty(*layout, "cpu"))


def real(n, m):
    return tensors(
        n, m, lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype).zero_()
    )


def called(call, given):
    return call(*(given[name] for name in call.__code__.co_varnames))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, row: (aten.mul.Tensor, x, row),
        lambda turned, x: (aten.add.Tensor, turned, x),
        lambda cut: (aten.neg.default, cut),
        lambda longer, m: (aten.le.Scalar, longer, m),
        lambda x, n, m: (aten.view.default, x, [n * m, 2, -1]),
        lambda longer: (aten.reshape.default, longer, [-1, 3]),
        lambda turned: (aten.reshape.default, turned, [-1, 6]),
        lambda cut: (aten.flatten.using_ints, cut, 0, 1),
        lambda cut: (aten.flatten.using_ints, cut, 1, 2),
        lambda row, n, m: (aten.expand.default, row, [n, m, n + m]),
        lambda x: (aten.select.int, x, 2, -2),
        lambda turned: (aten.slice.Tensor, turned, 2, 1, 9, 2),
        lambda x, cut: (aten.cat.default, [x, cut], -1),
        lambda x, turned: (aten.stack.default, [x, turned], 1),
        lambda longer, weight: (aten.linear.default, longer, weight),
        lambda weight, ids: (aten.embedding.default, weight, ids),
        lambda turned: (aten.mean.dim, turned, [1], True),
        lambda x: (aten.to.dtype, x, torch.float32),
        lambda heads, row: (aten.scaled_dot_product_attention.default, heads, heads, heads, row),
        lambda turned: (aten.to.device, turned, torch.device("cpu"), torch.int32),
    ],
)
def test_it_is_what_eager_gives_at_other_sizes(call):
    shapes, sizes, given = symbolic()
    guards = [*shapes.symbols.env.guards]
    op, *args = called(call, given)
    found = lifted(op, args, {})
    assert found and shapes.symbols.env.guards == guards
    for values in itertools.product((2, 7, 101), (2, 4, 103)):
        _, *args = called(call, real(*values))
        result, first = op(*args), args[0][0] if isinstance(args[0], list) else args[0]
        is_view = result.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        at = {size.node.expr: value for size, value in zip(sizes, values)}
        assert map_leaves(
            [*found], lambda x, at=at: x.node.expr.xreplace(at) if isinstance(x, torch.SymInt) else x
        ) == [
            [*result.shape],
            [*result.stride()],
            result.dtype,
            result.device,
            result.storage_offset() if is_view else None,
            result is first,
        ]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, square: (aten.add.Tensor, x, square),
        lambda x: (aten.reshape.default, x, [-1, 4]),
        lambda x: (aten.view.default, x, [4, 4, 6]),
        lambda x: (aten.slice.Tensor, x, 1, 0, 3),
        lambda x, m: (aten.slice.Tensor, x, 2, 0, m),
        lambda x: (aten.select.int, x, 0, 3),
        lambda x: (aten.cat.default, [x, x], 1),
        lambda x: (aten.squeeze.default, x),
        lambda row, m: (aten.expand.default, row, [m, m - 2]),
        lambda x: (aten.to.device, x, torch.device("meta"), torch.float32),
        lambda weight: (aten.neg.default, weight),
    ],
)
def test_what_holds_only_for_the_example_is_left_to_torch(call):
    op, *args = called(call, real(4, 4))
    op(*args)
    _, *args = called(call, symbolic(4, 4)[2])
    assert lifted(op, args, {}) is None


def test_a_view_of_related_sizes_is_not_taken_for_a_copy():
    shapes, (n, m), _ = symbolic(4, 6)
    x = shapes.empty([n, m // 2, 2], [m, 2, 1], torch.float32, "cpu")
    assert lifted(aten.flatten.using_ints, (x, 0, 2), {}) is None
