"""Questions about operands that the passes of this family share."""

from __future__ import annotations

from typing import Any

from fxfusion import Value, same_shape
from fxfusion.builtin.calls import is_typed
from fxfusion.shapes.layouts import has_own_rows

NAN_IS_OBSERVED = "a later op may tell a NaN from a number, and the fused kernel can give zeros for one"


def number(operand: Any) -> float | None:
    """The real number that a literal or a one-element constant holds."""
    if isinstance(operand, Value):
        single = operand.is_tensor and all(map(is_one, operand.shape))
        known = operand.constant if single else None
        operand = None if known is None else known.item()
    return float(operand) if type(operand) in (int, float) else None


def is_one(size: Any) -> bool:
    return same_shape([size], [1])


def is_call(operand: Any, *ops: str) -> bool:
    """True for a call to one of these ops that takes and gives tensors of known shape."""
    return isinstance(operand, Value) and operand.op in ops and is_typed(operand)


def is_cast(operand: Any) -> bool:
    """True for a conversion from one floating-point dtype to another, on one device."""
    if not is_call(operand, "to"):
        return False
    source = operand["input"]
    return source.device == operand.device and source.is_floating_point() and operand.is_floating_point()


def on_four_axes(value: Any) -> Any:
    return value[(None,) * (4 - value.ndim)] if value.ndim < 4 else value


def has_dense_rows(value: Value) -> bool:
    return is_one(value.stride()[-1]) or is_one(value.shape[-1])


def dense(value: Value) -> Any:
    """The fused attention kernels take only operands whose last axis is dense, in rows that do not overlap."""
    return value if has_dense_rows(value) and has_own_rows(value.fake()) else value.contiguous()
