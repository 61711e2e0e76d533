"""How one call does an op for all lanes at once.

A rule takes one of the calls and its arguments, with Lanes in place of those that differ from call to call.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fxfusion import Value, ops, same_shape
from fxfusion.builtin.axes import order_of, reshaped
from fxfusion.builtin.calls import call_like, is_pointwise
from fxfusion.builtin.horizontal.side_by_side import Lanes

Rule = Callable[[Any, list[Any]], Lanes]

VIEWS = ops.RESHAPE | ops.TRANSPOSE | ["select", "slice"]


def rule_for(node: Value) -> Rule | None:
    if is_pointwise(node):
        # A tensor without axes is promoted differently once it has lanes.
        return _pointwise if len({operand.dtype for operand in node.inputs}) == 1 else None
    if node.op in VIEWS:
        return _reshape if node.op in ops.RESHAPE else _transpose if node.op in ops.TRANSPOSE else _along_axis
    if node.op in ("softmax", "log_softmax"):
        return _along_axis if node.ndim else None
    if node.op in ops.REDUCTION:
        return _reduction if node["dim"] and node["input"].ndim else None
    if node.op == "prelu":
        return _prelu
    return _layer_norm if node.op == "layer_norm" else None


def _aligned(operand: Any, rank: int, axis: int) -> Any:
    """An operand that broadcasts against lanes of this rank on this axis."""
    if isinstance(operand, Lanes):
        missing = rank + 1 - operand.tensor.ndim
        padded = reshaped(operand.tensor, [*[1] * missing, *operand.tensor.shape])
        return Lanes(padded, operand.axis + missing).at(axis)
    if isinstance(operand, Value) and operand.ndim > rank - axis:
        return operand.unsqueeze(axis - rank - 1)
    return operand


def _pointwise(node: Value, args: list[Any]) -> Lanes:
    every = (arg for arg in args if isinstance(arg, Lanes))
    lead = max(every, key=lambda lanes: (isinstance(lanes.tensor, Value), lanes.tensor.ndim))
    axis = lead.axis + node.ndim + 1 - lead.tensor.ndim
    return Lanes(call_like(node, *(_aligned(arg, node.ndim, axis) for arg in args)), axis)


def _reshape(node: Value, args: list[Any]) -> Lanes:
    lanes, shape = args[0], list(node.shape)
    outer = math.prod(lanes.tensor.shape[: lanes.axis])
    places = [place for place in range(len(shape) + 1) if same_shape([math.prod(shape[:place])], [outer])]
    tensor, axis = (lanes.tensor, places[0]) if places else (lanes.at(0), 0)
    shape.insert(axis, lanes.tensor.shape[lanes.axis])
    return Lanes(reshaped(tensor, shape), axis)


def _transpose(node: Value, args: list[Any]) -> Lanes:
    lanes = args[0]
    return Lanes(lanes.tensor.permute([lanes.axis, *map(lanes.axis_for, order_of(node) or ())]), 0)


def _along_axis(node: Value, args: list[Any]) -> Lanes:
    lanes, axis = args[0], args[0].axis_for(node["dim"])
    removed = node.op == "select" and axis < lanes.axis
    return Lanes(node.with_args(input=lanes.tensor, dim=axis), lanes.axis - removed)


def _reduction(node: Value, args: list[Any]) -> Lanes:
    lanes, axes = args[0], [args[0].axis_for(dim) for dim in node["dim"]]
    removed = 0 if node["keepdim"] else sum(axis < lanes.axis for axis in axes)
    return Lanes(node.with_args(input=lanes.tensor, dim=axes), lanes.axis - removed)


def _prelu(node: Value, args: list[Any]) -> Lanes:
    lanes, slope = args
    # The slopes run along axis 1 of each value.
    shape = [-1, *[1] * (node.ndim - 2)] if node.ndim else []
    if isinstance(slope, Lanes):
        slope = Lanes(slope.at(0).reshape(lanes.tensor.shape[lanes.axis], *shape), 0)
    else:
        slope = slope.reshape(shape)
    x = lanes.tensor
    return Lanes(torch.where(x > 0, x, x * _aligned(slope, node.ndim, lanes.axis)), lanes.axis)


def _layer_norm(node: Value, args: list[Any]) -> Lanes:
    lanes, shape, gain, shift, eps = args[:5]
    axis = min(lanes.axis, node.ndim - len(shape))
    result = F.layer_norm(lanes.at(axis), shape, eps=eps)
    if gain is not None:
        result = result * _aligned(gain, node.ndim, axis)
    if shift is not None:
        result = result + _aligned(shift, node.ndim, axis)
    return Lanes(result, axis)
