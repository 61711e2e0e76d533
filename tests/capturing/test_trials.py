"""A trial leaves the model and the generators alone, also at an op that it has let through before."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from torch import nn

from fxfusion.capturing import trials

WRITES = {
    "in place": lambda x: x.add_(1),
    "out": lambda x: torch.add(x, 1, out=x),
    "statistics": lambda x: F.batch_norm(torch.arange(4.0).view(2, 2), x, torch.ones(2), training=True),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_weight_is_not_written(write):
    model = Fn(lambda m, x: [write(x), write(m.w), m.w], w=nn.Parameter(torch.zeros(2)))
    ((*_, written),) = trials.answers(model, [((torch.zeros(2),), {})])
    assert written.all() and not model.w.any()


def test_draws_are_its_own():
    model, state = Fn(lambda m, x: [torch.rand(2), torch.rand(2)]), torch.get_rng_state()
    first, second = (trials.answers(model, [((torch.zeros(2),), {})])[0] for _ in range(2))
    torch.testing.assert_close(first, second)
    assert not first[0].equal(first[1]) and torch.get_rng_state().equal(state)
