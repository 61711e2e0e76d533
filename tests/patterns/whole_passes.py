"""Five passes that use each word of the language, as a user writes them."""

import torch
import torch.nn.functional as F

from fxfusion import (
    REG_FUSION_PASS,
    Const,
    Each,
    PatternFusionPass,
    call,
    capture,
    chain,
    maybe,
    one_of,
    ops,
    pattern,
)


@REG_FUSION_PASS(default=False)
class FoldConvNorm(PatternFusionPass):
    @pattern
    def conv_norm(self, x, weight: Const):
        conv = capture("conv", call("conv2d", x, weight))
        return capture("norm", call("batch_norm", conv, training=False))

    def replacement(self, match):
        conv, norm = match["conv"], match["norm"]
        scale = norm["weight"] / (norm["running_var"] + norm["eps"]).sqrt()
        bias = norm["bias"] + scale * ((0 if conv["bias"] is None else conv["bias"]) - norm["running_mean"])
        return conv.with_args(weight=match["weight"] * scale.view(-1, 1, 1, 1), bias=bias)


@REG_FUSION_PASS(default=False)
class ConvBlock(PatternFusionPass):
    @pattern
    def block(self, x, residual):
        y = maybe(call(ops.CONV, x), lambda y: call("batch_norm", y))
        y = maybe(y, lambda y: y + residual)
        return maybe(y, lambda y: capture("activation", call(ops.ACTIVATION, y)))

    def replacement(self, match):
        return match.fuse()


@REG_FUSION_PASS(default=False)
class AddNorm(PatternFusionPass):
    @pattern
    def add_norm(self, x, residual, weight, eps: float):
        total = x + residual
        mean = one_of(total**2, total * total).mean(-1, keepdim=True) + eps
        return weight * one_of(total * mean.rsqrt(), total / mean.sqrt()), total

    def replacement(self, match):
        return match.fuse()


@REG_FUSION_PASS(default=False)
class JoinLinears(PatternFusionPass):
    @pattern
    def siblings(self, x, weight: Each[Const], bias: Each[Const]):
        return F.linear(x, weight, bias)

    def replacement(self, match):
        joined = F.linear(match["x"], torch.cat(match["weight"]), torch.cat(match["bias"]))
        return joined.split([weight.shape[0] for weight in match["weight"]], -1)


@REG_FUSION_PASS(default=False)
class SumOfViews(PatternFusionPass):
    @pattern
    def total(self, x):
        return chain(x, lambda y: call(ops.RESHAPE | ops.TRANSPOSE, y), at_least=1).sum()

    def replacement(self, match):
        return match["x"].sum()
