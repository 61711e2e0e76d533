"""The examples that end in match.fuse()."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops

from fxfusion.testing import assert_fires


def rotary(m, x, cos):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * cos + torch.cat((-second, first), dim=-1) * cos.sin()


@pytest.mark.parametrize(
    ("name", "forward", "left"),
    [
        ("FuseSiLUAndMul", lambda m, x, y: y * F.silu(x), {}),
        ("FuseSiLUAndMul", lambda m, x, y: torch.sigmoid(x) * x * y, {}),
        ("FuseRotary", rotary, {"sin": 1}),
    ],
)
def test_the_match_becomes_one_kernel(name, forward, left):
    result = assert_fires(name, Fn(forward), (torch.randn(2, 5, 8), torch.randn(5, 8)), target="native")
    assert result.report["engine.codegen"].effect_times == 1
    assert ops(result.module) == {"call_module": 1, "getitem": 1, **left}
