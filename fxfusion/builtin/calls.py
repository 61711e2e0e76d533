"""Questions about calls that several families of passes ask."""

from typing import Any

import torch

from fxfusion import Value, ops


def is_typed(node: Value) -> bool:
    """True for a call that is still in the graph, with the shapes of its result and operands known."""
    return not node.erased and node.is_tensor and all(operand.is_tensor for operand in node.inputs)


def is_pointwise(node: Value) -> bool:
    return node.op in ops.POINTWISE and node.is_pure


def is_activation(node: Value) -> bool:
    """True for a function of each element of the first operand alone."""
    if not is_pointwise(node) or not isinstance(node.args[0], Value):
        return False
    return sum(isinstance(arg, Value) for arg in node.arguments.values()) == 1


def only_user(value: Value) -> Value | None:
    """The one call that reads the value, if that is pure and gives one tensor."""
    users = value.users
    return users[0] if len(users) == 1 and users[0].is_pure and users[0].is_tensor else None


def call_like(node: Any, *args: Any) -> Any:
    return node.node.target(*args, **node.node.kwargs)


def example_shape(value: Value) -> list[int]:
    """The shape for the example inputs, which is all that a bet on speed can go by."""
    return [size if isinstance(size, int) else size.node.hint or 1 for size in value.shape]


def bias_of(layer: Value) -> torch.Tensor:
    weight = layer["weight"].constant
    return weight.new_zeros(len(weight)) if layer["bias"] is None else layer["bias"].constant


def why_unpackable(layer: Value, *weights: Value | None) -> str | None:
    """Why no CPU kernel can be given a form of these weights that is made once, or None if one can."""
    if not is_typed(layer):
        return "its shapes are not known"
    if layer.device.type != "cpu":
        return f"the kernel runs on the CPU, and this is on {layer.device}"
    if layer.graph.parent is not None:
        return "it is inside a branch or a region, where its weight is an operand and cannot be packed once"
    if any(weight is not None and weight.constant is None for weight in weights):
        return "its weights are not frozen constants"
    return None
