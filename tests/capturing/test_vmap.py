import pytest
import torch
from helpers import Fn
from torch import nn

from fxfusion.testing import assert_fires


def outer_products(x):
    return torch.vmap(lambda row: row[:, None] * row)(x)


def gated(x):
    return x * x.sigmoid()


@pytest.mark.parametrize("dims", [None, ({0: torch.export.Dim("batch")},)])
def test_what_follows_a_vmap_is_rewritten(dims):
    model = Fn(lambda s, x: gated(outer_products(x)))
    assert_fires("builtin.SiLU", model, (torch.randn(3, 4),), times=1, dynamic_shapes=dims, gradients=True)


def test_a_part_without_gradients_still_has_none():
    def forward(self, x):
        with torch.no_grad():
            scale = x.sin()
        return outer_products(gated(x) * scale)

    assert_fires("builtin.SiLU", Fn(forward), (torch.randn(3, 4),), times=1, gradients=True)


def test_a_returned_buffer_that_is_written_to_stays_one_tensor():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(4))

        def forward(self, x):
            return outer_products(gated(x)), self.count.add_(1), x.mul_(2)

    assert_fires("builtin.SiLU", Counting().eval(), (torch.randn(3, 4),), times=1)
