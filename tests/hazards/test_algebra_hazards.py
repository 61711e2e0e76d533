"""Rewrites that look like an identity and are not one. Sizes are equal, so that no shape gives it away."""

import math

import pytest
import torch
from hazards import naive
from helpers import Fn, ops, weight
from torch import nn, randn
from torch.nn import functional as F

FOLD = "builtin.FoldBatchNorm"
ATTENTION = "scaled_dot_product_attention"


def conv(**options):
    return nn.Conv2d(4, 4, 3, **{"padding": 1} | options)


def image():
    return randn(4, 4, 4, 4)


def attend(q, k, v, mask=0.0):
    return (q @ k.transpose(-1, -2) / 2 + mask).softmax(-1) @ v


class TestSharedWeights:
    def test_only_one_call_of_a_conv_feeds_the_norm(self, pipeline):
        model = Fn(lambda m, x, y: (m.norm(m.conv(x)), m.conv(y)), conv=conv(), norm=nn.BatchNorm2d(4))
        pipeline.fires(FOLD, model, image(), image())

    def test_two_layers_tie_one_parameter(self, pipeline):
        first, second = nn.Linear(4, 4), nn.Linear(4, 4)
        second.weight = first.weight
        model = Fn(lambda m, x: m.b(m.norm(m.a(x)).relu() * 3), a=first, b=second, norm=nn.BatchNorm1d(4))
        pipeline.fires(FOLD, model, randn(4, 4))

    def test_tied_siblings_keep_their_gradients(self, pipeline):
        first, second = nn.Linear(4, 4), nn.Linear(4, 4)
        second.weight = first.weight
        model = Fn(lambda m, x: m.a(x) * 2 * m.b(x), a=first, b=second)
        pipeline.agrees(model, randn(4, 4), freeze=False, gradients=True)

    def test_a_user_s_fold_leaves_the_other_use_alone(self, pipeline):
        model = Fn(lambda m, x: ((x @ m.w) * 3.0).tanh() @ m.w, w=weight(4, 4))
        pipeline.fires(naive.ScaleIntoWeight, model, randn(4, 4))


class TestWeightLayout:
    def test_transposed_grouped_and_depthwise_convs(self, pipeline):
        layers = nn.ModuleList(
            nn.Sequential(kind(4, 4, 3, padding=1, groups=groups), nn.BatchNorm2d(4))
            for kind in (nn.Conv2d, nn.ConvTranspose2d)
            for groups in (1, 2, 4)
        )
        model = Fn(
            lambda m, x: [layer(x * m.gains[i]) * m.gains[i + 1] for i, layer in enumerate(m.layers)],
            layers=layers,
            gains=weight(7, 4, 1, 1),
        )
        assert not ops(pipeline.agrees(model, image()).module)["batch_norm"]


class TestWrongAxis:
    def test_batch_norm_after_a_linear_of_rank_three(self, pipeline):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
        pipeline.refuses(FOLD, model, randn(4, 4, 4), reason="axis")

    def test_softmax_over_queries(self, pipeline):
        model = Fn(lambda m, q, k, v: (q @ k.transpose(-1, -2) / 2).softmax(-2) @ v)
        result = pipeline.fires(naive.SoftmaxProduct, model, image(), image(), image(), times=0)
        assert not ops(result.module)[ATTENTION]

    def test_a_permutation_that_also_moves_heads(self, pipeline):
        model = Fn(lambda m, q, k, v: (q @ k.permute(0, 2, 3, 1) / 2).softmax(-1) @ v)
        pipeline.agrees(model, image(), image(), image())

    def test_a_scale_along_the_width(self, pipeline):
        model = Fn(lambda m, x: m.b(m.a(x) * m.gain + m.gain), a=conv(), b=conv(), gain=weight(4))
        pipeline.agrees(model, image())


