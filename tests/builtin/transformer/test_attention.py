import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, weight
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxfusion.testing import assert_fires, assert_refused

NAME = "builtin.Attention"
SDPA = "scaled_dot_product_attention"
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
N = 4  # every axis has this size, so that no shape check hides a wrong axis


def operands(*shape, dtype=torch.float32):
    return tuple(torch.randn(shape or (N, N, N, N), dtype=dtype) for _ in range(3))


def shown():
    """A padding mask that hides some keys, and all keys from one query."""
    mask = torch.rand(N, 1, N, N) < 0.6
    mask[..., 0] = True
    mask[1, 0, 2] = False
    return mask


def additive(dtype=torch.float32, fill=None):
    return torch.zeros(N, 1, N, N, dtype=dtype).masked_fill(~shown(), fill or torch.finfo(dtype).min)


def attending(scores, **parts):
    """A model whose scores are ``scores(self, q @ k.mT, mask)``."""
    return Fn(lambda self, q, k, v, mask=None: scores(self, q @ k.mT, mask).softmax(-1) @ v, **parts)


def calling(function):
    return Fn(lambda self, q, k, v: function(q, k, v))


def assert_fused(model, inputs, **keywords):
    module = assert_fires(NAME, model, inputs, **keywords).module
    assert ops(module)[SDPA] == 1
    assert not ops(module).keys() & {"softmax", "matmul", "einsum", "baddbmm"}
    return module


SPELLINGS = {
    "no scale": lambda q, k, v: (q @ k.transpose(-2, -1)).softmax(-1) @ v,
    "divided after": lambda q, k, v: torch.matmul(F.softmax(q @ k.mT / math.sqrt(q.size(-1)), dim=3), v),
    "queries scaled": lambda q, k, v: ((0.3 * q) @ k.permute(0, 1, 3, 2)).softmax(-1) @ v,
    "both scaled": lambda q, k, v: ((q / 3) @ (k.mT * 0.7) * 2).softmax(-1) @ v,
    "negative scale": lambda q, k, v: (q @ k.mT * -0.5).softmax(-1) @ v,
    "constant tensor scale": lambda q, k, v: (q @ k.mT / torch.full([], 2.0)).softmax(-1) @ v,
    "keys not transposed": lambda q, k, v: (q @ k).softmax(-1) @ v,
    "heads moved too": lambda q, k, v: (q @ k.permute(0, 2, 3, 1)).softmax(-1) @ v,
    "values first": lambda q, k, v: v @ (q.mT @ k).softmax(-1).mT,
    "eval dropout": lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5, training=False) @ v,
    "amax subtracted": lambda q, k, v: ((s := q @ k.mT) - s.amax(-1, keepdim=True).detach()).softmax(-1) @ v,
    "max subtracted": lambda q, k, v: ((s := q @ k.mT) - s.max(3, keepdim=True)[0]).softmax(-1) @ v,
    "shared keys": lambda q, k, v: (q @ k[:, :1].mT).softmax(-1) @ v[0, 0],
    "einsum": lambda q, k, v: torch.einsum(
        "b h i j, b h j d -> b h i d", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v
    ),
    "einsum, heads last": lambda q, k, v: torch.einsum(
        "nlhd,nhql->nqhd", v, torch.einsum("nkhd,nqhd->nhqk", k, q).softmax(-1)
    ),
    "einsum, one key head": lambda q, k, v: torch.einsum(
        "bhij,bjd->bhid", torch.einsum("bhid,bjd->bhij", q, k[0]).softmax(-1), v[0]
    ),
    "einsum, no arrow": lambda q, k, v: torch.einsum("...id,...jd", q, k).softmax(-1) @ v,
    "einsum, ellipsis": lambda q, k, v: torch.einsum("...id,...jd->...ij", q, k).softmax(-1) @ v,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_reach_the_fused_kernel(spelling):
    module = assert_fused(calling(SPELLINGS[spelling]), operands(), gradients=True)
    assert not ops(module).keys() & {"mul", "div"}
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        module(*operands())


@pytest.mark.parametrize("rank", [2, 3, 5])
def test_other_ranks_reach_the_fused_kernel(rank):
    inputs = (*operands(*[N] * rank), torch.randn([N] * (rank - 1)))
    module = assert_fused(attending(lambda self, scores, mask: scores / 2 + mask), inputs)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        module(*inputs)


