"""Kernels that write to parts of one tensor, as a rotary embedding does to q and k, through every entry point."""

import pytest
import torch
from helpers import Fn
from kernels_with_writes import calls, double, double_relu, kernel
from torch import Tensor
from torch._inductor import config
from torch.testing import assert_close

import fxfusion
from fxfusion import REG_FUSION_PASS, PatternFusionPass, pattern
from fxfusion.targets.codegen.runtime.compiler import why_no_compiler
from fxfusion.testing import assert_fires, check_pass

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
needs_inductor = pytest.mark.skipif(bool(why_no_compiler()), reason="needs a C compiler")


@kernel("q", "k")
def rotate(q: Tensor, k: Tensor | None) -> None:
    q.mul_(2)
    if k is not None:
        k.mul_(3)


@kernel("q", "k", "cache")
def rotate_store(q: Tensor, k: Tensor | None, cache: Tensor, v: Tensor | None = None) -> None:
    calls.append("rotate_store")
    rotate(q, k)
    double(cache, k if v is None else v)


@kernel("out")
def narrowed(out: Tensor, x: Tensor) -> None:
    out.copy_(x)


@kernel("out")
def double_narrowed(out: Tensor, x: Tensor) -> None:
    calls.append("double_narrowed")
    out.copy_(x * 2)


class OnParts(PatternFusionPass):
    @pattern
    def unfused(self, q, k, cache):
        rotate(q, k)
        double(cache, k)
        return q

    def replacement(self, match):
        rotate_store(match["q"], match["k"], match["cache"])
        return match["q"]


class OnWhole(PatternFusionPass):
    @pattern
    def unfused(self, qkv, cache):
        q, k, _ = qkv.split(4, -1)
        rotate(q, k)
        double(cache, k)
        return q, k

    def replacement(self, match):
        q, k, _ = match["qkv"].split(4, -1)
        rotate_store(q, k, match["cache"])
        return q, k


class SkipsScratch(PatternFusionPass):
    @pattern
    def unfused(self, out, scratch, x):
        double(scratch, x)
        narrowed(out, scratch)
        return out

    def replacement(self, match):
        double_narrowed(match["out"], match["x"])
        return match["out"]


def attention(m, x, cache):
    q, k, v = x.sin().split(4, -1)
    rotate(q, k)
    double(cache, k)
    return torch.cat([q, k, v], -1) + 1


def padded_float8(m, x):
    torch.ops.writing.double(out=(scratch := torch.empty_like(x)), x=x)
    out = torch.zeros_like(scratch, dtype=torch.float8_e4m3fn).repeat(2, 1)
    narrowed(out[1 : x.shape[0] + 1], scratch)
    return out


def run(entry, fuse, model, inputs):
    passes = [REG_FUSION_PASS(default=False)(fuse)]
    if entry == "optimize":
        return fxfusion.optimize(model, inputs, passes=passes)(*inputs)
    if entry == "backend":
        return torch.compile(model, backend="fxfusion", options={"passes": passes})(*inputs)
    with config.patch({entry: fxfusion.inductor_pass(passes), "force_disable_caches": True}):
        return torch.compile(model)(*inputs)


@pytest.mark.filterwarnings("ignore:.*force_disable_caches")
@pytest.mark.parametrize(
    "entry",
    [
        "optimize",
        "backend",
        pytest.param("pre_grad_custom_pass", marks=needs_inductor),
        pytest.param("post_grad_custom_pre_pass", marks=needs_inductor),
    ],
)
@pytest.mark.parametrize(
    ("fuse", "forward", "shapes", "fused"),
    [
        (OnParts, attention, [(2, 12), (2, 4)], "rotate_store"),
        (OnWhole, attention, [(2, 12), (2, 4)], "rotate_store"),
        (SkipsScratch, padded_float8, [(3, 8)], "double_narrowed"),
    ],
)
@torch.no_grad()
def test_each_part_gets_its_own_contents(entry, fuse, forward, shapes, fused):
    model, theirs = Fn(forward), [*map(torch.randn, shapes)]
    ours = [x.clone() for x in theirs]
    calls.clear()
    assert_close((run(entry, fuse, model, ours).float(), ours), (model(*theirs).float(), theirs))
    assert calls[-1] == fused


def test_an_optional_operand_that_is_written_may_be_none():
    @REG_FUSION_PASS()
    class Optional(PatternFusionPass):
        @pattern
        def unfused(self, q, k: Tensor | None, cache, v):
            rotate(q, k)
            double(cache, v)
            return cache + q

        def replacement(self, match):
            rotate_store(*(match[name] for name in ("q", "k", "cache", "v")))
            return match["cache"] + match["q"]

    def forward(m, q, cache, v, k=None):
        rotate(q := q.sin(), k)
        double(cache, v)
        return cache + q

    for count in (3, 4):
        assert_fires(
            Optional,
            Fn(forward if count == 4 else lambda m, q, cache, v: forward(m, q, cache, v)),
            tuple(torch.randn(2, 4) for _ in range(count)),
        )


def test_check_pass_makes_scratch_buffers():
    assert check_pass(REG_FUSION_PASS()(SkipsScratch), cases=5) == 5

    class Wrong(SkipsScratch):
        def replacement(self, match):
            double_relu(match["out"], match["x"])
            return match["out"]

    with pytest.raises(AssertionError, match="Wrong is wrong"):
        check_pass(REG_FUSION_PASS()(Wrong), cases=5)


def test_passes_over_scratch_buffers_share_out_the_sizes():
    def ranged(name, low, high):
        body = {"meet_requirements": lambda self, match: low < match["x"].shape[0] <= high}
        return REG_FUSION_PASS()(type(name, (SkipsScratch,), body))

    def forward(m, x):
        double(scratch := torch.empty_like(x), x)
        narrowed(out := torch.empty_like(x), scratch)
        return out

    passes, dims = [ranged("Few", 0, 4), ranged("More", 4, 8)], ({0: torch.export.Dim("tokens")},)
    fast = fxfusion.optimize(Fn(forward), torch.randn(6, 8), None, dims, passes=passes)
    for tokens, launches in ((3, 1), (8, 1), (9, 0)):
        calls.clear()
        assert_close(fast(x := torch.randn(tokens, 8)), x * 2)
        assert len(calls) == launches
