import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from targets.codegen.form_cases import FAMILIES
from targets.codegen.together import Together, regions_of
from torch import nn

import fxfusion


@pytest.mark.parametrize("family", FAMILIES)
def test_forms_compile_and_agree_with_eager_at_two_sizes(family):
    built = Together(family(), {"n": 4})
    assert built.left_to_torch == []
    built.assert_agrees()
    built.assert_agrees({"n": 7}, threads=[2])


def test_an_infinity_goes_only_where_a_transposed_conv_takes_it():
    conv, x = nn.ConvTranspose2d(2, 3, 3, 2).eval(), torch.randn(1, 2, 5, 5)
    fast = fxfusion.optimize(conv, x, target="codegen")
    x[0, 1, 2, 2] = torch.inf
    assert regions_of(fast)
    torch.testing.assert_close(fast(x), conv(x))


def test_a_class_out_of_range_raises_as_in_eager():
    inputs = torch.randn(2, 3), torch.tensor([0, 2])
    fast = fxfusion.optimize(Fn(lambda m, x, t: F.cross_entropy(x, t)), inputs, target="codegen")
    assert regions_of(fast)
    for wrong in (3, -1):
        with pytest.raises(IndexError):
            fast(inputs[0], torch.tensor([0, wrong]))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: F.adaptive_max_pool2d(x, 2, return_indices=True), "its indices are read"),
        (lambda m, x: F.interpolate(x, scale_factor=1.1), "torch's kernels disagree on this factor"),
        (lambda m, x: torch.linalg.norm(x, 1, (2, 3)), "it is a norm of matrices"),
        (lambda m, x: torch.einsum("abcd,abde,abef->ac", x, x, x), "it has over two operands"),
    ],
)
def test_a_near_miss_stays_in_torch(forward, reason):
    report = fxfusion.optimize(Fn(forward), torch.randn(1, 2, 5, 5), target="codegen").report
    assert reason in str(report["engine.codegen"].rejections)
