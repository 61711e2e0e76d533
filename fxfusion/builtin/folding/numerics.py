"""Arithmetic on weights that refuses to leave the range of their dtype."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxfusion import Value
from fxfusion.errors import Refused
from fxfusion.ir.constants import plain


def frozen(value: Value) -> Tensor:
    if (known := value.constant) is None:
        raise Refused(f"`{value.name}` is not a frozen constant")
    return plain(known)  # nothing here writes to it, and a read-only tensor is slow


def exact(tensor: Tensor) -> Tensor:
    """Scales and biases are small, so they are worked out in float64, on the CPU."""
    return tensor.to("cpu", torch.float64)


def exact_or(optional: Value | None, absent: float) -> Any:
    return absent if optional is None else exact(frozen(optional))


def stored(bias: Tensor, like: Value) -> Tensor:
    """A new bias. It has the units of the result, so what underflows in it would underflow there too."""
    rounded = bias.to(like.device, like.dtype)
    if not rounded.isfinite().all():
        raise Refused(f"the folded bias would overflow {like.dtype}")
    return rounded


def scaled(weight: Tensor, factor: Tensor, dead_channels: bool = False) -> Tensor:
    """``weight * factor``, where the factor is exact and has the weight's rank.

    Rounding is as good as before while each channel's largest weight stays a normal number. With
    ``dead_channels`` that is asked only of the largest weight of all.
    """
    within = [axis for axis in range(weight.ndim) if factor.shape[axis] == 1]
    low, high = (weight.amin(within, True), weight.amax(within, True)) if within else (weight, weight)
    before = exact(torch.maximum(-low, high))
    after = before * factor.abs()
    limits, working = torch.finfo(weight.dtype), torch.promote_types(weight.dtype, torch.float32)
    if not ((after <= limits.max).all() and factor.to(working).isfinite().all()):
        raise Refused(f"the folded weights would overflow {weight.dtype}")
    if dead_channels:
        before, after = before.max(), after.max()
    if ((after > 0) & (after < limits.smallest_normal) & (after < before)).any():
        raise Refused(f"the folded weights would underflow {weight.dtype}")
    return (weight * factor.to(weight.device, working)).to(weight.dtype)
