import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxfusion.testing import assert_fires, assert_refused

SDPA = "scaled_dot_product_attention"
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
N = 16  # with fewer keys, every mask stays
EARLIER = torch.ones(N, N, dtype=torch.bool).tril()


def operands(heads=4, dtype=torch.float32):
    return tuple(torch.randn(2, count, N, N, dtype=dtype) for count in (4, heads, heads))


def masked(mask, **options):
    return Fn(lambda self, q, k, v: F.scaled_dot_product_attention(q, k, v, self.mask, **options), mask=mask)


def hiding(shown, fill, dtype=torch.float32):
    return torch.zeros(shown.shape, dtype=dtype).masked_fill(~shown, fill)


def reads_a_mask(module):
    return any(node.op == "get_attr" for node in module.graph.nodes)


@pytest.mark.parametrize(
    "mask",
    [
        torch.zeros(2, 1, 1, N),
        torch.ones(N, N, dtype=torch.bool),
        EARLIER,
        hiding(EARLIER, -math.inf).expand(2, 1, N, N),
        hiding(EARLIER, -1e9),
    ],
)
def test_empty_and_causal_masks_go(mask):
    assert not reads_a_mask(assert_fires("builtin.AttentionMask", masked(mask), operands()).module)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_lowest_number_hides(dtype):
    model = masked(hiding(EARLIER, torch.finfo(dtype).min, dtype), scale=0.3)
    assert_fires("builtin.AttentionMask", model, operands(dtype=dtype))


@pytest.mark.parametrize(
    "mask",
    [
        EARLIER.T,
        EARLIER.float(),
        EARLIER[:1],
        hiding(EARLIER, -10.0),
        hiding(EARLIER, -math.inf) + torch.rand(N, N),
        torch.stack([EARLIER, EARLIER | EARLIER.T])[:, None],
    ],
)
def test_other_masks_stay(mask):
    assert_refused("builtin.AttentionMask", masked(mask), operands(), "neither empty nor causal")


def test_with_fewer_queries_only_the_top_left_triangle_is_causal():
    q, k, v = operands()
    assert_fires("builtin.AttentionMask", masked(EARLIER[:4]), (q[:, :, :4], k, v))
    assert_refused("builtin.AttentionMask", masked(EARLIER[-4:]), (q[:, :, :4], k, v), "neither")


def test_a_negative_scale_keeps_its_mask():
    assert_refused("builtin.AttentionMask", masked(EARLIER, scale=-0.5), operands(), "positive scale")


def test_an_unfrozen_buffer_is_no_constant():
    assert_fires("builtin.AttentionMask", masked(EARLIER), operands(), times=0, freeze=False)


def expanded(x, count=2):
    batch, heads, keys, channels = x.shape
    return x[:, :, None].expand(batch, heads, count, keys, channels).reshape(batch, -1, keys, channels)


def interleaved(x):
    return x.repeat_interleave(2, dim=1)


def repeating(keys, values):
    return Fn(lambda self, q, k, v: F.scaled_dot_product_attention(q, keys(k), values(v), is_causal=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_repeated_heads_become_a_flag(dtype):
    model, dims = repeating(expanded, interleaved), [{0: Dim("batch", min=2), 2: Dim("length", min=2)}] * 3
    result = assert_fires(
        "builtin.GroupedQueryAttention", model, operands(2, dtype), dynamic_shapes=dims, gradients=True
    )
    assert ops(result.module) == {SDPA: 1}


@pytest.mark.parametrize(
    "repeat",
    [
        lambda x: x.repeat(1, 2, 1, 1),
        lambda x: x[:, None].expand(2, 2, 2, N, N).reshape(2, 4, N, N),
        lambda x: x.repeat_interleave(2, dim=0).view(2, 4, N, N),
    ],
)
def test_heads_repeated_in_another_order_stay(repeat):
    assert_fires("builtin.GroupedQueryAttention", repeating(repeat, repeat), operands(2), times=0)


def test_repeated_heads_that_others_read_stay_for_them():
    def forward(self, q, k, v):
        keys = expanded(k)
        return F.scaled_dot_product_attention(keys, keys, interleaved(v)), keys

    module = assert_fires("builtin.GroupedQueryAttention", Fn(forward), operands(2)).module
    assert (ops(module)["expand"], ops(module)["repeat_interleave"]) == (1, 0)


def test_unequal_groups_are_refused():
    model = repeating(expanded, lambda v: expanded(v[:, :1], 4))
    assert_refused("builtin.GroupedQueryAttention", model, operands(2), "not repeated equally")


def test_a_write_after_the_repeat_is_refused():
    model = repeating(lambda k: (interleaved(k), k.add_(1))[0], interleaved)
    assert_refused("builtin.GroupedQueryAttention", model, operands(2), "mutated")


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: F.scaled_dot_product_attention(q[0], k[0], v[0], is_causal=True),
        lambda q, k, v: F.scaled_dot_product_attention(q, k.mT, v),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, q[0]),
    ],
)
def test_layouts_that_miss_the_fused_kernel(function):
    model, inputs = Fn(lambda self, q, k, v: function(q, k, v)), operands()
    module = assert_fires("builtin.AttentionLayout", model, inputs).module
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        module(*inputs)


def test_an_added_mask_keeps_its_kernel_where_gradients_may_flow():
    model = masked(torch.randn(4, N, N))
    assert_refused("builtin.AttentionLayout", model, operands(), "other gradients", gradients=True)


def test_layers_in_training_share_one_additive_mask():
    def model(layers):
        def forward(self, q, k, v):
            shown = (
                torch.arange(N)[:, None] * torch.arange(1, N + 1)
            ) % 3 > 0  # a third of the rows are empty
            for _ in range(layers):
                q = F.scaled_dot_product_attention(q * self.gain, k, v, shown)
            return q

        return Fn(forward, gain=torch.nn.Parameter(torch.rand(N) + 0.5)).train()

    result = assert_fires("builtin.AdditiveMask", model(3), operands(), 3, gradients=True, passes=None)
    assert [buffer.dtype for buffer in result.module.buffers()] == [torch.float32]
    assert_fires("builtin.AdditiveMask", model(1), operands(), 0, passes=None)
    assert_fires("builtin.AdditiveMask", model(3).eval(), operands(), 0, passes=None, target="portable")