@pytest.mark.parametrize("beta", [0, 0.5])
def test_baddbmm_with_heads_regrouped_around_the_mask(beta):
    def forward(self, q, k, v, mask):
        scores = self.slopes.baddbmm(q, k.transpose(1, 2), beta=beta, alpha=0.3).view(N, N, N, N) + mask
        return torch.bmm(scores.softmax(-1).view(N * N, N, N), v)

    slopes = torch.randn(N * N, 1, N) if beta else torch.full((N * N, 1, N), math.nan)
    assert_fused(Fn(forward, slopes=slopes), (*operands(N * N, N, N), additive()))


def test_a_mask_for_each_window():
    def scores(self, scores, mask):
        return ((scores + self.bias).view(2, 2, N, N, N) + mask[None, :, None]).view(N, N, N, N)

    assert_fused(attending(scores, bias=weight(N, N, N)), (*operands(), torch.randn(2, N, N)))


def test_multihead_attention_and_a_dispatched_graph():
    model = Fn(lambda self, x: self.attend(x, x, x)[0], attend=nn.MultiheadAttention(8, 2))
    assert_fused(model, (torch.randn(N, N, 8),), passes=None, target="portable")
    assert_fires(NAME, make_fx(SPELLINGS["divided after"])(*operands()), operands())


def test_cross_attention_with_dynamic_sizes():
    batch, queries, keys = (torch.export.Dim(name, min=2) for name in ("batch", "queries", "keys"))
    inputs = (
        torch.randn(2, 3, 5, 8),
        torch.randn(2, 3, 7, 8),
        torch.randn(2, 3, 7, 6),
        torch.randn(2, 1, 1, 7),
    )
    dims = {0: batch, 2: queries}, {0: batch, 2: keys}, {0: batch, 2: keys}, {0: batch, 3: keys}
    assert_fused(attending(lambda self, scores, mask: scores * 0.4 + mask), inputs, dynamic_shapes=dims)


def test_a_scale_that_depends_on_a_dynamic_size():
    dims = [{1: torch.export.Dim("length", min=2)}] * 3
    model = calling(lambda q, k, v: (q @ k.mT / k.shape[1]).softmax(-1) @ v)
    assert_fused(model, operands(3, 5, 6), dynamic_shapes=dims)


ADDENDS = {
    "mask first": lambda self, scores, mask: mask + scores * 0.5,
    "several": lambda self, scores, mask: scores / 2 + self.bias + mask + 1.5,
    "scaled with the scores": lambda self, scores, mask: (scores + self.bias) / 3 + mask,
    "alpha": lambda self, scores, mask: torch.sub(scores, self.bias, alpha=3) + mask,
    "boolean": lambda self, scores, mask: scores + (mask == 0),
    "in place": lambda self, scores, mask: scores.mul_(0.5).add_(mask),
    "scale for each head": lambda self, scores, mask: (scores + self.bias) * self.bias[:, :1, :1] + mask,
    "bias and fill": lambda self, scores, mask: (scores + self.bias).masked_fill(mask < 0, -1e4),
}


@pytest.mark.parametrize("kind", ADDENDS)
def test_addends(kind):
    assert_fused(attending(ADDENDS[kind], bias=weight(N, N, N)), (*operands(), additive()))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_fully_masked_row_of_an_additive_mask(dtype):
    assert_fused(attending(ADDENDS["mask first"]), (*operands(dtype=dtype), additive(dtype)))


FILLS = {
    "masked_fill": lambda fill: lambda self, scores, mask: (scores / 2).masked_fill(~mask, fill),
    "where": lambda fill: lambda self, scores, mask: torch.where(mask, scores, fill),
    "where, negated": lambda fill: lambda self, scores, mask: torch.where(~mask, torch.tensor(fill), scores),
    "two masks": lambda fill: (
        lambda self, scores, mask: scores.masked_fill(torch.ones(N, N).tril() == 0, -math.inf).masked_fill(
            ~mask, fill
        )
    ),
}


@pytest.mark.parametrize("fill", [-1e4, -1e9, -3e38, -math.inf])
@pytest.mark.parametrize("kind", FILLS)
def test_fills_with_a_fully_masked_row(kind, fill):
    q, k, v = operands()
    assert_fused(attending(FILLS[kind](fill)), (10 * q, 3 * k, v, shown()))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradients_through_a_filled_row(dtype):
    model = attending(FILLS["masked_fill"](torch.finfo(dtype).min))
    assert_fused(model, (*operands(dtype=dtype), shown()), gradients=True)


