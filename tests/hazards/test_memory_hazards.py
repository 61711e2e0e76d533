"""Rewrites that keep every value where it is computed, and still change what the program does."""

import pytest
import torch
from hazards import naive
from helpers import Fn, ops, weight
from torch import nn, randn
from torch.nn import functional as F

FOLD = "builtin.FoldBatchNorm"


def conv():
    return nn.Conv2d(4, 4, 3, padding=1)


class TestAliasing:
    def test_a_copy_that_the_caller_gets(self, pipeline):
        model = Fn(lambda m, x: (x.neg().neg(), x + 0, x * 1, x.clone()))
        pipeline.refuses(naive.DoubleNegation, model, randn(4, 4), reason="aliasing")

    def test_a_copy_that_a_later_op_writes_to(self, pipeline):
        def forward(m, x):
            first, second = x.neg().neg(), x + 0
            first[0].zero_()
            second[1].zero_()
            return first * second + x

        pipeline.refuses(naive.DoubleNegation, Fn(forward), randn(4, 4), reason="aliasing")

    def test_two_equal_outputs_stay_two(self, pipeline):
        model = Fn(lambda m, x: (x.tanh(), x.tanh()[1:]))
        pipeline.refuses(naive.MergeTanhs, model, randn(4, 4), reason="aliasing")

    def test_a_result_computed_from_weights_is_new_for_each_call(self, pipeline):
        model, x = Fn(lambda m, x: (m.w * 2, m.w + 0, x.sin()), w=weight(4)), randn(4)
        fast = pipeline.agrees(model, x).module
        for output in fast(x):
            output.zero_()
        torch.testing.assert_close(fast(x), model(x))

    def test_a_residual_add_does_not_overwrite_an_input(self, pipeline):
        model = Fn(lambda m, x, y: (m.conv(x) + y).relu(), conv=conv())
        x, y = (randn(4, 4, 4, 4).contiguous(memory_format=torch.channels_last) for _ in range(2))
        pipeline.agrees(model, x, y)


class TestMutation:
    def test_an_operand_changes_through_a_view(self, pipeline):
        def forward(m, x):
            product = x @ m.w
            x.view(-1)[:6].mul_(3)
            return product + m.b

        model = Fn(forward, w=weight(4, 4), b=weight(4))
        pipeline.refuses(naive.MatMulAdd, model, randn(4, 4), reason="mutation")

    def test_a_conv_s_result_changes_before_the_norm(self, pipeline):
        def forward(m, x):
            y = m.conv(x)
            y[:, 0].zero_()
            return m.norm(y)

        model = Fn(forward, conv=conv(), norm=nn.BatchNorm2d(4))
        pipeline.refuses(FOLD, model, randn(4, 4, 4, 4), reason="outside user")

    def test_a_shared_input_changes_between_siblings(self, pipeline):
        def forward(m, x):
            first, before = x @ m.a, x.tanh()
            x.add_(1)
            return first * (x @ m.b) + before * x.tanh()

        model = Fn(forward, a=weight(4, 4), b=weight(4, 4))
        pipeline.agrees(model, randn(4, 4))

    def test_harmless_in_place_ops_do_not_block_a_fusion(self, pipeline):
        model = Fn(lambda m, x: (x @ m.w).add_(m.b).relu_(), w=weight(4, 4), b=weight(4))
        pipeline.fires(naive.MatMulAdd, model, randn(4, 4))


class TestSideEffects:
    def test_an_unused_in_place_op(self, pipeline):
        def forward(m, x):
            x[0].add_(1)
            return x.sum()

        pipeline.refuses(naive.DropUnused, Fn(forward), randn(4, 4), reason="mutation")

    def test_the_model_s_own_assertion(self, pipeline):
        def forward(m, x):
            torch._assert_async((x > 0).all(), "x must be positive")
            return x.log()

        result = pipeline.refuses(naive.DropUnused, Fn(forward), torch.rand(4) + 1, reason="side effect")
        with pytest.raises(RuntimeError, match="x must be positive"):
            result.module(-torch.ones(4))

    def test_an_op_that_returns_nothing(self, pipeline):
        sent = []
        with torch.library._scoped_library("hazards", "FRAGMENT") as library:
            library.define("send(Tensor x) -> ()")
            library.impl("send", lambda x: sent.append(x.clone()), "CPU")
            library.impl("send", lambda x: None, "Meta")
            send = torch.fx.node.has_side_effect(torch.ops.hazards.send.default)

            def forward(m, x):
                send(x.sin())
                return x.cos()

            x = randn(4)
            result = pipeline.refuses(naive.DropUnused, Fn(forward), x, reason="side effect")
            sent.clear()
            result.module(x)
        torch.testing.assert_close(sent, [x.sin()])


