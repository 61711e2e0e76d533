"""The default pipeline on custom ops that their author has put in a family."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from torch import Tensor, nn

import fxfusion
from fxfusion import ConfigError, ops
from fxfusion.ir.traits import Family
from fxfusion.testing import assert_fires, assert_refused

runs = Counter()


def custom(function):
    op = torch.library.custom_op(f"declared::{function.__name__}", function, mutates_args=())
    op.register_fake(function)
    return op


@custom
def squash(x: Tensor, limit: float) -> Tensor:
    return x / (limit + x.abs())


@custom
def blend(weight: float, a: Tensor, b: Tensor) -> Tensor:
    return a * weight + b.sin()


@custom
def mean_of(a: Tensor, b: Tensor) -> Tensor:
    return (a + b) / 2


@custom
def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    return F.conv2d(input, weight, bias, stride, padding, dilation, groups).contiguous()


@custom
def deconv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    output_padding: list[int],
    groups: int,
    dilation: list[int],
) -> Tensor:
    return F.conv_transpose2d(
        input, weight, bias, stride, padding, output_padding, groups, dilation
    ).contiguous()


@custom
def rows(input: Tensor, width: int) -> Tensor:
    return input.reshape(-1, width).clone()


@custom
def swap(input: Tensor) -> Tensor:
    return input.transpose(-1, -2).clone(memory_format=torch.contiguous_format)


@custom
def copies(input: Tensor, count: int) -> Tensor:
    return input.repeat(count, 1, 1, 1)


@custom
def halves(input: Tensor, dim: int) -> list[Tensor]:
    return [half.clone(memory_format=torch.contiguous_format) for half in input.chunk(2, dim)]


@custom
def total(input: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    return input.sum(dim, keepdim)


@custom
def drop(input: Tensor, p: float, train: bool) -> Tensor:
    return F.dropout(input, p, train).clone()


@custom
def pool(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 2).contiguous()


@custom
def mirror(x: Tensor) -> Tensor:
    return x.flip(-1)


@custom
def running(x: Tensor) -> Tensor:
    return x.cumsum(-1)


@custom
def blank(x: Tensor) -> Tensor:
    return torch.ones_like(x)


@torch.library.custom_op("declared::counted", mutates_args=())
def counted(x: Tensor) -> Tensor:
    runs["counted"] += 1
    return x.cos()


@torch.library.custom_op("declared::double_", mutates_args=["x"])
def double_(x: Tensor) -> None:
    x.mul_(2)


counted.register_fake(torch.empty_like)


@pytest.fixture(autouse=True)
def undo_declarations(monkeypatch):
    for family in vars(ops).values():
        if isinstance(family, Family):
            monkeypatch.setattr(family, "_names", dict(family._names))


class Around(nn.Module):
    """Puts a step among everything that the built-in passes look for."""

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(3))
        self.linears = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.kernels = nn.ParameterList(torch.randn(4, 4, 3, 3) for _ in range(3))
        self.norm = nn.BatchNorm2d(4)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        def step(y, which=0):
            return self.step(y, self.kernels[which])

        def normed(y):
            return self.norm(y) if y.ndim == 4 and y.shape[1] == 4 else y + 1

        return (
            normed(step(F.pad(x, (1, 1, 1, 1)))).relu(),
            normed(step(self.convs[0](x * 2)) * 3),
            step(self.norm(x) + 0) * 0.5,
            *(step(layer(x)) for layer in self.convs),
            *(step(x, which).relu() for which in range(3)),
            torch.stack([step(layer(x)) for layer in self.linears]),
            torch.cat([step(piece.tanh()) for piece in x.chunk(2)]),
            torch.stack(
                [step(piece, which) for which, piece in enumerate(torch.cat([x, -x], 1).chunk(2, 1))]
            ),
            step(self.linears[0](x.exp()))[:1],
            step(step(x.mT).reshape(-1, 4, 2, 2).transpose(1, 0).transpose(0, 1)).mT.flatten(),
            step(self.kernels[1][:, :, :2, :2]).sum() + x,
        )


def with_unused_half(x, w):
    return halves(x, -1)[1].repeat(1, 1, 1, 2)


def doubled(x, w):
    double_(y := x.clone())
    return y


MEMBERS = [
    ("ACTIVATION", squash, lambda x, w: squash(x, 2.0)),
    ("ACTIVATION", double_, doubled),
    ("POINTWISE", blend, lambda x, w: blend(0.5, x, w[:, :1, 0, :1])),
    ("COMMUTATIVE", mean_of, lambda x, w: mean_of(x, x.sin())),
    ("CONV", conv, lambda x, w: conv(x, w, None, [1, 1], [1, 1], [1, 1], 1)),
    ("CONV", conv, lambda x, w: conv(x, w, w[:, 0, 0, 0], [1], [1], [1], 1)),
    ("CONV_TRANSPOSE", deconv, lambda x, w: deconv(x, w, None, [1, 1], [1, 1], [0, 0], 1, [1, 1])),
    ("RESHAPE", rows, lambda x, w: rows(x, x.shape[-1])),
    ("TRANSPOSE", swap, lambda x, w: swap(x)),
    ("SPLIT", halves, lambda x, w: torch.cat(halves(x, 1), 2).reshape(x.shape)),
    ("SPLIT", halves, with_unused_half),
    ("REPEAT", copies, lambda x, w: copies(x, 1) * copies(x[:1], len(x))),
    ("REDUCTION", total, lambda x, w: x - total(x, [-1], True)),
    ("DROPOUT", drop, lambda x, w: drop(x, 0.5, False)),
    ("DROPOUT", drop, lambda x, w: drop(x, 1.0, True) + x),
    ("POOL", pool, lambda x, w: pool(x)),
    ("REARRANGE", mirror, lambda x, w: mirror(x)),
    ("WEIGHTED_SUM", running, lambda x, w: running(x)),
    ("READS_NO_ELEMENT", blank, lambda x, w: blank(x) + x),
]


@pytest.mark.parametrize("target", ["portable", "native"])
@pytest.mark.parametrize(("family", "op", "step"), MEMBERS, ids=[family for family, *_ in MEMBERS])
def test_the_default_pipeline_keeps_the_answer(family, op, step, target):
    ops.declare(op, getattr(ops, family))
    torch.manual_seed(0)
    model, x = Around(step).eval(), torch.randn(2, 4, 4, 4)
    fast = fxfusion.optimize(model, x, target=target)
    with torch.no_grad():
        torch.testing.assert_close(fast(-x), model(-x), atol=1e-4, rtol=1e-4)


def test_a_per_channel_scale_stays_behind_a_transpose_whose_order_is_not_known():
    ops.declare(swap, ops.TRANSPOSE)
    model = Fn(lambda self, x: swap(self.layer(x)) * self.s, layer=nn.Linear(4, 4), s=torch.randn(4, 1))
    assert_refused("builtin.FoldScale", model, (torch.randn(4, 4),), "does not keep the axis")


def test_a_built_in_pattern_learns_of_an_op_that_is_declared_after_its_first_run():
    model, x = Fn(lambda self, x: rows(x.flatten(), 4).sin()), torch.randn(2, 4)
    assert_fires("builtin.MergeReshapes", model, (x,), times=0)
    ops.declare(rows, ops.RESHAPE)
    assert_fires("builtin.MergeReshapes", model, (x,))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3))

    def forward(self, x):
        counted(x.neg())
        return counted(x) * counted(x) + counted(self.weight)


@pytest.mark.parametrize(
    ("families", "calls"),
    [
        ([ops.ANY_LAYOUT], 4),
        ([ops.ACTIVATION], 1),
        ([ops.POINTWISE], 1),
        ([ops.POINTWISE, ops.NOT_AT_BUILD_TIME], 2),
    ],
)
def test_a_pointwise_op_is_pure(families, calls):
    ops.declare(counted, *families)
    model, x = Counting().eval(), torch.randn(3)
    runs.clear()
    fast = fxfusion.optimize(model, x, target="portable")
    assert ops.NOT_AT_BUILD_TIME not in families or not runs
    runs.clear()
    result = fast(x)
    assert runs["counted"] == calls
    torch.testing.assert_close(result, model(x))


@pytest.mark.parametrize(
    ("op", "family", "lack"),
    [
        (mean_of, ops.ACTIVATION, "take one tensor"),
        (halves, ops.POINTWISE, "return one tensor"),
        (mirror, ops.COMMUTATIVE, "take two operands"),
        (deconv, ops.CONV, r"take just \(input: Tensor, weight"),
        (conv, ops.CONV_TRANSPOSE, "output_padding"),
        (mirror, ops.RESHAPE, "named input"),
        (halves, ops.TRANSPOSE, "return one tensor"),
        (swap, ops.SPLIT, "an argument named dim"),
        (total, ops.SPLIT, "return several tensors"),
        (halves, ops.REDUCTION, "an argument named keepdim"),
        (squash, ops.DROPOUT, "train: bool"),
    ],
)
def test_an_op_that_does_not_fit_a_family_joins_none(op, family, lack):
    with pytest.raises(ConfigError, match=f"An op in {family} must .*{lack}"):
        ops.declare(op, ops.KEEPS_NAN, family)
    assert not any(name.startswith("declared::") for name in family | ops.KEEPS_NAN)
