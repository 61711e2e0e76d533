"""The ops that this target's passes emit and torch does not have."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfusion.ir.traits import ops


@torch.library.custom_op("fxfusion::self_attention", mutates_args=())
def self_attention(
    x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None, heads: int, causal: bool, scale: float
) -> Tensor:
    """The columns of ``x @ weight + bias`` are all queries, then all keys, then all values.

    Saved modules refer to this op by its name. This body runs only if the call stays in torch.
    """
    q, k, v = F.linear(x, weight.t(), bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    result = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)
    return result.transpose(1, 2).flatten(2).contiguous()


@self_attention.register_fake
def _(x: Tensor, weight: Tensor, *options: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[1] // 3))


ops.declare(self_attention, ops.ANY_LAYOUT, ops.NO_GRADIENT)