class TestIgnoredArgument:
    def test_alpha(self, pipeline):
        def forward(m, x, y):
            return torch.add(x @ m.w, m.b, alpha=3), torch.add(m.b, y @ m.w, alpha=3)

        model = Fn(forward, w=weight(4, 4), b=weight(4))
        pipeline.fires(naive.MatMulAdd, model, randn(4, 4), randn(4, 4), times=0)

    def test_alpha_on_a_residual(self, pipeline):
        model = Fn(lambda m, x: torch.add(x, m.b(torch.add(m.a(x), x, alpha=3)), alpha=2), a=conv(), b=conv())
        pipeline.agrees(model, image())

    @pytest.mark.filterwarnings("ignore:Using padding=.same.")
    def test_padding_modes_and_same_padding(self, pipeline):
        even = nn.Conv2d(4, 4, 2, padding="same")
        convs = conv(padding_mode="reflect"), conv(padding="same", dilation=2), even
        model = nn.Sequential(*(part for each in convs for part in (each, nn.BatchNorm2d(4), nn.ReLU())))
        pipeline.fires(FOLD, model.eval(), image(), times=3)

    def test_keepdim_and_unbiased_variance(self, pipeline):
        def forward(m, x, y):
            dropped = (x - x.mean(-1)) / torch.sqrt(x.var(-1, unbiased=False) + 1e-5)
            unbiased = (y - y.mean(-1, keepdim=True)) / torch.sqrt(y.var(-1, keepdim=True) + 1e-5)
            return dropped, unbiased

        pipeline.agrees(Fn(forward), randn(4, 4), randn(4, 4))

    def test_approximate_gelu(self, pipeline):
        # The difference is all that is left, so the two kinds cannot pass for each other.
        def forward(m, x):
            gap = F.gelu(m.a(x), approximate="tanh") - F.gelu(m.a(x))
            return gap.abs().amax() > 1e-4

        model = Fn(forward, a=nn.Linear(64, 64))
        x = 4 * randn(64, 64)
        assert pipeline.agrees(model, x).module(x)


class TestNearMiss:
    def test_epsilon_outside_the_root(self, pipeline):
        model = Fn(lambda m, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1) * m.gain, gain=weight(4))
        assert not ops(pipeline.agrees(model, randn(4, 4)).module)["rms_norm"]

    def test_gelu_with_another_constant(self, pipeline):
        def forward(m, x):
            tanh = 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.05 * x.pow(3))))
            return tanh, 0.5 * x * (1 + torch.erf(x / 1.5))

        assert not ops(pipeline.agrees(Fn(forward), randn(4, 4)).module)["gelu"]

    def test_a_gain_for_each_token(self, pipeline):
        def forward(m, x):
            return m.out(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * m.gain)

        pipeline.agrees(Fn(forward, gain=weight(4, 1), out=nn.Linear(4, 4)), randn(4, 4, 4))

    def test_a_gate_on_another_value(self, pipeline):
        pipeline.fires(naive.Silu, Fn(lambda m, x, y: x * y.sigmoid()), randn(4), randn(4), times=0)


class TestInvalidAlgebra:
    @pytest.mark.parametrize(
        "between, scale",
        [(nn.ReLU(), -2.0), (nn.MaxPool2d(2), -2.0), (nn.ReLU6(), 2.0)],
        ids=["negative_relu", "negative_max_pool", "relu6"],
    )
    def test_a_scale_that_cannot_cross(self, pipeline, between, scale):
        def forward(m, x):
            return m.between(m.a(x)) * scale, m.b(m.between(x * m.gain))

        gain = torch.tensor([2.0, scale, 0.5, 3.0]).view(4, 1, 1)
        pipeline.agrees(Fn(forward, a=conv(), b=conv(), between=between, gain=gain), 10 * image())

    def test_a_shift_through_zero_padding(self, pipeline):
        def forward(m, x):
            return (
                m.a(m.norm(x)),
                m.b(F.pad(x + m.shift, (1, 1, 1, 1))),
                m.b(F.pad(x, (1, 1, 1, 1), value=2.0)),
            )

        model = Fn(forward, a=conv(), b=conv(padding=0), norm=nn.BatchNorm2d(4), shift=weight(4, 1, 1))
        pipeline.agrees(model, image())


