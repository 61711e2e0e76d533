"""activation(linear(x, w, b)) or linear(x, w, b) + residual is one call, on a weight that is packed once."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    FusionBasePass,
    Graph,
    Reject,
    SubgraphBoundary,
    SubgraphRewriter,
    Value,
)
from fxfusion.builtin.calls import example_shape
from fxfusion.targets.native.support import Epilogue, epilogue_of, mkldnn, unsupported

MKL_LINEAR = "mkl::_mkl_linear"
# A oneDNN call costs about 20 microseconds more than F.linear, which less work than this does not win back.
MIN_MULTIPLY_ADDS = 1 << 20
# With few rows, the time goes into reading the weight rather than into multiplying.
MIN_COUNTED_ROWS = 4
# A shared weight that is larger than this is not given a second, packed copy unless tuning asks for it.
MAX_COPIED_BYTES = 1 << 18


def _parts(layer: Value) -> tuple[Value, Value, Value | None]:
    if layer.op == MKL_LINEAR:
        return layer["X"], layer["ORI_W"], layer["B"]
    return layer["input"], layer["weight"], layer["bias"]


def _rows(x: Value) -> int:
    return math.prod(example_shape(x)[:-1])


def _unfit(layer: Value) -> str | None:
    x, weight, bias = _parts(layer)
    if problem := unsupported(layer, weight, bias):
        return problem
    if x.ndim < 2 or weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return "it is not a matrix product with one bias for each output"
    return None


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.MklLinear")
class MklLinear(FusionBasePass):
    """A linear becomes an MKL call on a weight that is packed for the example's number of rows.

    It is tried only with tune=True, because MKL needs the plain weight as well. The linear is on the CPU, in
    float32, with frozen weights.
    """

    optional = True

    def run(self, graph: Graph) -> Reject | None:
        if not self.context.tune or not torch.backends.mkl.is_available():
            return Reject("it is tried only with tune=True, where torch has MKL")
        rewriter = SubgraphRewriter(graph)
        for layer in graph.find("linear"):
            if _unfit(layer) is None and layer.dtype == torch.float32:
                rewriter.replace(
                    SubgraphBoundary([layer], outputs=[layer]), partial(self._lowered, *_parts(layer))
                )
        return None

    def _lowered(self, x: Value, weight: Value, bias: Value | None, *inputs: Value) -> Any:
        packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, _rows(x))
        return torch.ops.mkl._mkl_linear(x, packed, weight, _dense(bias), _rows(x))


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.OneDnnLinear")
class OneDnnLinear(FusionBasePass):
    """A linear becomes a oneDNN call on a packed weight, with the activation or the residual add after it inside.

    The linear is on the CPU with frozen weights, in float32 or in a 16-bit dtype that the CPU supports. Unless
    tune=True decides, it does a million multiply-adds or more, and a large weight that other ops read too, such
    as a tied embedding, is not packed. An activation that may lose a NaN stays outside unless every later op is
    known to hand a NaN on.
    """

    optional = True

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for layer in graph.find("linear", *[MKL_LINEAR] * torch.backends.mkl.is_available()):
            if problem := _unfit(layer) or self._too_small(layer):
                rewriter.reject(layer, problem)
                continue
            whole = epilogue_of(layer, relu_after_residual=False)
            for epilogue in [whole, Epilogue([layer])][: len(whole.nodes)]:
                boundary = SubgraphBoundary(epilogue.nodes, outputs=epilogue.nodes[-1:])
                if rewriter.replace(boundary, partial(self._lowered, layer, epilogue)):
                    break

    def _too_small(self, layer: Value) -> str | None:
        x, weight, _ = _parts(layer)
        work = max(_rows(x), MIN_COUNTED_ROWS) * weight.numel()
        return (
            None if self.context.tune or work >= MIN_MULTIPLY_ADDS else "it is too small to gain from oneDNN"
        )

    def _lowered(self, layer: Value, epilogue: Epilogue, *inputs: Value) -> Any:
        x, weight, bias = _parts(layer)
        shared = any(user.op not in ("linear", "mkldnn::_reorder_linear_weight") for user in weight.users)
        if self.context.tune or not shared or weight.numel() * weight.element_size() <= MAX_COPIED_BYTES:
            weight = mkldnn._reorder_linear_weight(weight, _rows(x))
        elif not weight.is_contiguous():
            return Reject("its weight is shared, and is not contiguous")
        if epilogue.residual is None:
            return mkldnn._linear_pointwise.default(x, weight, _dense(bias), *epilogue.activation)
        return mkldnn._linear_pointwise.binary(x, epilogue.residual, weight, _dense(bias), "add")


def _dense(bias: Any) -> Any:
    return bias if bias is None or bias.constant.is_contiguous() else bias.constant.contiguous()
