"""Ops of one operand that commute with a scale, and what each does to the axis along which it varies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fxfusion import Value, ops, same_shape
from fxfusion.builtin.folding.channels import PerChannel
from fxfusion.builtin.folding.numerics import CannotFold


def _pools(*spellings: str) -> dict[str, int]:
    return {spelling.format(rank): rank for spelling in spellings for rank in (1, 2, 3)}


_MAX_POOLS = _pools("max_pool{}d", "max_pool{}d_with_indices", "adaptive_max_pool{}d")
_POOLED_AXES = _MAX_POOLS | _pools("avg_pool{}d", "adaptive_avg_pool{}d", "_adaptive_avg_pool{}d")
_MOVES = ops.RESHAPE | {"permute", "transpose", "select", "slice", "contiguous", "clone"}
_REDUCTIONS = {"mean", "sum", "amax"}
_KEEP_SIGN = {"relu", "leaky_relu", "prelu", "amax", *_MAX_POOLS}
_PADS = {"pad", "constant_pad_nd"}


def only_moves(node: Value) -> bool:
    """True if every element of the result is an element of the operand, so that a shift commutes too."""
    idle = node.op in ("dropout", "feature_dropout") and node["train"] is False
    return node.is_tensor and (idle or node.op in _MOVES)


def only_picks(node: Value) -> bool:
    """True if each element of the operand is kept as it is or dropped, and never shrunk."""
    return only_moves(node) or node.op in ("relu", "amax", "getitem", *_MAX_POOLS, *_PADS)


def carries_scale(node: Value) -> bool:
    if node.op == "getitem":
        return node["index"] == 0 and node["input"].op in _MAX_POOLS
    if node.op in _PADS:
        return node["value"] is None or (isinstance(node["value"], (int, float)) and node["value"] == 0)
    return only_moves(node) or node.op in _KEEP_SIGN or node.op in _POOLED_AXES or node.op in _REDUCTIONS


def carried(node: Value, constant: PerChannel, forward: bool) -> PerChannel:
    """The constant as it applies to the node's result (forward) or to its operand."""
    if node.op in _KEEP_SIGN and (constant.values < 0).any():
        raise CannotFold(f"a negative scale does not commute with `{node.name}`")
    if constant.axis is None or node.op == "getitem":
        return constant
    if not node["input"].is_tensor:
        raise CannotFold(f"the shape of the operand of `{node.name}` is not known")
    if node.op in ops.RESHAPE:
        shapes = node["input"].shape, node.shape
        moved = _reshaped(constant, constant.axis, *(shapes if forward else shapes[::-1]))
    else:
        pairs = enumerate(reversed(_source_axes(node)), 1)
        goes = dict((source, -place) if forward else (-place, source) for place, source in pairs)
        moved = None if goes.get(constant.axis) is None else PerChannel(constant.values, goes[constant.axis])
    if moved is None:
        raise CannotFold(f"`{node.name}` does not keep the axis along which the constant varies")
    return moved


def _source_axes(node: Value) -> list[Any]:
    """For each axis of the result, the operand's axis that it is, or None if indices mix or move."""
    op, given = node.op, node.arguments
    axes: list[Any] = list(range(-given["input"].ndim, 0))
    if op == "permute":
        return [axes[dim] for dim in given["dims"]]
    if not axes:
        return axes
    if op == "transpose":
        axes[given["dim0"]], axes[given["dim1"]] = axes[given["dim1"]], axes[given["dim0"]]
        return axes
    if op in _POOLED_AXES:
        changed = axes[-_POOLED_AXES[op] :]
    elif op in _PADS:
        changed = [-1 - i // 2 for i, width in enumerate(given["pad"]) if type(width) is not int or width]
    elif op in _REDUCTIONS:
        changed = [axes[dim] for dim in given["dim"] or axes]
    else:
        changed = [axes[given["dim"]]] if op in ("select", "slice") else []
    if op == "select" or given.get("keepdim") is False:
        return [axis for axis in axes if axis not in changed]
    return [None if axis in changed else axis for axis in axes]


def _reshaped(constant: PerChannel, axis: int, old: Sequence[Any], new: Sequence[Any]) -> PerChannel | None:
    """Finds the new axis that is the old one, or that it was merged into."""
    count, step = len(constant.values), math.prod(old[len(old) + axis + 1 :])
    for target in range(-len(new), 0):
        size, new_step = new[target], math.prod(new[len(new) + target + 1 :])
        if same_shape((size, new_step), (count, step)):
            return PerChannel(constant.values, target)
        if not all(type(number) is int and number > 0 for number in (size, step, new_step)):
            continue
        if step % new_step == 0 and size * new_step % (count * step) == 0:
            run = constant.values.repeat_interleave(step // new_step)
            return PerChannel(run.repeat(size // len(run)), target)
    return None


def called_on(node: Value, x: Any) -> Any:
    """Repeats the node's call on another operand."""
    if node.op == "getitem":
        return x[node["index"]]
    return node.node.target(x, *node.args[1:], **node.node.kwargs)  # type: ignore[operator]
