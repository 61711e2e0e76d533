"""One view of every op that applies a weight to the channels of its input."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fxfusion import Value, call, only_if, ops
from fxfusion.builtin.folding.numerics import scaled
from fxfusion.errors import Refused

_OPERANDS = {"addmm": ("mat1", "mat2", "input"), "matmul": ("input", "other", "bias")}
LAYERS = ops.CONV | ops.CONV_TRANSPOSE | {"linear", "addmm", "matmul"}


def any_layer(kinds: Any = LAYERS) -> Any:
    """In a pattern. A layer on constants does not count: it may be what is added or multiplied by."""
    return only_if(call(kinds), lambda node: node.constant is None and Layer.of(node))


class Layer:
    """A conv, a transposed conv, a linear, or an addmm or matmul whose right operand is a matrix."""

    def __init__(self, node: Value) -> None:
        given: Any = node.arguments
        self.node, self.groups = node, given.get("groups", 1)
        self.names = _OPERANDS.get(node.op, ("input", "weight", "bias"))
        self.input, self.weight, self.bias = map(given.get, self.names)
        self.is_conv = node.op in ops.CONV or node.op in ops.CONV_TRANSPOSE
        self.axis = 1 - self.weight.ndim  # of the input's and the result's channels, counted from the end
        self.outputs_first = node.op in ops.CONV or node.op == "linear"  # in the weight, before the inputs

    @classmethod
    def of(cls, node: Value) -> Layer | None:
        if node.op not in LAYERS or not node.is_tensor or not node.dtype.is_floating_point:
            return None
        if not all(value.is_tensor and value.dtype == node.dtype for value in node.inputs):
            return None
        factors = [node["alpha"], node["beta"]] if node.op == "addmm" else []
        if not all(type(factor) in (int, float) and factor == 1 for factor in factors):
            return None
        layer = cls(node)
        if type(layer.groups) is not int:
            return None
        empty = any(type(size) is int and size == 0 for size in layer.weight.shape)
        return layer if not empty and (layer.is_conv or layer.weight.ndim == 2) else None

    def scale_outputs(self, weight: Tensor, scale: Tensor, dead_channels: bool = False) -> Tensor:
        return self._scale(weight, scale, 1 if self.outputs_first else 2, dead_channels)

    def scale_inputs(self, weight: Tensor, scale: Tensor) -> Tensor:
        return self._scale(weight, scale, 2 if self.outputs_first else 1, False)

    def _scale(self, weight: Tensor, scale: Tensor, axis: int, dead_channels: bool) -> Tensor:
        if weight.itemsize == 2 and not (scale.frexp().mantissa.abs() == 0.5).all():
            raise Refused(f"the folded weights would be rounded to {weight.dtype} again")
        # The first axis runs over all groups and the second over one, so groups get an axis of their own.
        grouped = weight.unflatten(0, (self.groups, -1))
        shape = [1] * grouped.ndim
        if scale.numel() > 1:
            shape[0], shape[axis] = self.groups, -1
        return scaled(grouped, scale.reshape(shape), dead_channels).flatten(0, 1)

    def call(self, x: Any, weight: Any, bias: Any, channels: int | None = None) -> Any:
        """The same layer, on other operands."""
        if self.node.op == "matmul":
            return x @ weight if bias is None else x @ weight + bias
        if isinstance(bias, Tensor) and bias.shape in ((), (1,)):
            bias = bias.repeat(channels or self.node.shape[self.axis])
        return self.node.with_args(**dict(zip(self.names, (x, weight, bias))))
