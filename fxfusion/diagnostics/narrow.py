"""Judges results that were computed in 16 or 8 bits, where two right ways can differ by whole roundings.

A result is held to the narrowest dtype on its way. Failing that, both sides are compared with a run of the reference
in float32: the new one may be half as far again from it as the reference is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fxfusion.ir.constants import has_data
from fxfusion.ir.effects import written_values
from fxfusion.support.comparison import (
    are_alike,
    difference,
    distance,
    drift_for,
    largest_error,
    tolerance_for,
)
from fxfusion.support.torch_internals import (
    OpOverload,
    QuietMode,
    call_kernel,
    is_defined_in_python,
    pytree,
    storage_id,
)

FURTHER = 1.5
_PEAK_FURTHER = 4  # the largest error of a few values is a matter of luck


def is_narrow(dtype: Any) -> bool:
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize < 4


def widened(nest: Any) -> Any:
    """With float32 in place of each narrower tensor and dtype."""

    def widen(item: Any) -> Any:
        if has_data(item) and is_narrow(item.dtype):
            return item.float()
        return torch.float32 if is_narrow(item) else item

    return pytree.tree_map(widen, nest)


class Wide(QuietMode):
    """Computes in float32 whatever would be narrower, also inside custom ops that are written in Python."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload) or func.is_view:
            return func(*args, **kwargs)
        if func.namespace != "aten" and is_defined_in_python(func):
            with self:
                return call_kernel(
                    func, [*filter(torch.is_tensor, pytree.tree_leaves((args, kwargs)))], args, kwargs
                )
        if any(torch.is_tensor(x) and is_narrow(x.dtype) for x in written_values(func, args, kwargs)):
            return func(*args, **kwargs)
        return func(*widened(args), **widened(kwargs))


class Roundings(QuietMode):
    """Notes, for each tensor that is made, the narrowest dtype to which anything on its way was rounded."""

    def __init__(self) -> None:
        super().__init__()
        self._narrowest: dict[
            int, tuple[Any, torch.dtype]
        ] = {}  # each storage is held, so that its id stays its own

    def of(self, tensor: Any) -> torch.dtype | None:
        return self._narrowest.get(storage_id(tensor), (None, None))[1] if has_data(tensor) else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(func, OpOverload) and not func.is_view:
            before = [*map(self.of, pytree.tree_leaves((args, kwargs)))]
            made = [*filter(has_data, pytree.tree_leaves([result, written_values(func, args, kwargs)]))]
            for tensor in made:
                if narrow := [dtype for dtype in (*before, tensor.dtype) if dtype and is_narrow(dtype)]:
                    self._narrowest[storage_id(tensor)] = tensor.untyped_storage(), max(narrow, key=drift_for)
        return result


def is_within_rounding(
    expected: Any, actual: Any, narrowest: torch.dtype | None, wide: Callable[[], Any]
) -> bool:
    """``wide`` gives the reference from the wider run, or None."""
    if narrowest is None or not are_alike(expected, actual):
        return False
    is_real = expected.is_floating_point()
    if is_real and difference(expected, actual, 1e300):
        return False  # by a NaN or an infinity
    is_close = is_real and not difference(expected, actual, tolerance_for(narrowest))
    return (is_close and distance(expected, actual) <= drift_for(narrowest)) or is_as_near(
        expected, actual, wide()
    )


def is_as_near(expected: torch.Tensor, actual: torch.Tensor, wide: Any, slack: float = 0.0) -> bool:
    """``slack`` is a share of the wide result, in the L2 norm."""
    if not torch.is_tensor(wide) or wide.shape != expected.shape:
        return False
    (theirs, scale), (ours, _) = (largest_error(wide, each) for each in (expected, actual))
    is_near = distance(wide, actual) <= FURTHER * distance(wide, expected) + slack
    return is_near and ours <= _PEAK_FURTHER * (theirs + slack * scale)
