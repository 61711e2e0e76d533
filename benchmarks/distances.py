"""The rule for results in 16 bits that the sweep and the tests share. It uses nothing of what it judges."""

from __future__ import annotations

import torch

FURTHER = 1.5


def judged_in_16_bits(
    exact: torch.Tensor, eager: torch.Tensor, ours: torch.Tensor, allowed: float | torch.Tensor = 0.0
) -> tuple[float, str | None]:
    """How many times as far as eager's our result is from the float32 run, in the L2 norm, and what is wrong.

    It may be ``FURTHER`` times as far, or as far as ``allowed``.
    """
    ours, eager = ((x.double() - exact).norm() for x in (ours, eager))
    times = (ours / eager).item() if ours else 0.0
    if times <= FURTHER or ours <= allowed:
        return times, None
    return times, f"it is {ours:.2g} from float32, {times:.2f} times as far as eager"