class TestBroadcastAndPromotion:
    def test_a_larger_zero(self, pipeline):
        model = Fn(lambda m, x, y: x + torch.zeros_like(y))
        pipeline.refuses(naive.AddZeros, model, randn(4), randn(4, 4), reason="shape .* would change")

    def test_a_wider_zero(self, pipeline):
        model = Fn(lambda m, x, y: x + torch.zeros_like(y))
        pipeline.refuses(naive.AddZeros, model, randn(4), randn(4).double(), reason="dtype .* would change")

    def test_constant_zeros_and_ones(self, pipeline):
        model = Fn(
            lambda m, x: ((x + m.zeros).sin(), (x * m.ones).sin()),
            zeros=torch.zeros(4, 4, 4),
            ones=torch.ones(4, dtype=torch.float64),
        )
        pipeline.refuses("builtin.RemoveNoOps", model, randn(4, 4), reason="shape or dtype")

    @pytest.mark.parametrize("bias", [torch.rand(4, 4, 4), torch.rand(4).double()], ids=["larger", "wider"])
    def test_a_bias_that_changes_the_result_s_type(self, pipeline, bias):
        model = Fn(lambda m, x: (x @ m.w + m.b, m.a(x) + m.b), w=weight(4, 4), b=bias, a=nn.Linear(4, 4))
        pipeline.refuses(naive.MatMulAdd, model, randn(4, 4), reason="addmm|would change")

    def test_a_residual_that_broadcasts(self, pipeline):
        model = Fn(lambda m, x, y: ((m.a(x) + y).relu(), m.b(y) + x), a=conv(), b=conv())
        pipeline.agrees(model, image(), randn(4, 4, 1, 1))


class TestLiterals:
    def test_equal_numbers_of_other_types_are_not_merged(self, pipeline):
        model = Fn(
            lambda m, x, flags: (
                [(each * n).neg() for each in (x, flags) for n in (2, 2.0, 1, 1.0)] + [flags * True]
            )
        )
        pipeline.agrees(model, torch.arange(4), torch.arange(4) > 1)

    def test_the_two_zeros_are_not_merged(self, pipeline):
        model = Fn(lambda m, x: (1 / (x * 0.0), 1 / (x * -0.0), x.copysign(0.0) - x.copysign(-0.0)))
        pipeline.agrees(model, torch.rand(4) + 1)

    def test_a_float_two_promotes_integers(self, pipeline):
        pipeline.fires(naive.Doubling, Fn(lambda m, x: (x * 2, x * 2.0)), torch.arange(4), times=1)


class TestMasksAndNaN:
    def test_a_row_that_a_finite_fill_masks_fully(self, pipeline):
        def forward(m, q, k, v, hidden):
            return (q @ k.transpose(-1, -2) / 2).masked_fill(hidden, -1e9).softmax(-1) @ v

        pipeline.agrees(Fn(forward), image(), image(), image(), torch.ones(4, 4).triu().bool())

    def test_a_row_that_an_additive_mask_hides_fully(self, pipeline):
        mask = torch.ones(4, 4).triu() * torch.finfo(torch.float32).min
        pipeline.agrees(Fn(lambda m, q, k, v, mask: attend(q, k, v, mask)), image(), image(), image(), mask)

    def test_a_boolean_mask_that_is_added(self, pipeline):
        model = Fn(lambda m, q, k, v, mask: attend(q, k, v, mask))
        pipeline.agrees(model, image(), image(), image(), torch.ones(4, 4).tril().bool())

    def test_a_scale_that_is_a_tensor(self, pipeline):
        def forward(m, q, k, v, scale):
            return (q @ k.transpose(-1, -2) * scale).softmax(-1) @ v, (q @ k.mT * m.heads).softmax(-1) @ v

        model, inputs = Fn(forward, heads=weight(4, 1, 1)), (image(), image(), image())
        fast = pipeline.agrees(model, *inputs, torch.tensor(0.5)).module
        torch.testing.assert_close(fast(*inputs, torch.tensor(2.0)), model(*inputs, torch.tensor(2.0)))
