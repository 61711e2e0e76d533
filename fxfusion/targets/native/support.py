"""What oneDNN can run, and what it can do to a result before storing it."""

from __future__ import annotations

from typing import Any

import torch

from fxfusion import SKIP, Match, Reject, Value, call, capture, maybe, only_if, same_shape
from fxfusion.builtin.calls import example_shape, is_typed, why_unpackable
from fxfusion.ir.observers import nan_is_observed, zero_sign_is_observed
from fxfusion.targets.native.kernels import has_kernels_for

mkldnn = torch.ops.mkldnn

# These multiply x by something, as torch's own do. The others may turn NaN into a number, or give -0.0.
_FAITHFUL = ["silu", "gelu", "hardswish"]
_SCALARS = {"leaky_relu": ["negative_slope"], "hardtanh": ["min_val", "max_val"], "clamp": ["min", "max"]}
_ACTIVATIONS = [*_FAITHFUL, *_SCALARS, "relu", "sigmoid", "tanh", "hardsigmoid"]


def with_epilogue(layer: Any, residual: Any) -> Any:
    """The pattern activation(layer + residual), in which either step may be missing."""
    y = maybe(capture("layer", layer), lambda y: only_if(_read_once(y) + residual, _adds_alike))
    return maybe(y, lambda y: capture("activation", only_if(call(_ACTIVATIONS, _read_once(y)), _goes_inside)))


def _read_once(y: Any) -> Any:
    return only_if(y, lambda value: len(value.node.users) == 1)


def _adds_alike(add: Value) -> bool:
    return is_typed(add) and all(x.dtype == add.dtype and same_shape(x.shape, add.shape) for x in add.inputs)


def _goes_inside(activation: Value) -> bool:
    scalars = [activation[name] for name in _SCALARS.get(activation.op, ())]
    if not all(type(x) in (int, float) for x in scalars) or (scalars[1:] and not scalars[0] < scalars[1]):
        return False
    if activation.op in _FAITHFUL:
        return True
    # keeping_nan.py does not see a NaN that comes of an overflow on the way, which in float16 is likely.
    return not (
        activation.dtype == torch.float16 or nan_is_observed(activation) or zero_sign_is_observed(activation)
    )


def post_op(activation: Value | None) -> tuple[str, list[float], str]:
    """oneDNN's name, scalars and algorithm for an activation."""
    if activation is None:
        return "none", [], ""
    name = {"silu": "swish", "clamp": "hardtanh"}.get(activation.op, activation.op)
    scalars = [float(activation[each]) for each in _SCALARS.get(activation.op, ())]
    return name, scalars, activation.arguments.get("approximate", "")


def unsupported(layer: Value, weight: Value, bias: Value | None) -> str | None:
    """Why oneDNN cannot run this layer, or None if it can."""
    if problem := why_unpackable(layer, weight, bias):
        return problem
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return "oneDNN is not available, or is disabled, in this build of torch"
    if not has_kernels_for(layer.dtype):
        return f"oneDNN does not support {layer.dtype} on this CPU"
    if any(0 in example_shape(value) for value in (layer, *layer.inputs)):
        return "it has an empty operand"
    return None


def refusal(match: Match, problem: str) -> Any:
    """A layer's problem is reported once, and not again for each step of its epilogue."""
    return Reject(problem) if match["layer"] is match.outputs[0] else SKIP


def dense(bias: Any) -> Any:
    return bias if bias is None or bias.constant.is_contiguous() else bias.constant.contiguous()
