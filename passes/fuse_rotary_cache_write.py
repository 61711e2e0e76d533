"""keys[slots] = rotate(k); values[slots] = v; rotate(q) = rotary_cache_write(q, k, v, cos, sin, keys, values, slots).

One launch is worth it only for few tokens. With a dynamic count, the result chooses at each call.
"""

from typing import Any

import torch
from torch import Tensor

from fxfusion import REG_FUSION_PASS, Match, PatternFusionPass, pattern

MAX_TOKENS = 16
OPERANDS = ("q", "k", "v", "cos", "sin", "keys", "values", "slots")


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def reference(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    keys[slots] = rotate(k, cos, sin)
    values[slots] = v
    return rotate(q, cos, sin)


if not hasattr(torch.ops.fxfusion_examples, "rotary_cache_write"):
    op = torch.library.custom_op(
        "fxfusion_examples::rotary_cache_write", reference, mutates_args=["keys", "values"]
    )
    op.register_fake(lambda q, k, v, cos, sin, *cache: rotate(q, cos, sin))


@REG_FUSION_PASS(default=False)
class FuseRotaryCacheWrite(PatternFusionPass):
    @pattern
    def unfused(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos: Tensor,
        sin: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
    ) -> Tensor:
        return reference(q, k, v, cos, sin, keys, values, slots)

    def meet_requirements(self, match: Match) -> Any:
        return match["slots"].numel() <= MAX_TOKENS

    def replacement(self, match: Match) -> Any:
        return torch.ops.fxfusion_examples.rotary_cache_write(*(match[name] for name in OPERANDS))
