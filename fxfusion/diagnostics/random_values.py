"""Random stand-ins for real values, drawn so that they stay valid for the ops that read them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxfusion.ir.constants import has_data
from fxfusion.ir.ops import op_name
from fxfusion.ir.traits import ops

# Large values reach clamps and saturation, and small ones show a wrong epsilon.
SCALES = (1.0, 8.0, 1 / 16)
HALF_PRECISION_SCALES = (1.0, 4.0)
_MASK_FILL = -9e3  # below this, a number is taken for a mask's stand-in for minus infinity
_PERIOD = 65521  # a large tensor repeats its draws. No axis is likely to line up with a prime.
_TAKE_ANY_INTEGER = (
    ops.RESHAPE
    | ops.TRANSPOSE
    | {"floor_divide", "to", "sum", "cumsum", "where", "slice", "select", "expand", "cat"}
)


def possible_indices(calls: Sequence[fx.Node], outer: Mapping[fx.Node, fx.Node]) -> set[fx.Node]:
    """The values whose integers may end up as indices. On a GPU, a wrong one would take the process down.

    ``calls`` ends with a replacement's nodes, and ``outer`` has the node that each of its inputs stands for.
    """
    found: set[fx.Node] = set()
    for node in reversed(calls):
        harmless = (
            torch.Tag.pointwise in getattr(node.target, "tags", ()) or op_name(node) in _TAKE_ANY_INTEGER
        )
        if not harmless or node in found:
            sources = [outer.get(source, source) for source in node.all_input_nodes]
            found.update(source for source in sources if _may_be_integer(source))
    return found


def _may_be_integer(node: fx.Node) -> bool:
    val = node.meta.get("val")
    return not torch.is_tensor(val) or not (val.is_floating_point() or val.dtype == torch.bool)


class RandomValues:
    """Has a generator of its own, so it is repeatable and leaves torch's alone."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def like(self, real: Any, scale: float, any_integer: bool) -> Any:
        """Gives ``real`` itself where it cannot be varied."""
        if not has_data(real) or not real.numel():
            return real
        if real.is_floating_point() or real.is_complex():
            kept = fills(real)
            if not kept.any():
                return torch.empty_like(real).copy_(self.normal(real).mul_(scale))
            if real.ndim and real.shape[-1] > 1:
                # A row that is masked throughout gives only rounding noise once the scores are large.
                kept &= ~kept.all(-1, keepdim=True)
            return merged(real, kept, self.normal(real) * scale)
        if real.dtype == torch.bool:
            return self.flags(real)
        if not any_integer:
            return real
        if real.any() and ((real == 0) | (real == 1)).all():
            return self.flags(real)
        drawn = self.normal(real) * 3 * scale
        if scale > 1:
            drawn += drawn.sign()  # one draw has no 0, which nothing can be divided by
        return torch.empty_like(real).copy_(drawn if real.dtype.is_signed else drawn.abs())

    def nudged(self, real: Any, share: float = 0.0) -> tuple[Any, Any]:
        """The same values but for the last bit, or for ``share`` of them: each moved one way, and the other way."""
        # The last bit of an 8-bit input is no rounding error of ours.
        if (
            not has_data(real)
            or not (real.is_floating_point() or real.is_complex())
            or real.element_size() == 1
        ):
            return real, real
        step = self.normal(real).sgn() * max(share, torch.finfo(real.dtype).eps)
        wide, kept = real.to(step.dtype), fills(real)
        return merged(real, kept, wide * (1 + step)), merged(real, kept, wide * (1 - step))

    def normal(self, real: torch.Tensor) -> torch.Tensor:
        dtype = real.dtype if real.is_complex() or real.dtype == torch.float64 else torch.float32
        count = real.numel()
        drawn = torch.randn(min(count, _PERIOD), generator=self._generator, dtype=dtype, device="cpu")
        repeated = drawn.repeat(-(-count // _PERIOD))[:count] if count > _PERIOD else drawn
        return repeated.view(real.shape).to(real.device)

    def flags(self, real: torch.Tensor) -> torch.Tensor:
        drawn = torch.empty_like(real).copy_(self.normal(real) > 0)
        if real.ndim and real.shape[-1] > 1:
            # Each row gets both values and keeps its first, so that a mask does not come to hide a whole row.
            drawn[..., 0] = real[..., 0]
            drawn[..., -1] = real[..., 0] == 0
        return drawn


def fills(real: torch.Tensor) -> torch.Tensor:
    return real.real.float() < _MASK_FILL


def merged(real: torch.Tensor, kept: torch.Tensor, drawn: torch.Tensor) -> torch.Tensor:
    """In the layout of ``real``, which a rewrite may depend on."""
    return torch.empty_like(real).copy_(torch.where(kept, real.to(drawn.dtype), drawn))
