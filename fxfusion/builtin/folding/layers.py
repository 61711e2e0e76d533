"""One view of every op that applies a weight to the channels of its input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxfusion import Value, ops
from fxfusion.builtin.folding.numerics import scaled

_OPERANDS = {
    **dict.fromkeys((*ops.CONV, *ops.CONV_TRANSPOSE, "linear"), ("input", "weight", "bias")),
    "addmm": ("mat1", "mat2", "input"),
    "matmul": ("input", "other", "bias"),
}


@dataclass(frozen=True, eq=False)
class Layer:
    """A conv, a transposed conv, a linear, or an addmm or matmul whose right operand is a matrix."""

    node: Value
    input: Value
    weight: Value
    bias: Value | None

    @classmethod
    def of(cls, node: Value) -> Layer | None:
        if node.op not in _OPERANDS or not all(value.is_tensor for value in (node, *node.inputs)):
            return None
        given = node.arguments
        if any(
            type(number := given.get(name, 1)) not in (int, float) or number != 1
            for name in ("alpha", "beta")
        ):
            return None
        x, weight, bias = _OPERANDS[node.op]
        layer = cls(node, given[x], given[weight], given.get(bias))
        if not node.dtype.is_floating_point or any(value.dtype != node.dtype for value in node.inputs):
            return None
        empty = any(type(size) is int and size == 0 for size in layer.weight.shape)
        return layer if not empty and (layer.is_conv or layer.weight.ndim == 2) else None

    @property
    def is_conv(self) -> bool:
        return self.node.op in ops.CONV or self.node.op in ops.CONV_TRANSPOSE

    @property
    def axis(self) -> int:
        """Where the input and the result have their channels, counted from the end."""
        return 1 - self.weight.ndim

    @property
    def outputs_first(self) -> bool:
        """True if the weight is [outputs, inputs, ...] and not [inputs, outputs, ...]."""
        return self.node.op in (*ops.CONV, "linear")

    @property
    def groups(self) -> int:
        return self.node.arguments.get("groups", 1)

    def scale_outputs(self, weight: Tensor, scale: Tensor, dead_channels: bool = False) -> Tensor:
        return self._scale(weight, scale, 1 if self.outputs_first else 2, dead_channels)

    def scale_inputs(self, weight: Tensor, scale: Tensor) -> Tensor:
        return self._scale(weight, scale, 2 if self.outputs_first else 1, False)

    def _scale(self, weight: Tensor, scale: Tensor, axis: int, dead_channels: bool) -> Tensor:
        # The first axis runs over all groups and the second over one, so groups get an axis of their own.
        grouped = weight.unflatten(0, (self.groups, -1))
        shape = [1] * grouped.ndim
        if scale.ndim:
            shape[0], shape[axis] = self.groups, -1
        return scaled(grouped, scale.reshape(shape), dead_channels).flatten(0, 1)

    def call(self, x: Any, weight: Any, bias: Any) -> Any:
        """The same layer, on other operands."""
        if self.node.op == "matmul":
            return x @ weight if bias is None else x @ weight + bias
        if isinstance(bias, Tensor) and bias.ndim == 0:
            bias = bias.repeat(self.node.shape[self.axis])
        if self.node.op == "addmm":
            return torch.addmm(bias, x, weight)
        return self.node.node.target(x, weight, bias, *self.node.args[3:])  # type: ignore[operator]
