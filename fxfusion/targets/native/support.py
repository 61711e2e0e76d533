"""What oneDNN can run, and what it can do to a result before storing it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from fxfusion import Value, same_shape
from fxfusion.builtin.calls import example_shape, only_user
from fxfusion.ir.observers import nan_is_observed, zero_sign_is_observed
from fxfusion.targets.native.kernels import has_kernels_for

mkldnn = torch.ops.mkldnn

_PLAIN_ACTIVATIONS = {
    "relu": "relu",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
    "silu": "swish",
    "hardswish": "hardswish",
    "hardsigmoid": "hardsigmoid",
}


def unsupported(layer: Value, weight: Value, bias: Value | None) -> str | None:
    """Why oneDNN cannot run this layer, or None if it can."""
    if not all(value.is_tensor for value in (layer, *layer.inputs)):
        return "its shapes are not known"
    if layer.device.type != "cpu":
        return f"oneDNN runs on the CPU, and this is on {layer.device}"
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return "oneDNN is not available, or is disabled, in this build of torch"
    if not has_kernels_for(layer.dtype):
        return f"oneDNN does not support {layer.dtype} on this CPU"
    if layer.graph.parent is not None:
        return "it is inside a branch or a region, where its weight is an operand and cannot be packed once"
    if weight.constant is None or (bias is not None and bias.constant is None):
        return "its weights are not frozen constants"
    if any(0 in example_shape(value) for value in (layer, *layer.inputs)):
        return "it has an empty operand"
    return None


@dataclass
class Epilogue:
    """The calls after a layer that its kernel can take in."""

    nodes: list[Value]  # the layer, and those calls
    residual: Value | None = None
    activation: tuple[str, list[float], str] = ("none", [], "")  # oneDNN's name, scalars and algorithm


def _may_go_inside(activation: Value) -> bool:
    """Some of oneDNN's activations turn NaN into a number, and its ReLU may give -0.0."""
    # These multiply x by something, as torch's own do.
    if activation.op in ("silu", "gelu", "hardswish"):
        return True
    return not (nan_is_observed(activation) or zero_sign_is_observed(activation))


def epilogue_of(layer: Value, relu_after_residual: bool) -> Epilogue:
    epilogue = Epilogue([layer])
    user = only_user(layer)
    if user is not None and (residual := _residual(layer, user)) is not None:
        epilogue = Epilogue([layer, user], residual)
        user = only_user(user)
        if user is None or user.op != "relu" or not relu_after_residual:
            return epilogue
    if user is not None and (activation := _activation(user)) and _may_go_inside(user):
        epilogue.nodes.append(user)
        epilogue.activation = activation
    return epilogue


def _residual(layer: Value, add: Value) -> Value | None:
    if add.op != "add" or add["alpha"] != 1:
        return None
    other = add["other"] if add["input"] is layer else add["input"]
    fits = isinstance(other, Value) and other is not layer and other.is_tensor and other.dtype == layer.dtype
    return other if fits and same_shape(other.shape, layer.shape) else None


def _activation(node: Value) -> tuple[str, list[float], str] | None:
    def numbers(*names: str) -> Any:
        given = [node[name] for name in names]
        return [float(x) for x in given] if all(type(x) in (int, float) for x in given) else None

    if node.op in _PLAIN_ACTIVATIONS:
        return _PLAIN_ACTIVATIONS[node.op], [], ""
    if node.op == "gelu":
        return "gelu", [], node["approximate"]
    if node.op == "leaky_relu" and (slope := numbers("negative_slope")):
        return "leaky_relu", slope, ""
    if node.op in ("hardtanh", "clamp"):
        bounds = numbers("min_val", "max_val") if node.op == "hardtanh" else numbers("min", "max")
        return ("hardtanh", bounds, "") if bounds and bounds[0] < bounds[1] else None
    return None
