"""Questions about calls that several families of passes ask."""

from __future__ import annotations

from typing import Any

import torch

from fxfusion import Value

# torch does not tag all of these as pointwise.
_ACTIVATIONS = frozenset({
    "celu", "elu", "gelu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "log_sigmoid",
    "mish", "selu", "silu", "softplus", "softshrink", "threshold",
})  # fmt: skip


def is_typed(node: Value) -> bool:
    """True for a call that is still in the graph, with the shapes of its result and operands known."""
    return not node.erased and node.is_tensor and all(operand.is_tensor for operand in node.inputs)


def is_pointwise(node: Any) -> bool:
    if not node.is_pure or node.op in ("getitem", "clone"):
        return False
    return node.op in _ACTIVATIONS or torch.Tag.pointwise in node.node.target.tags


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
