"""What a reshape or a transpose does to the axes, however it is spelled."""

from collections.abc import Sequence
from typing import Any

import torch

from fxfusion import Value, ops, same_shape
from fxfusion.builtin.calls import call_like, is_typed
from fxfusion.ir.desc import same_size

VIEWS = ops.RESHAPE | ops.TRANSPOSE


def long_axes(shape: Sequence[Any]) -> list[int]:
    """The axes whose size is not always 1."""
    return [axis for axis, size in enumerate(shape) if not same_size(size, 1)]


def order_of(node: Value) -> Any:
    """The permutation that a transpose applies, or a reshape that only moves axes of size 1, or None."""
    if node.op not in VIEWS or not node.is_pure or not is_typed(node):
        return None
    if node.op in ops.TRANSPOSE:
        # Each axis of the probe has a size that tells which one it is. One is 0, so it takes no memory.
        return list(call_like(node, torch.empty(list(range(node.ndim))), *node.args[1:]).shape)
    before, after = node["input"].shape, node.shape
    sources, places = long_axes(before), long_axes(after)
    if len(before) != len(after) or not same_shape([before[i] for i in sources], [after[i] for i in places]):
        return None
    long, units = iter(sources), (axis for axis in range(len(before)) if axis not in sources)
    return [next(long if place in places else units) for place in range(len(after))]


def reshaped(x: Any, shape: Sequence[Any]) -> Any:
    """``x.reshape(shape)``, in no call if it can be, and without reading a lone dynamic size."""
    if same_shape(x.shape, shape):
        return x
    fixed = [size for size in shape if isinstance(size, int)]
    if len(fixed) == len(shape) - 1 and 0 not in fixed:
        shape = [size if isinstance(size, int) else -1 for size in shape]
    return x.reshape(list(shape))


def permuted(x: Any, order: Sequence[int]) -> Any:
    """``x.permute(order)``, in the cheapest call."""
    changed = [place for place, axis in enumerate(order) if place != axis]
    if not changed:
        return x
    return x.transpose(*changed) if len(changed) == 2 else x.permute(list(order))


def moved(x: Any, axis: int, place: int) -> Any:
    """``x.movedim(axis, place)``, in the cheapest call."""
    others = [each for each in range(x.ndim) if each != axis]
    return permuted(x, [*others[:place], axis, *others[place:]])
