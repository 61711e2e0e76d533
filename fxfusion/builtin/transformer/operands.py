"""Questions about operands that the passes of this family share."""

from __future__ import annotations

from typing import Any

import torch

from fxfusion import Value, ops, same_shape
from fxfusion.builtin.calls import is_typed
from fxfusion.shapes.layouts import has_own_rows

NAN_IS_OBSERVED = "a later op may tell a NaN from a number, and the fused kernel can give zeros for one"
FEW_KEYS = 16  # the widest vector
_AFTER_PROJECTION = ops.REARRANGE | ["add", "mul", "neg", "to", "rms_norm", "layer_norm"]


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


def needs_mask(keys: Value) -> bool:
    """Without a mask, torch's fused CPU kernel gives zeros for a row of NaN scores that does not fill a vector."""
    return keys.device.type == "cpu" and not (type(count := keys.shape[-2]) is int and count >= FEW_KEYS)


def mask_or_zero(mask: Any, keys: Value) -> Any:
    return (
        torch.zeros(1, 1, dtype=keys.dtype, device=keys.device) if mask is None and needs_mask(keys) else mask
    )


def share_tokens(keys: Value, values: Value) -> bool:
    """True if both come from linears on one input. A token that spoils its key then spoils its value too."""
    return not _projected(keys).isdisjoint(_projected(values))


def _projected(x: Value, steps: int = 12) -> set[Value]:
    if x.op == "linear":
        return {x["input"]}
    if x.op == "addmm":
        return {x["mat1"]}
    if not steps or x.op not in _AFTER_PROJECTION:
        return set()
    return set().union(*(_projected(each, steps - 1) for each in x.inputs))


def has_dense_rows(value: Value) -> bool:
    return is_one(value.stride()[-1]) or is_one(value.shape[-1])


def dense(value: Value) -> Any:
    """The fused attention kernels take only operands whose last axis is dense, in rows that do not overlap."""
    return value if has_dense_rows(value) and has_own_rows(value.fake()) else value.contiguous()
