"""Models in bfloat16 and float16."""

import pytest
import torch
import torch.nn.functional as F
from helpers import randomized
from targets.codegen import form_cases
from targets.codegen.kernel_cases import FAMILIES, PLANAR_FAMILIES, attentions, convs, products, tied
from targets.codegen.together import In16Bits, Together, case, regions_of, steps_of
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
DTYPES = torch.bfloat16, torch.float16
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


# The two dtypes share their forms, so float16 takes only the kernels that read it themselves.
@pytest.mark.parametrize(
    ("dtype", "family"),
    [(torch.bfloat16, each) for each in (*FAMILIES, *form_cases.FAMILIES)]
    + [(torch.float16, each) for each in (products, convs, attentions)],
)
def test_kernels_and_forms_are_as_near_to_float32_as_eager(family, dtype):
    sizes = {"n": 6} if family in form_cases.FAMILIES else None
    built = In16Bits(dtype, family(), sizes, planar=family in PLANAR_FAMILIES)
    assert len(built.left_to_torch) == {form_cases.reductions: 2, form_cases.losses: 3}.get(family, 0)
    assert all("rounds its partial results" in reason for reason in built.left_to_torch)
    built.assert_agrees(threads=(1, 3))


def assert_same_bits(cases):
    built = Together(cases)
    assert built.left_to_torch == []
    torch.testing.assert_close(
        built.module(built.example), built.model(built.example), rtol=0, atol=0, equal_nan=True
    )


@each_dtype
def test_every_number_is_read_and_rounded_as_torch_does(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    wide = every.float()
    halfway = wide + (wide.roll(-1) - wide) / 2
    near = torch.stack([halfway, *(halfway.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf))])
    assert_same_bits(
        {
            "read": case(lambda m, x: x.float(), every),
            "rounded": case(lambda m, x: x.to(dtype), torch.cat([near, near * 2, near / 3])),
            "arithmetic": case(lambda m, x: [x * x.flip(0), x + 1, x / 3, x * 0.1 + x, x > 0.3], every),
        }
    )


@each_dtype
def test_a_later_op_sees_the_ties_and_overflows_of_eager(dtype):
    large = torch.finfo(dtype).max / 2

    def forward(m, x):
        y = m.layer(x)
        return (x + 4096) - 4096, x * large * 4 / 8, y.argmax(1), y == y[:, :1], (y * large).isinf()

    layer = nn.Linear(4, 24).to(dtype)
    layer.weight.data = (layer.weight.data * 8).round() / 4096  # so that the sums are exact in float32
    layer.bias.data.fill_(2)
    assert_same_bits({"all": case(forward, (torch.randn(9, 4) * 4).round().to(dtype), layer=layer)})


@each_dtype
def test_an_op_that_eager_makes_of_several_is_rounded_between_them(dtype):
    def forward(m, x):
        a, b, c = x.unbind()
        return F.pairwise_distance(a, b, p=1), F.triplet_margin_loss(a, b, c, 10.0, p=1, reduction="none")

    assert_same_bits({"distances": case(forward, (torch.randn(3, 64, 2) * 100).to(dtype))})


@each_dtype
def test_a_sum_is_not_rounded_on_its_way(dtype):
    ones = torch.ones(3, 8192, dtype=dtype)
    assert_same_bits(
        {"sums": case(lambda m, x: [x.sum(1), x.mean(), F.linear(x, m.w)], ones, w=ones.clone())}
    )


@each_dtype
def test_counting_rounds_each_number_once(dtype):
    assert_same_bits(
        {"range": case(lambda m, x: x + torch.arange(len(x)).to(dtype), torch.zeros(5000, dtype=dtype))}
    )


@each_dtype
def test_a_tied_table_is_held_once_and_in_16_bits(dtype):
    (region,) = regions_of(In16Bits(dtype, {"tied": tied(dtype)}).module)
    assert [x.dtype for x in region.code.tensors] == [dtype]


@each_dtype
def test_a_scale_is_not_rounded_into_the_weights_but_done_by_the_kernel(dtype):
    layers = (
        nn.Conv2d(16, 64, 1),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, groups=64),
        nn.BatchNorm2d(64),
    )
    built = In16Bits(
        dtype, {"block": case(randomized(nn.Sequential(*layers)).eval(), [2, 16, 9, 9])}, planar=False
    )
    reasons = [each.reason for each in built.report["builtin.FoldBatchNorm"].rejections]
    assert reasons == [f"the folded weights would be rounded to {dtype} again"] * 2
    assert [name for name, ops in steps_of(built.module) if "conv2d" in ops and "batch_norm" in ops] == [
        "product",
        "sliding",
    ]
    built.assert_agrees()
