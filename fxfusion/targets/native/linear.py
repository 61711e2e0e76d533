"""activation(linear(x, w, b)) or linear(x, w, b) + residual is one call, on a weight that is packed once."""

from __future__ import annotations

import math
from typing import Any

import torch

from fxfusion import (
    REG_FUSION_PASS,
    SKIP,
    CustomPassStage,
    Graph,
    Match,
    PatternFusionPass,
    Reject,
    Value,
    call,
    one_of,
    pattern,
)
from fxfusion.builtin.calls import example_shape
from fxfusion.targets.native.support import dense, mkldnn, post_op, refusal, unsupported, with_epilogue

# A oneDNN call costs about 20 microseconds more than F.linear, which less work than this does not win back.
MIN_MULTIPLY_ADDS = 1 << 20
# With few rows, the time goes into reading the weight rather than into multiplying.
MIN_COUNTED_ROWS = 4
# A shared weight that is larger than this is not given a second, packed copy unless tuning asks for it.
MAX_COPIED_BYTES = 1 << 18


def _rows(x: Value) -> int:
    return math.prod(example_shape(x)[:-1])


def _unfit(layer: Value, match: Match) -> str | None:
    weight, bias = match["weight"], match["bias"]
    if problem := unsupported(layer, weight, bias):
        return problem
    if match["x"].ndim < 2 or weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return "it is not a matrix product with one bias for each output"
    return None


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.MklLinear")
class MklLinear(PatternFusionPass):
    """A linear becomes an MKL call on a weight that is packed for the example's number of rows.

    It is tried only with tune=True, because MKL needs the plain weight as well. The linear is on the CPU, in
    float32, with frozen weights.
    """

    optional = True

    def applies_to(self, graph: Graph) -> Any:
        tried = self.context.tune and torch.backends.mkl.is_available()
        return tried or Reject("it is tried only with tune=True, where torch has MKL")

    @pattern
    def linear(self, x: Value, weight: Value, bias: Value | None) -> Any:
        return call("linear", x, weight, bias)

    def meet_requirements(self, match: Match) -> Any:
        (layer,) = match.outputs
        return (_unfit(layer, match) is None and layer.dtype == torch.float32) or SKIP

    def replacement(self, match: Match) -> Any:
        x, weight = match["x"], match["weight"]
        packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, _rows(x))
        return torch.ops.mkl._mkl_linear(x, packed, weight, dense(match["bias"]), _rows(x))


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.OneDnnLinear")
class OneDnnLinear(PatternFusionPass):
    """A linear becomes a oneDNN call on a packed weight, with the activation or the residual add after it inside.

    The linear is on the CPU with frozen weights, in float32 or in a 16-bit dtype that the CPU supports. Unless
    tune=True decides, it does a million multiply-adds or more, and a large weight that other ops read too, such
    as a tied embedding, is not packed. An activation that may lose a NaN is applied outside in a call that meets
    one, and always unless every later op is known to hand a NaN on.
    """

    optional = True

    @pattern
    def linear(self, x: Value, weight: Value, bias: Value | None, residual: Value) -> Any:
        layer = call("linear", x, weight, bias)
        if torch.backends.mkl.is_available():
            layer = one_of(layer, call("mkl::_mkl_linear", x, ORI_W=weight, B=bias))
        return with_epilogue(layer, residual)

    def meet_requirements(self, match: Match) -> Any:
        if problem := _unfit(match["layer"], match):
            return refusal(match, problem)
        work = max(_rows(match["x"]), MIN_COUNTED_ROWS) * match["weight"].numel()
        if work < MIN_MULTIPLY_ADDS and not self.context.tune:
            return refusal(match, "it is too small to gain from oneDNN")
        return SKIP if "residual" in match and "activation" in match else True

    def replacement(self, match: Match) -> Any:
        x, weight, bias = match["x"], match["weight"], dense(match["bias"])
        shared = any(user.op not in ("linear", "mkldnn::_reorder_linear_weight") for user in weight.users)
        if self.context.tune or not shared or weight.numel() * weight.element_size() <= MAX_COPIED_BYTES:
            weight = mkldnn._reorder_linear_weight(weight, _rows(x))
        elif not weight.is_contiguous():
            return Reject("its weight is shared, and is not contiguous")
        if "residual" in match:
            return mkldnn._linear_pointwise.binary(x, match["residual"], weight, bias, "add")
        return mkldnn._linear_pointwise.default(x, weight, bias, *post_op(match.get("activation")))
