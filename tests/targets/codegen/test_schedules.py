"""What shares a step with a conv, which layout each layer gets, and what is written in place."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops
from targets.codegen.together import Together, case, jobs_of, regions_of, steps_of
from torch import nn

import fxfusion
from fxfusion.support.comparison import difference

READERS = {
    "pointwise": lambda y: F.mish(y) * y,
    "softmax over channels": lambda y: y.softmax(1),
    "minimum over channels": lambda y: y.amin(1).tanh(),
    "a norm": lambda y: F.group_norm(y.relu(), 2),
    "a norm of lines": lambda y: F.layer_norm(y, y.shape[-1:]),
    "a pool": lambda y: getattr(F, f"max_pool{y.ndim - 2}d")(y.sigmoid(), 2).exp(),
    "a mean": lambda y: y.relu().mean([*range(2, y.ndim)]),
    "a cat": lambda y: torch.cat([y.relu(), y.sin()], 1),
}
CONVS = {
    "image": lambda: (nn.Conv2d(3, 6, 3), [8, 3, 32, 32]),
    "volume": lambda: (nn.Conv3d(2, 6, 3), [8, 2, 6, 16, 20]),
    "transposed": lambda: (nn.ConvTranspose2d(3, 6, 3, 2, 1, 1), [8, 3, 16, 15]),
}


@pytest.mark.parametrize("conv", CONVS)
@pytest.mark.parametrize("reader", READERS)
def test_a_conv_and_its_readers_are_one_step_that_stores_only_the_result(conv, reader):
    layer, shape = CONVS[conv]()
    built = Together(
        {"model": case(lambda m, x: READERS[reader](m.conv(x)), shape, conv=layer)}, off=["builtin.Winograd"]
    )
    means = ["loop"] * (reader == "a mean")  # which are divided by their count in a step of their own
    assert [name for name, _ in steps_of(built.module)] == ["planar", *means]
    (region,) = regions_of(built.module)
    assert region.plan_for(built.example[0]).workspace_bytes <= 1024 * len(means)
    built.assert_agrees()


def random_readers(seed, dynamic):
    """Some read across the shares of a step, and so must not join it."""
    choices, rank = random.Random(seed), seed % 3 + 1
    kind = getattr(nn, f"Conv{choices.choice(['', 'Transpose'])}{rank}d")
    conv = kind(
        choices.randint(1, 4), choices.choice([2, 6, 10]), 3, choices.randint(1, 2), choices.randint(0, 1)
    )
    max_pool, avg_pool = (getattr(F, f"{name}_pool{rank}d") for name in ("max", "avg"))
    axis, shift = choices.randrange(rank + 2), choices.randint(1, 3)
    steps = [
        *(READERS[name] for name in ("pointwise", "softmax over channels", "a norm", "a cat")),
        lambda y: max_pool(y, 2, ceil_mode=shift > 1),
        lambda y: avg_pool(y, 3, shift, 1) if min(y.shape[2:]) > 2 else y,
        lambda y: y.flip(axis) + y,
        lambda y: y.roll(shift, axis) * y,
        lambda y: y - y.amax(axis, True),
        lambda y: y + y.narrow(axis, 0, 1),
        lambda y: y.cumsum(axis),
        lambda y: F.pad(y, [0, 0] * (y.ndim - 1 - axis) + [1, 0]) if axis != 1 else y,
    ]
    chosen = choices.sample(steps, 3)
    sizes = [choices.choice([12, 13, 16, 18]) for _ in range(rank)]
    shape = ["n" if dynamic else choices.choice([1, 4, 8]), conv.in_channels, *sizes]
    return case(lambda m, x: chosen[2](chosen[1](chosen[0](m.conv(x)))), shape, conv=conv)


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_random_readers_of_a_conv_agree_with_eager(first):
    dynamic = first >= 80
    cases = {seed: random_readers(seed, dynamic) for seed in range(first, first + 20)}
    built = Together(cases, {"n": 4} if dynamic else None)
    assert built.left_to_torch == []
    built.assert_agrees()
    if dynamic:
        built.assert_agrees({"n": 7})


@pytest.mark.parametrize(
    ("layers", "jobs"),
    [
        (lambda: [nn.Conv2d(3, 64, 3), nn.ReLU()], ["planar"]),
        (lambda: [nn.Conv2d(3, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, groups=64)], ["sliding"]),
        (lambda: [nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 5)], ["product", "product"]),
        (lambda: [nn.Conv2d(3, 3, 3), nn.ReLU(), nn.Conv2d(3, 256, 1), nn.ReLU(), nn.Conv2d(256, 64, 1)],
         ["planar", "product", "product"]),
        (lambda: [nn.Conv2d(3, 64, 2, 2), Fn(lambda m, x: x.flatten(2).transpose(1, 2).relu())], ["product"]),
    ],
)  # fmt: skip
def test_each_conv_gets_the_layout_that_its_readers_want(layers, jobs):
    assert jobs_of(fxfusion.optimize(nn.Sequential(*layers()).eval(), torch.randn(1, 3, 24, 24))) == jobs


def branches(m, x):
    return m.last(torch.cat([m.a(x).relu(), F.silu(m.b(x)), F.max_pool2d(x, 3, 1, 1)], 1))


def test_kernels_write_the_pieces_of_a_cat_in_place():
    parts = {"a": nn.Conv2d(8, 21, 1), "b": nn.Conv2d(8, 19, 3, padding=1), "last": nn.Conv2d(48, 5, 1)}
    built = Together({"block": case(branches, [2, 8, 7, 9], **parts)}, planar=False)
    assert not any("cat" in calls for _, calls in steps_of(built.module))
    built.assert_agrees()


def test_a_cat_whose_pieces_others_read_or_that_has_very_many_agrees():
    def shared(m, x):
        y, z = m.a(x), m.b(x.sin()).relu()
        return torch.cat([y, x, z, y[:, :3]], 1).tanh(), torch.cat([z.flip(0), z, z], -1), y + 1

    def partly(m, x):
        return torch.cat([x, x.cos(), m.a(x).relu(), x.exp(), m.b(x.sin()), -x], -1).softmax(-1)

    linears = {"a": nn.Linear(4, 33), "b": nn.Linear(4, 20)}
    cases = {
        "shared": case(shared, ["n", 4], **linears),
        "partly": case(partly, [2, "n", 4], **linears),
        "many": case(lambda m, x: torch.cat([x + n for n in range(150)], 1).sin(), ["n", 3]),
        "stacked": case(lambda m, x: torch.stack([x * n for n in range(70)], 1), ["n", 3]),
    }
    built = Together(cases, {"n": 5})
    built.assert_agrees()
    built.assert_agrees({"n": 12})


def test_transposed_copies_and_long_rows_agree():
    cases = {
        "squares": case(lambda m, x: m.layer(x.mT), [2, 150, 131], layer=nn.Linear(150, 2)),
        "five axes": case(
            lambda m, x: m.layer(x.permute(2, 0, 4, 1, 3)), [2, 3, 2, 13, 17], layer=nn.Linear(13, 2)
        ),
        "a slice": case(
            lambda m, x: m.layer(x[1:, ::2, 3:].movedim(-1, 0)), [4, 26, 20], layer=nn.Linear(13, 2)
        ),
        "long rows": case(lambda m, x: (x.softmax(1), x.amin(1), x.var(1), (x > 3).any(1)), [3, 128 * 130]),
    }
    built = Together(cases)
    assert [name for name, _ in steps_of(built.module)].count("transposition") == 3
    built.assert_agrees()


def test_windows_of_a_padded_image_take_few_loops():
    def forward(m, x):
        windows = F.pad(x, [4, 3, 4, 3]).view(2, 3, 3, 7, 3, 7).permute(0, 2, 4, 1, 3, 5)
        return windows.reshape(18, 3, 7, 7).transpose(2, 3).sin(), F.pad(x.sin(), [4, 3]).view(2, 3, 14, 3, 7)

    built = Together({"windows": case(forward, [2, 3, 14, 14])})
    assert regions_of(built.module)[0].code.source.count("for (") < 100
    built.assert_agrees()


def assembled(m, x):
    y = torch.zeros(x.shape[0], 10)
    row = y[1]
    y[:, 2:5] = x[:, :3].sin()
    before = y.sum(0)
    y[1] += x[0]
    y[:, 1::3] = x[:, :3] > 0
    y[-1, 3] = 5
    y[0, :2].zero_()
    y[:, 8:].mul_(y[:, :2])
    return y * 2, before, row.exp()


@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_into_slices_of_an_own_buffer_are_compiled(dynamic):
    built = Together({"model": case(assembled, ["n" if dynamic else 4, 10])}, {"n": 4} if dynamic else None)
    assert built.report.left_in_torch == {}
    built.assert_agrees({"n": 7} if dynamic else None)


def through_a_reshape(m, x):
    flat = (y := x + 1).view(-1)
    y[0] = 2
    return flat * 3


def into_the_input(m, x):
    x[0] = x[1].sin()
    return x + 1


@pytest.mark.parametrize("forward", [through_a_reshape, into_the_input])
def test_a_write_that_something_else_can_see_stays_a_write(forward):
    x = torch.randn(3, 4)
    module, (own, other) = fxfusion.optimize(Fn(forward), x.clone()), (x.clone(), x.clone())
    assert ops(module)["copy"] + ops(module)["fill"] == 1
    assert difference((forward(None, own), own), (module(other), other)) is None