class TestStateAndRandomness:
    def test_a_buffer_that_forward_updates(self, pipeline):
        def forward(m, x):
            m.w.add_(x)
            return (x @ m.w) * 3.0

        model = Fn(forward, w=randn(4, 4))
        pipeline.refuses(naive.ScaleIntoWeight, model, randn(4, 4), reason="meet_requirements")

    def test_two_draws_are_two(self, pipeline):
        model = Fn(lambda m, x: (torch.rand_like(x) - torch.rand_like(x), F.dropout(x) - F.dropout(x)))
        counts = ops(pipeline.agrees(model, randn(4, 4)).module)
        assert counts["rand_like"] == counts["dropout"] == 2

    def test_an_unused_draw_still_advances_the_generator(self, pipeline):
        pipeline.agrees(Fn(lambda m, x: [torch.rand_like(x), torch.rand_like(x)][1]), randn(4, 4))

    def test_batch_norm_in_training_mode(self, pipeline):
        model = nn.Sequential(conv(), nn.BatchNorm2d(4))
        pipeline.refuses(FOLD, model, randn(4, 4, 4, 4), reason="training|mutation", gradients=True)

    def test_one_layer_in_training_mode_in_a_frozen_model(self, pipeline):
        model = nn.Sequential(conv(), nn.BatchNorm2d(4)).eval()
        model[1].train()
        pipeline.refuses(FOLD, model, randn(4, 4, 4, 4), reason="training|mutation")


class TestOutsideUsers:
    def test_attention_probabilities_are_returned(self, pipeline):
        def forward(m, q, k, v):
            probabilities = (q @ k.transpose(-1, -2) / 2).softmax(-1)
            return probabilities @ v, probabilities

        inputs = randn(3, 4, 4, 4, 4).unbind()
        result = pipeline.refuses(naive.SoftmaxProduct, Fn(forward), *inputs, reason="outside user")
        assert not ops(result.module)["scaled_dot_product_attention"]

    def test_a_conv_s_result_is_used_beside_the_norm(self, pipeline):
        model = Fn(lambda m, x: m.norm(y := m.conv(x)).relu() + y, conv=conv(), norm=nn.BatchNorm2d(4))
        pipeline.refuses(FOLD, model, randn(4, 4, 4, 4), reason="outside user")


class TestStrides:
    def test_slices_of_a_merged_product_reach_view_and_the_caller(self, pipeline):
        model = Fn(lambda m, x: ((x @ m.a).view(-1), x @ m.b), a=weight(4, 4), b=weight(4, 4))
        x = randn(4, 4)
        assert all(y.is_contiguous() for y in pipeline.fires(naive.MergeProducts, model, x).module(x))

    def test_sibling_linears_reach_view_and_the_caller(self, pipeline):
        layers = {name: nn.Linear(4, 4) for name in "abc"}
        pipeline.agrees(Fn(lambda m, x: (m.a(x).view(-1), m.b(x), m.c(x).t()), **layers), randn(4, 4))

    def test_a_channels_last_result_reaches_view_and_the_caller(self, pipeline):
        model = Fn(lambda m, x: ((y := m.a(x).relu()).view(4, -1).sin(), m.b(y)), a=conv(), b=conv())
        pipeline.agrees(model, randn(4, 4, 4, 4))

    @pytest.mark.parametrize("between", [F.hardtanh, F.relu, torch.clone])
    def test_a_conv_chooses_its_layout_by_the_stride_of_a_batch_of_one(self, pipeline, between):
        model = Fn(lambda m, x: m.a(between(x.mT.mT.unflatten(1, (2, 4)).permute(0, 3, 1, 2))), a=conv())
        pipeline.agrees(model, randn(1, 8, 4))
        pipeline.agrees(Fn(lambda m, x: m.a(x.mT.reshape(1, 4, 2, 4)), a=conv()), randn(1, 8, 4))

    def test_a_channels_last_result_goes_through_an_op_whose_fake_kernel_forgets_that(self, pipeline):
        model = Fn(lambda m, x: m.norm(-m.a(x)), a=conv(), norm=nn.GroupNorm(2, 4))
        pipeline.agrees(model, randn(1, 4, 4, 4))
        pipeline.agrees(model, randn(2, 4, 4, 4).contiguous(memory_format=torch.channels_last))

    def test_as_strided_reaches_the_buffer_around_a_slice(self, pipeline):
        model = Fn(lambda m, x: m.a(x)[:, 1].as_strided((4,), (1,), 0), a=nn.Linear(4, 4))
        pipeline.refuses("builtin.SliceEarly", model, randn(4, 4, 4), reason="read by position")

    def test_as_strided_counts_from_the_start_of_a_merged_result(self, pipeline):
        model = Fn(
            lambda m, x: m.a(x) + m.b(x).as_strided((4,), (1,), 0), a=nn.Linear(4, 4), b=nn.Linear(4, 4)
        )
        pipeline.agrees(model, randn(1, 4))

    def test_a_transposed_result_reaches_as_strided(self, pipeline):
        model = Fn(lambda m, x: (x @ m.w).as_strided((3, 3), (4, 1), 1).sin(), w=weight(4, 4))
        pipeline.fires(naive.TransposedProduct, model, randn(4, 4))

    def test_a_write_through_a_view_of_a_transposed_result(self, pipeline):
        def forward(m, x):
            y = x @ m.w
            y.view(-1)[:3].zero_()
            return y

        pipeline.fires(naive.TransposedProduct, Fn(forward, w=weight(4, 4)), randn(4, 4))
