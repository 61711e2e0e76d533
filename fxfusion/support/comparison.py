"""The one rule for whether two results agree."""

from __future__ import annotations

import math
from typing import Any

import torch

from fxfusion.support.nests import named_leaves

# The error allowed, as a share of the largest finite reference magnitude. Integers must be equal.
TOLERANCES = {
    torch.float64: 1e-6,  # patterns match their literals no closer than this
    torch.float32: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}


def tolerance_for(dtype: torch.dtype) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    real = dtype.to_real()
    return TOLERANCES.get(real) or torch.finfo(real).eps


def difference(expected: Any, actual: Any, tolerance: float | None = None, steps: int = 0) -> str | None:
    """None if ``actual`` agrees with the reference ``expected``, and otherwise how it differs.

    Both are tensors, plain values or nests of them. ``tolerance`` widens that of each tensor's dtype, and
    whole numbers may be off by ``steps``.
    """
    wanted, found = named_leaves("output", expected), named_leaves("output", actual)
    if len(wanted) != len(found):
        return f"there are {len(found)} outputs, not {len(wanted)}"
    for (place, reference), (other_place, result) in zip(wanted, found):
        if place != other_place:
            return f"found {other_place} in place of {place}"
        if problem := _leaf_difference(reference, result, tolerance, steps):
            return f"{place}: {problem}" if len(wanted) > 1 else problem
    return None


def largest_error(expected: torch.Tensor, actual: torch.Tensor) -> tuple[float, float]:
    """The largest error and the largest reference magnitude, over the elements that are finite in both."""
    expected, actual = _widened(expected), _widened(actual)
    finite = expected.isfinite()
    errors = (actual - expected)[finite & actual.isfinite()]
    return _peak(errors), _peak(expected[finite])


def drift(expected: Any, actual: Any) -> float:
    """For results in 16 or 8 bits, the L2 norm of the error over that of the reference. For any others, 0.

    Their largest error may be so many roundings that a dropped bias passes. Roundings do not add up in this norm.
    """
    is_narrow = are_alike(expected, actual) and expected.is_floating_point() and expected.element_size() < 4
    return distance(expected, actual) if is_narrow else 0.0


def distance(expected: torch.Tensor, actual: torch.Tensor) -> float:
    return float(_relative(expected, actual)[1].norm())


def gain_error(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """The part of the distance that is a multiple of the reference. Roundings go both ways, and cancel in it."""
    reference, error = _relative(expected, actual)
    return float(torch.vdot(reference, error).abs())


def _relative(expected: torch.Tensor, actual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The reference and the error where both are finite, over the reference's norm."""
    reference, result = _widened(expected), _widened(actual)
    finite = reference.isfinite() & result.isfinite()
    tiny = torch.finfo(expected.dtype).tiny if expected.is_floating_point() else 1e-300
    norm = reference[finite].norm().clamp(min=tiny * max(1, expected.numel()) ** 0.5)
    return reference[finite] / norm, (result - reference)[finite] / norm


def drift_for(dtype: torch.dtype) -> float:
    """Two right ways round most 16-bit values differently, but few 8-bit ones."""
    return float(torch.finfo(dtype).eps * (2 if dtype.itemsize > 1 else 1 / 4))


def are_alike(expected: Any, actual: Any) -> bool:
    """True for two tensors that can differ only in their values."""
    return (
        torch.is_tensor(expected)
        and torch.is_tensor(actual)
        and (expected.shape, expected.dtype, expected.device) == (actual.shape, actual.dtype, actual.device)
    )


def _peak(tensor: torch.Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _leaf_difference(expected: Any, actual: Any, tolerance: float | None, steps: int) -> str | None:
    if type(expected) is float and type(actual) is float:
        expected, actual = (torch.tensor(number, dtype=torch.float64) for number in (expected, actual))
    if not torch.is_tensor(expected) and not torch.is_tensor(actual):
        return None if expected == actual else f"found {actual!r}, not {expected!r}"
    if not torch.is_tensor(expected) or not torch.is_tensor(actual):
        return f"found a {type(actual).__name__}, not a {type(expected).__name__}"
    for what in ("shape", "dtype", "device"):
        if getattr(expected, what) != getattr(actual, what):
            return f"the {what} is {getattr(actual, what)}, not {getattr(expected, what)}"
    has_equal = expected.layout == actual.layout == torch.strided and expected.dtype != torch.complex32
    if has_equal and torch.equal(expected, actual):
        return None
    is_whole = expected.dtype != torch.bool and not (tolerance_for(expected.dtype) or expected.is_quantized)
    if steps and is_whole and largest_error(expected, actual)[0] <= steps:
        return None
    return _value_difference(expected, actual, max(tolerance or 0.0, tolerance_for(expected.dtype)))


def _is_plainly_within(expected: torch.Tensor, actual: torch.Tensor, share: float) -> bool:
    """The usual case, in three sweeps and without wider copies."""
    if expected.dtype != torch.float32 or not expected.layout == actual.layout == torch.strided:
        return False
    expected = expected.detach()
    error, scale = (max(-x.amin().item(), x.amax().item()) for x in (actual.detach() - expected, expected))
    return bool(error <= share * scale / 2 < math.inf)


def _value_difference(expected: torch.Tensor, actual: torch.Tensor, share: float) -> str | None:
    total, dtype = expected.numel(), expected.dtype
    if share == math.inf or _is_plainly_within(expected, actual, share):
        return None
    if share == 0 and not expected.is_quantized:
        count = int((expected.to_dense() != actual.to_dense()).sum())
        error, _ = largest_error(expected, actual)
        return f"{count} of {total} elements differ, by up to {error:.3g}" if count else None
    expected, actual = _widened(expected), _widened(actual)
    defined = ~expected.isnan()
    if count := int((defined & actual.isnan()).sum()):
        return f"{count} of {total} elements are NaN where the reference is not"
    if count := int((defined & (expected.isinf() | actual.isinf()) & (expected != actual)).sum()):
        return f"{count} of {total} elements differ where one of the two is infinite"
    error, scale = largest_error(expected, actual)
    # Below the smallest normal number a dtype has no relative precision.
    floor = torch.finfo(dtype).tiny if dtype.is_floating_point else 0.0
    if error <= share * max(scale, floor):
        return None
    return (
        f"the largest error is {error:.3g}, which is {error / scale if scale else math.inf:.3g} of the "
        f"largest reference magnitude, {scale:.3g}; the tolerance is {share:.3g}"
    )
