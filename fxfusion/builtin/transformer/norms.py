"""rms_norm(x) = x / sqrt(mean(x ** 2) + eps), and layer_norm(x) = rms_norm(x - mean(x))."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfusion import (
    REG_FUSION_PASS,
    SKIP,
    CustomPassStage,
    Match,
    PatternFusionPass,
    PatternMatcherConfig,
    Reject,
    Value,
    call,
    capture,
    may_outlive,
    maybe,
    one_of,
    only_if,
    ops,
    pattern,
    same_shape,
)
from fxfusion.builtin.transformer.operands import is_cast, number


def _axes(reduction: Value) -> list[int]:
    rank = reduction["input"].ndim
    return sorted(axis % rank for axis in reduction["dim"] or range(rank)) if rank else []


def _mean(x: Any) -> Any:
    def reduced(op: str) -> Any:
        return only_if(call(op, x), lambda result: result.dtype == result["input"].dtype)

    def by_their_count(quotient: Value) -> bool:
        total, count = quotient["input"], quotient["other"]
        summed = math.prod(total["input"].shape[axis] for axis in _axes(total))
        return type(count) is int and same_shape([count], [summed])

    written_out = only_if(call("div", reduced("sum"), rounding_mode=None), by_their_count)
    return one_of(reduced("mean"), written_out, call("var_mean", x)[1])


def _widened(x: Any) -> Any:
    def is_upcast(cast: Value) -> bool:
        widens = is_cast(cast) and cast.dtype == torch.float32 and cast["input"].element_size() == 2
        return widens and not cast.is_written and not cast["input"].is_written

    return capture("wide", maybe(x, lambda x: may_outlive(only_if(call("to", x), is_upcast))))


def _normalised(top: Any, gain: Any, moment: Any, eps: Any) -> Any:
    """gain * top / sqrt(moment + eps), where gain and eps are optional, and then perhaps a cast."""
    top = maybe(top, lambda top: top * gain)
    moment = maybe(moment, lambda moment: moment + only_if(eps, lambda eps: number(eps) is not None))
    root, inverse = one_of(moment.sqrt(), moment**0.5), one_of(moment.rsqrt(), moment**-0.5)
    root = maybe(root, lambda root: capture("eps outside", call("add", root)))
    root, inverse = (
        one_of(root, inverse.reciprocal(), 1 / inverse),
        one_of(inverse, root.reciprocal(), 1 / root),
    )
    quotient = one_of(inverse * top, top / root)
    cast = only_if(call("to", quotient), lambda cast: is_cast(cast) and len(cast["input"].users) == 1)
    return one_of(capture("cast", cast), quotient)


def _reductions(match: Match) -> list[Value]:
    return [node for node in match.nodes if node.op in ops.REDUCTION]


class _Norm(PatternFusionPass):
    config = PatternMatcherConfig(rtol=0)
    fused: ClassVar[Callable[..., Any]]

    def meet_requirements(self, match: Match) -> Any:
        x, reductions = match["x"], _reductions(match)
        # The fused ops work in float32 themselves, so only a cast back from that can go.
        casts_back = (match["wide"].dtype, match.outputs[0].dtype) == (torch.float32, x.dtype)
        if not x.is_floating_point() or ("cast" in match and ("gain" in match or not casts_back)):
            return SKIP
        axes = _axes(reductions[0])
        if "eps outside" in match:
            return Reject("epsilon is added outside the root")
        if "variance" in match and number(match["variance"]["correction"]) != 0:
            return Reject("the variance is unbiased, and a norm's is not")
        if any(_axes(reduction) != axes for reduction in reductions):
            return Reject("the mean and the variance are over different axes")
        if not axes or (len(axes) > 1 and axes != list(range(x.ndim - len(axes), x.ndim))):
            return Reject("the statistics are over neither one axis nor the last axes")
        if len(axes) < x.ndim and not all(reduction["keepdim"] for reduction in reductions):
            return Reject("without keepdim the statistics broadcast along other axes")
        return True

    def replacement(self, match: Match) -> Any:
        x, axes = match["x" if "cast" in match else "wide"], _axes(_reductions(match)[0])
        shape, eps = [x.shape[axis] for axis in axes], number(match.get("eps", 0))
        if axes[-1] == x.ndim - 1:
            norm = type(self).fused(x, shape, eps=eps)
        else:
            norm = type(self).fused(x.movedim(axes[0], -1), shape, eps=eps).movedim(-1, axes[0])
        return norm * match["gain"] if "gain" in match else norm


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.LayerNorm")
class LayerNorm(_Norm):
    """(x - mean(x)) / sqrt(var(x) + eps) is layer_norm(x), in any usual spelling.

    The statistics are over the same last axes, or over any one axis, which is moved there and back. The
    variance is the biased one, and eps is a number inside the root. Casts from a 16-bit dtype to float32 and
    back become part of the op.
    """

    fused = F.layer_norm

    @pattern
    def layer_norm(self, x: Tensor, gain: Tensor | float, eps: Tensor | float) -> Any:
        x = _widened(x)
        top, first, second = (x - _mean(x) for _ in range(3))  # a model may centre x anew for each use
        var, var_mean = (capture("variance", call(op, one_of(x, first))) for op in ("var", "var_mean"))
        return _normalised(top, gain, one_of(_mean(one_of(first**2, first * second)), var, var_mean[0]), eps)


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.RMSNorm")
class RMSNorm(_Norm):
    """x / sqrt(mean(x ** 2) + eps) is rms_norm(x), with the square and the root in any usual spelling.

    The mean is over the last axes, or over any one axis, which is moved there and back, and eps is a number
    inside the root. Casts from a 16-bit dtype to float32, of x or only under the mean, and back become part
    of the op.
    """

    fused = F.rms_norm

    @pattern
    def rms_norm(self, x: Tensor, gain: Tensor | float, eps: Tensor | float) -> Any:
        wide = _widened(x)
        return _normalised(one_of(wide, x), gain, _mean(one_of(wide**2, wide * wide)), eps)


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.NormAffine")
class NormAffine(PatternFusionPass):
    """norm(x) * gain + shift is the layer_norm or rms_norm with that weight and bias.

    The norm has no weight or bias in that place yet, and the gain or shift has the dtype of x and one element
    for each normalised position.
    """

    recursive = True  # first the gain, then the shift

    @pattern
    def gain(self, x: Tensor, operand: Tensor) -> Any:
        plain = one_of(call("layer_norm", x, weight=None, bias=None), call("rms_norm", x, weight=None))
        return capture("norm", plain) * operand

    @pattern
    def shift(self, x: Tensor, operand: Tensor) -> Any:
        return capture("norm", call("layer_norm", x, bias=None)) + operand

    def meet_requirements(self, match: Match) -> Any:
        operand, shape = match["operand"], match["norm"]["normalized_shape"]
        if not same_shape(operand.shape, (*[1] * (operand.ndim - len(shape)), *shape)):
            return Reject("the gain or shift does not have one element for each normalised position")
        if any(value.dtype != match["x"].dtype for value in match.inputs):
            return Reject("the gain or shift has another dtype than the norm's input")
        return True

    def replacement(self, match: Match) -> Any:
        norm, operand, shape = match["norm"], match["operand"], match["norm"]["normalized_shape"]
        operand = operand if operand.ndim == len(shape) else operand.reshape(shape)
        return (
            norm.with_args(weight=operand) if match.outputs[0].op == "mul" else norm.with_args(bias=operand)
        )