def test_a_weak_fill_hides_a_higher_score():
    q, k, v = operands()
    k[:, :, -1] *= 1e5
    assert_fused(attending(FILLS["where"](-1e4)), (q, k, v, torch.arange(N) < N - 1))


def test_a_constant_infinite_fill_becomes_a_boolean_mask():
    model = attending(
        lambda self, scores, mask: torch.where(self.shown, scores, -math.inf),
        shown=torch.ones(N, N).bool().triu(),
    )
    assert ops(assert_fused(model, operands())).keys() <= {SDPA, "unsqueeze"}


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
@pytest.mark.parametrize(
    "weights",
    [
        lambda q, k, mask: F.softmax(
            q @ k.mT / 2 + mask.to(q.dtype).clamp(min=-6e4), -1, dtype=torch.float32
        ),
        lambda q, k, mask: ((q @ k.mT).float() / 2 + mask).softmax(-1),
        lambda q, k, mask: (q.float() @ k.float().mT / 2 + mask).softmax(-1),
    ],
)
def test_upcast_softmax(weights, dtype):
    model = Fn(lambda self, q, k, v, mask: weights(q, k, mask).to(v.dtype) @ v)
    assert_fused(model, (*operands(dtype=dtype), additive()))


REFUSALS = {
    "not over the keys": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "outside user": lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights),
    "used by `amax`": lambda q, k, v: ((s := q @ k.mT) - s.amax(-2, keepdim=True)).softmax(-1) @ v,
    "dropout is active": lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5, training=True) @ v,
    "narrower dtype": lambda q, k, v: (q @ k.mT).half().softmax(-1).float() @ v,
    "key to key": lambda q, k, v: (q @ k.mT * v).softmax(-1) @ v,
    "not negative enough": lambda q, k, v: (q @ k.mT).masked_fill(v > 0, -5.0).softmax(-1) @ v,
    "may not be positive": lambda q, k, v: ((q @ k.mT).masked_fill(v > 0, -1e9) * -1).softmax(-1) @ v,
    "highest of a row": lambda q, k, v: ((q @ k.mT).masked_fill(v > 0, -1e4) + q).softmax(-1) @ v,
    "not a known number": lambda q, k, v: torch.where(v > 0, q @ k.mT, k).softmax(-1) @ v,
    "swamp": lambda q, k, v: (q @ k.mT - 1e20).softmax(-1) @ v,
    "batch axes": lambda q, k, v: (q[0] @ k[0].mT).softmax(-1) @ v,
    "mutation": lambda q, k, v: (q @ k.mT).softmax(-1) @ (k.add_(1) + v),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_near_misses(reason):
    assert_refused(NAME, calling(REFUSALS[reason]), operands(), reason)


def test_an_unknown_added_mask_is_refused_where_gradients_may_flow():
    model = attending(ADDENDS["mask first"])
    assert_refused(NAME, model, (*operands(), additive()), "other gradients", gradients=True)


def test_a_constant_causal_addend_is_fused_where_gradients_flow():
    model = attending(lambda self, scores, mask: scores + torch.full((N, N), -1e9).triu(1))
    assert_fused(model, operands(), gradients=True)


def test_a_write_after_the_queries_are_scaled():
    def forward(self, x):
        q = x * 0.5
        x.add_(1)
        return (q @ x.mT).softmax(-1) @ x

    assert_fires(NAME, Fn(forward), operands()[:1])


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
        lambda q, k, v: v @ (q @ k.mT).softmax(-1),
        lambda q, k, v: torch.tanh(q @ k.mT).softmax(-1) @ v,
        lambda q, k, v: (q[0] @ k[0].mT + v).softmax(-1) @ v,
        lambda q, k, v: (v - q @ k.mT).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).view(N, N, 2, 2 * N).softmax(-1).view(N, N, N, N) @ v,
        lambda q, k, v: ((q @ k.mT).softmax(-1) * q) @ v,
        lambda q, k, v: torch.einsum("bhij,bhid->bhjd", (q @ k.mT).softmax(-1), v),
    ],
)
def test_other_functions_do_not_match(function):
    assert_fires(NAME, calling(function), operands(), times=0)


def test_the_result_can_still_be_viewed():
    model = calling(lambda q, k, v: SPELLINGS["no scale"](q.transpose(1, 2), k, v).view(N, -1))
    assert_fused(model, operands())
