import random

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from torch import nn

import fxfusion
from fxfusion.testing import assert_fires, assert_refused

CHANNELS, ROWS, PIXELS, POOL = (
    f"builtin.{name}" for name in ("SumOfChannels", "MeanOfRows", "MeanOfPixels", "PoolBeforeConv")
)
IMAGE, TOKENS = (2, 4, 9, 10), (2, 5, 4)


def after(layer, reader, shape):
    return Fn(lambda m, x: reader(m.layer(x)), layer=layer), torch.randn(shape, dtype=layer.weight.dtype)


@pytest.mark.parametrize(
    ("name", "layer", "reader", "shape"),
    [
        (CHANNELS, lambda: nn.Linear(4, 9), lambda y: y.sum(-1), TOKENS),
        (CHANNELS, lambda: nn.Linear(4, 9, bias=False), lambda y: y.mean(), TOKENS),
        (CHANNELS, lambda: nn.Conv2d(4, 6, 3, 2), lambda y: y.mean((1, 3), True), IMAGE),
        (CHANNELS, lambda: nn.ConvTranspose1d(5, 6, 3, 2), lambda y: y.sum(1), TOKENS),
        (ROWS, lambda: nn.Linear(4, 9), lambda y: y.mean(1), TOKENS),
        (ROWS, lambda: nn.Linear(4, 9), lambda y: y.sum((0, 1), True), TOKENS),
        (PIXELS, lambda: nn.Conv2d(4, 32, 1), lambda y: F.adaptive_avg_pool2d(y, 1), IMAGE),
        (PIXELS, lambda: nn.Conv2d(4, 32, (2, 3), padding="same"), lambda y: y.sum((0, 2, 3)), IMAGE),
        (PIXELS, lambda: nn.Conv2d(4, 32, 3), lambda y: y.mean((1, 2)), IMAGE[1:]),
        (POOL, lambda: nn.Conv2d(4, 8, 1), lambda y: F.avg_pool2d(y, 2, ceil_mode=True), IMAGE),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_sum_moves_in_front(name, layer, reader, shape):
    assert_fires(name, *after(layer(), reader, shape))


@pytest.mark.parametrize("seed", range(30))
def test_the_mean_of_the_pixels_of_any_conv(seed):
    choices, rank, is_transposed = random.Random(seed), seed % 3 + 1, seed % 2
    kernel, stride, padding, gap = ([choices.randint(low, 3) for _ in range(rank)] for low in (1, 1, 0, 1))
    more = {"output_padding": [choices.randrange(step) for step in stride]} if is_transposed else {}
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    layer = kind(2, 512, kernel, stride, padding, dilation=gap, groups=choices.randint(1, 2), **more)
    shape = [2, 2, *(choices.randint(10, 13) for _ in range(rank))]
    assert_fires(PIXELS, *after(layer, lambda y: y.mean([*range(2, y.ndim)]), shape))


@pytest.mark.parametrize(
    ("name", "layer", "reader", "shape", "reason"),
    [
        (CHANNELS, lambda: nn.Linear(4, 9).bfloat16(), lambda y: y.sum(-1), TOKENS, "round otherwise"),
        (
            CHANNELS,
            lambda: nn.Linear(4, 9),
            lambda y: y.sum(-1, dtype=torch.float64),
            TOKENS,
            "round otherwise",
        ),
        (CHANNELS, lambda: nn.Linear(4, 9), lambda y: y.sum(-1).isnan(), TOKENS, "could tell an infinity"),
        (
            PIXELS,
            lambda: nn.Conv2d(4, 32, 3, padding=1),
            lambda y: y.mean((2, 3)),
            (2, 4, 1, 9),
            "only padding",
        ),
    ],
)
def test_it_is_refused(name, layer, reader, shape, reason):
    assert_refused(name, *after(layer(), reader, shape), reason)


@pytest.mark.parametrize(
    ("layer", "reader"),
    [
        (lambda: nn.Conv2d(4, 32, 3, groups=2), lambda y: y.sum(1)),
        (lambda: nn.Conv2d(4, 32, 3), lambda y: y.mean(2)),
        (lambda: nn.Conv2d(4, 32, 3), lambda y: y - y.mean((2, 3), True)),
        (lambda: nn.Conv2d(4, 32, 3), lambda y: F.adaptive_avg_pool2d(y, 2)),
        (lambda: nn.Conv2d(4, 4, 3, groups=4), lambda y: y.mean((2, 3))),
        (lambda: nn.Conv2d(4, 32, 3), lambda y: F.avg_pool2d(y, 2)),
        (lambda: nn.Conv2d(4, 32, 1), lambda y: F.avg_pool2d(y, 2, padding=1)),
        (lambda: nn.Conv2d(4, 32, 1), lambda y: F.avg_pool2d(y, 2, divisor_override=3)),
    ],
)
def test_near_misses_stay(layer, reader):
    module = fxfusion.optimize(*after(layer(), reader, IMAGE), passes=[CHANNELS, ROWS, PIXELS, POOL])
    assert not module.report.rewrites
