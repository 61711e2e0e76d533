"""Puts a tensor back into the layout that it had before any pass ran."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fxfusion.shapes.desc import channels_last_order, has_order, is_contiguous
from fxfusion.shapes.symbols import example_value

aten = torch.ops.aten


def axis_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes from outermost to innermost in memory."""
    if is_contiguous(tensor):
        return tuple(range(tensor.ndim))
    if tensor.ndim in (4, 5) and has_order(tensor, channels_last_order(tensor.ndim)):
        return tuple(channels_last_order(tensor.ndim))
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -(example_value(tensor.stride(axis)) or 0)))


def restore(value: Any, wanted: torch.Tensor, call: Callable[..., Any]) -> Any:
    """Adds the ops that give ``value`` the axis order of ``wanted``. ``call(op, *args, **kwargs)`` adds one."""
    order = axis_order(wanted)
    if order == tuple(range(wanted.ndim)):
        return call(aten.contiguous.default, value)
    if wanted.ndim == 4 and list(order) == channels_last_order(4):
        return call(aten.contiguous.default, value, memory_format=torch.channels_last)
    dense = call(aten.contiguous.default, call(aten.permute.default, value, list(order)))
    return call(aten.permute.default, dense, [order.index(axis) for axis in range(wanted.ndim)])
