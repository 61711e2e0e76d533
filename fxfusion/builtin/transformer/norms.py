"""rms_norm(x) = x / sqrt(mean(x ** 2) + eps), and layer_norm(x) = rms_norm(x - mean(x))."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    FusionBasePass,
    Graph,
    Match,
    PatternFusionPass,
    Reject,
    SubgraphBoundary,
    SubgraphRewriter,
    Value,
    capture,
    pattern,
    same_shape,
)
from fxfusion.builtin.transformer.moments import Quotient, average, quotients, reduced_axes
from fxfusion.builtin.transformer.operands import both_orders, is_call, is_cast, number


@dataclass
class Normalised:
    """The value that a quotient normalises, with the norm's further calls and reductions."""

    x: Value
    nodes: list[Value]
    reductions: list[Value]


class _Norm(FusionBasePass):
    fused: ClassVar[Callable[..., Any]]

    def normalised(self, numerator: Value, quotient: Quotient) -> Normalised | None:
        raise NotImplementedError

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for quotient in quotients(graph):
            # gain * x / root multiplies first.
            readings = [(quotient.numerator, None)]
            readings += both_orders(quotient.numerator) if is_call(quotient.numerator, "mul") else []
            for numerator, gain in readings:
                if isinstance(numerator, Value) and (found := self.normalised(numerator, quotient)):
                    self._fuse(rewriter, quotient, found, gain)
                    break

    def _fuse(self, rewriter: SubgraphRewriter, quotient: Quotient, found: Normalised, gain: Any) -> None:
        x, result = found.x, quotient.result
        if problem := _problem(quotient, found):
            rewriter.reject(result, problem)
            return
        nodes = [*found.nodes, *quotient.nodes, *([] if gain is None else [quotient.numerator])]
        dtype = quotient.operand.dtype
        # The fused ops work in float32 themselves, so casts up to it and back again can go.
        narrow = x["input"] if _is_upcast(x) and not x["input"].is_written else x
        last = result.users[0] if len(result.users) == 1 else result
        if gain is None and is_cast(last) and last.dtype == narrow.dtype and dtype == torch.float32:
            x, result, dtype = narrow, last, narrow.dtype
            nodes.append(last)
        axes = reduced_axes(quotient.reduction)
        shape, is_last = [x.shape[axis] for axis in axes], axes[-1] == x.ndim - 1

        def fused(*inputs: Value) -> Any:
            operand = x.to(dtype) if is_last else x.to(dtype).movedim(axes[0], -1)
            norm = type(self).fused(operand, shape, eps=quotient.eps)
            norm = norm if is_last else norm.movedim(-1, axes[0])
            return norm if gain is None else norm * gain

        rewriter.replace(SubgraphBoundary(nodes, outputs=[result]), fused)


def _is_upcast(value: Value) -> bool:
    widens = is_cast(value) and value.dtype == torch.float32 and value["input"].element_size() == 2
    return widens and not value.is_written


def _problem(quotient: Quotient, found: Normalised) -> str | None:
    axes, rank = reduced_axes(quotient.reduction), found.x.ndim
    reductions = [quotient.reduction, *found.reductions]
    if quotient.eps_is_outside:
        return "epsilon is added outside the root"
    if quotient.of_variance and number(quotient.reduction["correction"]) != 0:
        return "the variance is unbiased, and a norm's is not"
    if any(reduced_axes(reduction) != axes for reduction in reductions):
        return "the mean and the variance are over different axes"
    if not axes or (len(axes) > 1 and axes != list(range(rank - len(axes), rank))):
        return "the statistics are over neither one axis nor the last axes"
    if len(axes) < rank and not all(reduction["keepdim"] for reduction in reductions):
        return "without keepdim the statistics broadcast along other axes"
    return None


def _centred(value: Value) -> Normalised | None:
    """Reads ``x - mean(x)``."""
    if not is_call(value, "sub") or number(value["alpha"]) != 1 or not (mean := average(value["other"])):
        return None
    x = value["input"]
    return Normalised(x, [*mean.nodes, value], [mean.reduction]) if mean.operand is x else None


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.LayerNorm")
class LayerNorm(_Norm):
    """(x - mean(x)) / sqrt(var(x) + eps) is layer_norm(x), in any usual spelling.

    The statistics are over the same last axes, or over any one axis, which is moved there and back. The
    variance is the biased one, and eps is a number inside the root. Casts from a 16-bit dtype to float32 and
    back become part of the op.
    """

    fused = F.layer_norm

    def normalised(self, numerator: Value, quotient: Quotient) -> Normalised | None:
        if (top := _centred(numerator)) is None:
            return None
        if quotient.of_variance and quotient.operand is top.x:
            return top
        if (bottom := _centred(quotient.operand)) is None or bottom.x is not top.x:
            return None
        twins = [
            factor
            for node in quotient.nodes
            for factor in node.inputs
            if factor.call_key == numerator.call_key
        ]
        return Normalised(top.x, [*top.nodes, *bottom.nodes, *twins], top.reductions + bottom.reductions)


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.RMSNorm")
class RMSNorm(_Norm):
    """x / sqrt(mean(x ** 2) + eps) is rms_norm(x), with the square and the root in any usual spelling.

    The mean is over the last axes, or over any one axis, which is moved there and back, and eps is a number
    inside the root. Casts from a 16-bit dtype to float32, of x or only under the mean, and back become part
    of the op.
    """

    fused = F.rms_norm

    def normalised(self, numerator: Value, quotient: Quotient) -> Normalised | None:
        operand = quotient.operand
        upcast = _is_upcast(operand) and operand["input"] is numerator and not numerator.is_written
        if quotient.of_variance or not (operand is numerator or upcast):
            return None
        return Normalised(numerator, [], [])


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.NormAffine")
class NormAffine(PatternFusionPass):
    """norm(x) * gain + shift is the layer_norm or rms_norm with that weight and bias.

    The norm has no weight or bias in that place yet, and the gain or shift has the dtype of x and one element
    for each normalised position.
    """

    recursive = True  # first the gain, then the shift

    @pattern
    def layer_norm_gain(self, x: Tensor, shape: list[int], eps: float, gain: Tensor) -> Any:
        return capture("norm", torch.layer_norm(x, shape, None, None, eps)) * gain

    @pattern
    def layer_norm_shift(
        self, x: Tensor, shape: list[int], weight: Tensor | None, eps: float, shift: Tensor
    ) -> Any:
        return capture("norm", torch.layer_norm(x, shape, weight, None, eps)) + shift

    @pattern
    def rms_norm_gain(self, x: Tensor, shape: list[int], eps: float | None, gain: Tensor) -> Any:
        return capture("norm", torch.rms_norm(x, shape, None, eps)) * gain

    def meet_requirements(self, match: Match) -> Any:
        x, shape, operand = match["x"], match["shape"], match.get("gain", match.get("shift"))
        if not same_shape(operand.shape, (*[1] * (operand.ndim - len(shape)), *shape)):
            return Reject("the gain or shift does not have one element for each normalised position")
        return all(value.dtype == x.dtype for value in match.inputs) or Reject(
            "the gain or shift has another dtype than the norm's input"
        )

    def replacement(self, match: Match) -> Any:
        x, shape, eps, operand = (
            match["x"],
            match["shape"],
            match["eps"],
            match.get("gain", match.get("shift")),
        )
        operand = operand if operand.ndim == len(shape) else operand.reshape(shape)
        if "shift" in match:
            return F.layer_norm(x, shape, match["weight"], operand, eps)
        return (F.rms_norm if match["norm"].op == "rms_norm" else F.layer_norm)(x, shape, operand, eps=eps)
