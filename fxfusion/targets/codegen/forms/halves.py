"""A call in bfloat16 or float16 is its form in float32, with the roundings that eager makes around it.

None is left out, so a later op sees the same ties and overflows. Inside one op, sums are not rounded.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fxfusion.ir.literals import map_leaves
from fxfusion.ir.traits import ops
from fxfusion.targets.codegen.forms.table import HALVES, Call, require
from fxfusion.targets.codegen.ir.expressions import A, literal
from fxfusion.targets.codegen.ir.sizes import Polynomial
from fxfusion.targets.codegen.ir.tensors import Retyped, Tensor, cast, pointwise, widened

_ROUNDS_NUMBERS = ("add", "sub", "pow")
_KEEPS_A_SINGLE_FACTOR = ("mul", "div")
_CASTS_ITS_INPUT = ("sum", "cumsum", "cumprod")
_ROUNDS_ON_ITS_WAY = ("prod", "nll_loss_nd", "cross_entropy_loss")
_PICKS = {"neg", "abs", "sign", "relu", "amax", "amin", "max", "min"}  # whose results need no rounding
_PICKS |= {f"{kind}max_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)}


def in_float32(name: str, function: Callable[..., Any], call: Call, given: dict[str, Any]) -> Any:
    dtype = call.dtype
    require(
        dtype not in HALVES or name not in _ROUNDS_ON_ITS_WAY,
        "eager rounds its partial results to 16 bits, in an order of its own",
    )

    def operand(role: str, x: Any) -> Any:
        if dtype in HALVES and _is_rounded(name, role, x):
            if isinstance(x, (int, float)):
                return literal(x, dtype).value
            x = cast(x, dtype) if isinstance(x, Tensor) else pointwise(A, x, dtype=dtype)
        return widened(x) if isinstance(x, Tensor) else x

    def result(y: Tensor | None) -> Tensor | None:
        if y is None or dtype not in HALVES or not y.dtype.is_floating_point:
            return y
        return Retyped(y.shape, dtype, y) if name in _PICKS else cast(y, dtype)

    wide = {role: map_leaves(item, lambda x, role=role: operand(role, x)) for role, item in given.items()}  # type: ignore[misc]
    made = function(replace(call, dtype=torch.float32, narrow=dtype) if dtype in HALVES else call, **wide)
    return [*map(result, made)] if isinstance(made, list) else result(made)


def stored(call: Call, x: Tensor) -> Tensor:
    """A value between two of the ops that eager makes this call of."""
    return widened(cast(x, call.narrow)) if call.narrow else x


def _is_rounded(name: str, role: str, x: Any) -> bool:
    """True if torch's CPU kernel first brings this operand to the dtype of the result."""
    if not isinstance(x, Tensor):
        return name in _ROUNDS_NUMBERS and isinstance(x, (int, float, Polynomial))
    if name in _KEEPS_A_SINGLE_FACTOR and role == "other" and x.numel == 1:
        return False
    return name in ops.POINTWISE or name in _CASTS_ITS_INPUT
