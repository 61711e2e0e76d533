import io

import pytest
import torch
from targets.codegen.precision_cases import by_rows, narrow_products
from targets.codegen.together import Together, steps_of

from fxfusion.targets.codegen.precision import rounding
from fxfusion.targets.codegen.precision.layers import our


def test_the_kernels_agree_with_the_bodies_of_the_ops_also_after_loading():
    built = Together(narrow_products())
    assert built.left_to_torch == []
    built.assert_agrees()
    fused = [name for name, ops in steps_of(built.module) if "fxfusion::quantize" in ops and name != "loop"]
    assert sorted(fused) == ["product", "product", "sliding", "sliding"]
    torch.save(built.module, file := io.BytesIO())
    built.module = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    built.assert_agrees(threads=[2])


def test_rows_of_any_number_are_quantised_in_one_step_and_keep_their_nan():
    built = Together({"rows": by_rows("tame", "n", 45)}, sizes={"n": 6})
    assert [name for name, _ in steps_of(built.module)] == ["loop", "product"]
    built.assert_agrees({"n": 1})
    x = torch.randn(3, 45)
    x[0], x[1, 4] = 2.0, torch.nan
    ((found,), (expected,)) = built.module([[x]]), built.model([[x]])
    assert found.isnan().all(1).tolist() == [False, True, False]
    torch.testing.assert_close(found, expected, equal_nan=True, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("depth", [5, 16, 50])
def test_fitted_weights_cannot_overflow_16_bits(depth):
    weight, sample = torch.rand(9, 3, depth) ** 4 - 0.1, torch.randn(40, 3, depth) + 3
    values, scales = rounding.fitted(weight, sample, in_16_bits=True)
    lanes = torch.nn.functional.pad(values, (0, -depth % 16)).long().view(9, -1, 4, 2, 2)
    assert (
        255 * lanes.clamp(min=0).sum((2, 4)).max() <= 32767
        and 255 * lanes.clamp(max=0).sum((2, 4)).min() >= -32768
    )
    assert (values * scales[:, None, None] - weight).norm() < 0.05 * weight.norm()


def test_fitted_weights_lose_less_than_the_nearest_on_like_inputs():
    weight, directions = torch.randn(32, 256), torch.randn(4, 256)
    seen, unseen = (torch.randn(200, 4) @ directions + 0.1 * torch.randn(200, 256) for _ in range(2))
    fitted, nearest = rounding.fitted(weight[:, None], seen[:, None], False), rounding.nearest(weight)
    errors = [
        (unseen @ (values.view(32, -1) * scales[:, None] - weight).T).norm()
        for values, scales in (fitted, nearest)
    ]
    assert errors[0] < errors[1] / 2


def weights_of(blocks, factors):
    return our.grouped_embedding(blocks, torch.arange(len(blocks))) * factors


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_in_groups_lose_less_than_plain_rounding(bits):
    sizes = torch.randn(128).exp()
    weight, x = torch.randn(256, 128) * sizes, torch.randn(50, 128) / sizes
    groups = weight.view(256, 4, 32)
    steps = groups.abs().amax(2, keepdim=True) / (2 ** (bits - 1) - 1)
    plain = ((groups / steps).round() * steps).view(256, 128) - weight
    assert (weights_of(*rounding.in_groups(weight, bits, False)) - weight).norm() < 1.02 * plain.norm()
    balanced = weights_of(*rounding.in_groups(weight, bits, True)) - weight
    assert (x @ balanced.T).norm() < (x @ plain.T).norm() / 2


@pytest.mark.parametrize("size", [0, 1e-30, 1, 1e30])
@pytest.mark.parametrize("rows", [1, 40])
def test_weights_of_any_size_and_idle_channels_go_into_groups(size, rows):
    weight = torch.randn(rows, 64) * size
    weight[:, 5], weight[0, 32:] = 0, 0
    found = weights_of(*rounding.in_groups(weight, 8, True))
    torch.testing.assert_close(found, weight, rtol=0, atol=0.04 * size)
