import math
import random

import pytest
import torch
from helpers import Fn, ops

from fxfusion import optimize
from fxfusion.testing import assert_fires, assert_refused

RESHAPES, TRANSPOSES, MIXED = "builtin.MergeReshapes", "builtin.MergeTransposes", "builtin.MergeMixedViews"
DYNAMIC = torch.export.Dim.DYNAMIC


def chain(function):
    return Fn(lambda self, x: function(x.sin()).cos())


def views(result):
    return result.report.nodes_after - 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_a_chain_of_reshapes_is_one(dtype):
    model = chain(lambda x: x.flatten(1).unsqueeze(0).unflatten(2, (2, -1)).squeeze(0).view(8, 8))
    assert views(assert_fires(RESHAPES, model, (torch.randn(4, 4, 4, dtype=dtype),), times=4)) == 1


@pytest.mark.parametrize("dynamic", [{0: DYNAMIC}, {0: DYNAMIC, 1: DYNAMIC}])
def test_dynamic_sizes_stay_right(dynamic):
    model = chain(lambda x: x.reshape(-1, 4).view(x.shape[0], -1, 2))
    assert_fires(RESHAPES, model, (torch.randn(4, 4, 4),), dynamic_shapes=(dynamic,), gradients=True)


def test_empty_tensors():
    assert_fires(RESHAPES, chain(lambda x: x.flatten().reshape(2, 0, 3)), (torch.randn(0, 6),))


def test_a_reshape_that_others_read_is_not_repeated():
    model = Fn(lambda self, x: ((flat := x.T.reshape(-1)).sin(), flat.view(2, 8).sin()))
    assert_fires(RESHAPES, model, (torch.randn(4, 4),), times=0)


def test_transposes_compose_by_axis():
    model = chain(lambda x: x.permute(1, 2, 0).mT.movedim(0, -1))
    assert views(assert_fires(TRANSPOSES, model, (torch.randn(3, 3, 3),), times=2)) == 1


def test_transposes_that_cancel_leave_nothing():
    assert views(assert_fires(TRANSPOSES, chain(lambda x: x.t().T), (torch.randn(3, 3),))) == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(-1, 4, 2, 2).transpose(1, 2).unsqueeze(2),
        lambda x: x.unsqueeze(1).transpose(2, 3).flatten(1),
        lambda x: x.transpose(1, 2).unflatten(1, (2, 2)).transpose(0, 1),
        lambda x: x.transpose(1, 2).flatten(1).t(),
    ],
)
def test_three_mixed_views_are_two(function):
    result = assert_fires(MIXED, chain(function), (torch.randn(4, 4, 4),), dynamic_shapes=({0: DYNAMIC},))
    assert views(result) == 2


def test_a_channel_shuffle_needs_all_three():
    assert_fires(MIXED, chain(lambda x: x.view(4, 2, 2).mT.reshape(4, 4)), (torch.randn(4, 4),), times=0)


def test_a_copy_that_is_written_is_not_turned_into_a_view():
    def forward(self, x):
        y = x.sin()
        copy = y.T.reshape(-1).view(4, 4)
        copy[0].zero_()
        return y, copy

    assert_refused(RESHAPES, Fn(forward), (torch.randn(4, 4),), "aliasing")


def random_views(generator, shape):
    steps = []
    for _ in range(generator.randint(3, 6)):
        if generator.random() < 0.5:
            order = generator.sample(range(len(shape)), len(shape))
            steps.append((torch.permute, order))
            shape = [shape[axis] for axis in order]
        else:
            left, shape = math.prod(shape), []
            while left > 1:
                shape.append(generator.choice([size for size in (1, 2, 2, 3, 4, 6) if left % size == 0]))
                left //= shape[-1]
            steps.append((torch.reshape, shape))
    return steps


def test_random_chains_keep_every_element_in_place():
    generator = random.Random(0)
    chains = [random_views(generator, [2, 2, 1, 2, 3]) for _ in range(100)]

    def forward(self, x):
        results = []
        for steps in chains:
            results.append(x + 1)
            for function, argument in steps:
                results[-1] = function(results[-1], argument)
        return results

    x = torch.arange(24.0).view(2, 2, 1, 2, 3)
    module = optimize(Fn(forward), (x,), passes=[RESHAPES, TRANSPOSES, MIXED])
    torch.testing.assert_close(module(x), forward(None, x), rtol=0, atol=0)
    calls = ops(module)
    assert calls["reshape"] + calls["permute"] + calls["transpose"] < 0.7 * sum(map(len, chains))


@pytest.mark.parametrize(
    ("name", "function"),
    [(RESHAPES, lambda x: x.flatten().contiguous().view(4, 4)), (TRANSPOSES, lambda x: x.T.contiguous().T)],
)
def test_a_copy_between_two_views_goes_with_them(name, function):
    assert views(assert_fires(name, chain(function), (torch.randn(4, 4),), gradients=True)) == 0


def test_a_copy_between_two_views_stays_if_it_is_written():
    def forward(self, x):
        y = x.sin()
        copy = y.T.contiguous().T
        copy[0].zero_()
        return y, copy

    assert_refused(TRANSPOSES, Fn(forward), (torch.randn(4, 4),), "aliasing")
