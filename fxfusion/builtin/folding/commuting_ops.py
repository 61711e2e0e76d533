"""Ops of one operand that commute with a scale, and what each does to the axis along which it varies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxfusion import Value, ops, same_shape
from fxfusion.builtin.axes import order_of
from fxfusion.builtin.folding.channels import on_axis
from fxfusion.errors import Refused
from fxfusion.patterns.tree import passes_through

_POOLED_AXES = {op: rank for op in ops.POOL for rank in (1, 2, 3) if f"_pool{rank}d" in op and "::" not in op}
_MAX_POOLS = {op for op in _POOLED_AXES if "max_pool" in op}
# Without contiguous() and idle dropout, which a pattern need not mention.
MOVES = ops.RESHAPE | ops.TRANSPOSE | {"select", "slice", "clone"}
_REDUCTIONS = {"mean", "sum", "amax"}
_KEEP_SIGN = {"relu", "leaky_relu", "prelu", "amax", *_MAX_POOLS}
PADS = ("pad", "constant_pad_nd")


def only_moves(node: Value) -> bool:
    """True if every element of the result is an element of the operand, so that a shift commutes too."""
    return node.is_tensor and (node.op in MOVES or passes_through(node.node))


def only_picks(node: Value) -> bool:
    """True if each element of the operand is kept as it is or dropped, and never shrunk."""
    return only_moves(node) or node.op in ("relu", "amax", "getitem", *_MAX_POOLS, *PADS)


def pads_zeros(pad: Value) -> bool:
    return pad["value"] is None or (isinstance(pad["value"], (int, float)) and pad["value"] == 0)


def carries_scale(node: Value) -> bool:
    if node.op == "getitem":
        return node["index"] == 0 and node["input"].op in _MAX_POOLS
    if node.op in PADS:
        return pads_zeros(node)
    return only_moves(node) or node.op in _KEEP_SIGN or node.op in _POOLED_AXES or node.op in _REDUCTIONS


def carried(node: Value, constant: Tensor, forward: bool) -> Tensor:
    """The constant as it applies to the node's result (forward) or to its operand."""
    if node.op in _KEEP_SIGN and (constant < 0).any():
        raise Refused(f"a negative scale does not commute with `{node.name}`")
    if constant.ndim == 0 or node.op == "getitem":
        return constant
    if node.op in ops.RESHAPE:
        shapes = node["input"].shape, node.shape
        moved = _reshaped(constant, *(shapes if forward else shapes[::-1]))
    else:
        pairs = enumerate(reversed(_source_axes(node)), 1)
        goes = dict((source, -place) if forward else (-place, source) for place, source in pairs)
        moved = None if (axis := goes.get(-constant.ndim)) is None else on_axis(constant, axis)
    if moved is None:
        raise Refused(f"`{node.name}` does not keep the axis along which the constant varies")
    return moved


def _source_axes(node: Value) -> list[Any]:
    """For each axis of the result, the operand's axis that it is, or None if indices mix or move."""
    op, given = node.op, node.arguments
    axes: list[Any] = list(range(-given["input"].ndim, 0))
    if not axes:
        return axes
    if op in ops.TRANSPOSE:
        return [axes[axis] for axis in order_of(node) or ()]
    if op in _POOLED_AXES:
        changed = axes[-_POOLED_AXES[op] :]
    elif op in PADS:
        changed = [-1 - i // 2 for i, width in enumerate(given["pad"]) if type(width) is not int or width]
    elif op in _REDUCTIONS:
        changed = [axes[dim] for dim in given["dim"] or axes]
    else:
        changed = [axes[given["dim"]]] if op in ("select", "slice") else []
    if op == "select" or given.get("keepdim") is False:
        return [axis for axis in axes if axis not in changed]
    return [None if axis in changed else axis for axis in axes]


def _reshaped(constant: Tensor, old: Sequence[Any], new: Sequence[Any]) -> Tensor | None:
    """Finds the new axis that is the old one, or that it was merged into."""
    count, step = len(constant), math.prod(old[len(old) - constant.ndim + 1 :])
    for target in range(-len(new), 0):
        size, new_step = new[target], math.prod(new[len(new) + target + 1 :])
        if same_shape((size, new_step), (count, step)):
            return on_axis(constant, target)
        if not all(type(number) is int and number > 0 for number in (size, step, new_step)):
            continue
        if step % new_step == 0 and size * new_step % (count * step) == 0:
            run = constant.repeat_interleave(step // new_step)
            return on_axis(run.repeat(size // len(run)), target)
    return None
