"""dist.all_reduce(x); total = x + residual; rms_norm(total) = all_reduce_add_norm(x, residual, weight, eps, group).

The fused op has an ordered effect, so it takes the collective's place among the others. Nothing else reads x.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fxfusion import REG_FUSION_PASS, Match, PatternFusionPass, pattern


def reference(x: Tensor, residual: Tensor, weight: Tensor, eps: float, group: str) -> tuple[Tensor, Tensor]:
    collectives = torch.ops._c10d_functional
    total = collectives.wait_tensor(collectives.all_reduce(x, "sum", group)) + residual
    return F.rms_norm(total, weight.shape, weight, eps), total


if not hasattr(torch.ops.fxfusion_examples, "all_reduce_add_norm"):
    op = torch.library.custom_op("fxfusion_examples::all_reduce_add_norm", reference, mutates_args=())
    op.register_fake(lambda x, residual, *rest: (x + residual, x + residual))
    op.register_effect(torch.library.EffectType.ORDERED)


@REG_FUSION_PASS(default=False)
class FuseAllReduceNorm(PatternFusionPass):
    @pattern
    def unfused(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, group: str) -> Any:
        dist.all_reduce(x, group=group)  # type: ignore[call-overload]
        total = x + residual
        return F.rms_norm(total, weight.shape, weight, eps), total

    def replacement(self, match: Match) -> Any:
        operands = (match[name] for name in ("x", "residual", "weight", "eps", "group"))
        return torch.ops.fxfusion_examples.all_reduce_add_norm(*operands)
