"""Hazards in the order of nodes, in shapes, and in what modules carry besides their graph."""

import copy
import io

import pytest
import torch
from hazards import naive
from helpers import Fn, weight
from torch import nn, randn
from torch.export import Dim
from torch.nn import functional as F

from fxfusion import REG_FUSION_PASS

FOLD = "builtin.FoldBatchNorm"
BATCH = ({0: Dim("batch")},)


def conv_block():
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()).eval()


class TestOrder:
    def test_one_sibling_s_weight_comes_from_the_other(self, pipeline):
        model = Fn(lambda m, x: x @ (x @ m.w).tanh(), w=weight(4, 4))
        pipeline.refuses(naive.MergeProducts, model, randn(4, 4), reason="cycle")

    def test_sibling_linears_that_depend_on_each_other(self, pipeline):
        def forward(m, x):
            first = m.a(x)
            return F.linear(x, first.tanh()), F.linear(x, m.b.weight, first[0]), m.b(x)

        model = Fn(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
        pipeline.agrees(model, randn(4, 4))
        pipeline.agrees(model, randn(4, 4), freeze=False, gradients=True)

    def test_a_sibling_is_used_before_the_other_s_weight_exists(self, pipeline):
        model = Fn(lambda m, x, y: (x @ m.w).sin() * (x @ y.cos()), w=weight(4, 4))
        pipeline.fires(naive.MergeProducts, model, randn(4, 4), randn(4, 4))

    def test_matches_that_overlap(self, pipeline):
        model = Fn(lambda m, x: x.neg().neg().neg().neg().neg().sin())
        pipeline.fires(naive.DoubleNegation, model, randn(4), times=2)

    def test_matches_that_touch_through_a_list(self, pipeline):
        def forward(m, x, y):
            inner = torch.cat([x, y], 0).relu()
            return torch.cat([inner, inner - 1], 1).relu()

        pipeline.fires(naive.ReluBeforeCat, Fn(forward), randn(4, 4), randn(4, 4), times=2)


class TestStaleMetadata:
    def test_a_second_pass_sees_the_shapes_of_new_nodes(self, pipeline):
        seen = []

        class Second(naive.TransposedProduct):
            def meet_requirements(self, match):
                seen.append(tuple(match["a"].shape))
                return match["a"].ndim == 2 and match["a"].shape[0] == 6

        REG_FUSION_PASS(before="Second")(naive.FlattenedProduct)
        pipeline.fires(Second, Fn(lambda m, x: x @ m.w, w=weight(4, 4)), randn(2, 3, 4))
        assert seen[0] == (6, 4)


class TestBakedShapes:
    def test_a_replacement_that_reads_the_batch_size(self, pipeline):
        model = Fn(lambda m, x: x @ m.w, w=weight(4, 4))
        pipeline.fires(naive.FlattenedProduct, model, randn(4, 4, 4), dynamic_shapes=BATCH)

    def test_a_hook_that_branches_on_the_batch_size(self, pipeline):
        model = Fn(lambda m, x: x @ m.w, w=weight(4, 4))
        result = pipeline.fires(naive.ProductOfOneSample, model, randn(4, 4, 4), dynamic_shapes=BATCH)
        assert "choose" in result.module.code

    @pytest.mark.parametrize("batch", [1, 4])
    def test_the_default_pipeline_with_a_dynamic_batch(self, pipeline, batch):
        def forward(m, x):
            tokens = m.block(x).reshape(x.shape[0], 4, 16)
            q, k, v = (layer(tokens).view(-1, 4, 4, 4).transpose(1, 2) for layer in m.heads)
            return ((q @ k.transpose(-1, -2) / 2).softmax(-1) @ v).transpose(1, 2).flatten(1)

        model = Fn(forward, block=conv_block(), heads=nn.ModuleList(nn.Linear(16, 16) for _ in range(3)))
        pipeline.agrees(model, randn(batch, 4, 4, 4), dynamic_shapes=BATCH)


class TestHooks:
    def test_forward_hooks_on_folded_modules(self, pipeline):
        model = conv_block()
        model[0].register_forward_hook(lambda module, args, output: output.flip(1))
        model[1].register_forward_pre_hook(lambda module, args: args[0] + 1)
        model[1].register_forward_hook(lambda module, args, output: -output)
        x = randn(4, 4, 4, 4)
        torch.testing.assert_close(pipeline.agrees(model, x).module(x), model(x))

    def test_a_parametrization_on_a_folded_module(self, pipeline):
        model = conv_block()
        nn.utils.parametrizations.weight_norm(model[0])
        model[0].parametrizations.weight.original0.data.uniform_(2, 3)
        pipeline.fires(FOLD, model, randn(4, 4, 4, 4))


class TestOpaqueWeights:
    def test_packed_weights_survive_copying_and_saving(self, pipeline):
        model = nn.Sequential(conv_block(), nn.Flatten(), nn.Linear(64, 64), nn.GELU()).eval()
        x = randn(4, 4, 4, 4)
        fast = pipeline.agrees(model, x).module
        torch.save(fast, file := io.BytesIO())
        file.seek(0)
        for twin in (copy.deepcopy(fast), torch.load(file, weights_only=False)):
            torch.testing.assert_close(twin(x), fast(x))
