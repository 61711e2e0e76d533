"""Puts a tensor back into the layout that it had before any pass ran."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from fxfusion.ir.desc import channels_last_order, has_order, is_contiguous, same_size
from fxfusion.ir.literals import leaves
from fxfusion.shapes.symbols import example_value

aten = torch.ops.aten


def axis_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes from outermost to innermost in memory."""
    if is_contiguous(tensor):
        return tuple(range(tensor.ndim))
    if tensor.ndim in (4, 5) and has_order(tensor, channels_last_order(tensor.ndim)):
        return tuple(channels_last_order(tensor.ndim))
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -(example_value(tensor.stride(axis)) or 0)))


def unsure_nodes(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The values whose inferred strides may be wrong because of a rewrite.

    Fake kernels and real ones disagree on which results of a channels-last operand are channels-last.
    """
    rewritten: set[fx.Node] = set()
    unsure: set[fx.Node] = set()
    for node in nodes:
        if "origin" in node.meta or not rewritten.isdisjoint(node.all_input_nodes):
            rewritten.add(node)
            vals = [val for val in leaves(node.meta.get("val")) if torch.is_tensor(val) and val.ndim > 2]
            if vals and (
                any(map(_has_channels_innermost, vals)) or not unsure.isdisjoint(node.all_input_nodes)
            ):
                unsure.add(node)
    return unsure


def _has_channels_innermost(tensor: torch.Tensor) -> bool:
    return tensor.ndim in (4, 5) and same_size(tensor.stride(1), 1)


def has_own_rows(tensor: torch.Tensor) -> bool:
    """False if another axis also moves by single elements, as after ``unfold``, so that dense rows overlap."""
    steps = [step for size, step in zip(tensor.shape, tensor.stride()) if not same_size(size, 1)]
    return sum(same_size(step, 1) for step in steps) < 2


def restore(value: Any, wanted: torch.Tensor, call: Callable[..., Any]) -> Any:
    """Adds the ops that give ``value`` the axis order of ``wanted``. ``call(op, *args, **kwargs)`` adds one."""
    order = axis_order(wanted)
    if order == tuple(range(wanted.ndim)):
        return call(aten.contiguous.default, value)
    if wanted.ndim == 4 and list(order) == channels_last_order(4):
        return call(aten.contiguous.default, value, memory_format=torch.channels_last)
    dense = call(aten.contiguous.default, call(aten.permute.default, value, list(order)))
    return call(aten.permute.default, dense, [order.index(axis) for axis in range(wanted.ndim)])
