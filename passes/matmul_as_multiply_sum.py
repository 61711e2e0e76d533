"""[..., m, k] @ [..., k, 1] = sum(a * b.mT, -1), which spares a matrix unit a batch of tiny products.

It holds for any sizes, and pays while k is short: at most options["max_inner_size"], or 8.
"""

from typing import Any

import torch
from torch import Tensor

from fxfusion import REG_FUSION_PASS, CustomPassStage, Match, PatternFusionPass, Reject, pattern


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_INFER_SHAPE, default=False)
class MatMulAsMultiplySum(PatternFusionPass):
    @pattern
    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def meet_requirements(self, match: Match) -> Any:
        a, b = match["a"], match["b"]
        if a.ndim < 3 or b.ndim < 3:
            return Reject("the product is not batched")
        # A comparison that does not hold for every value of a dynamic size refuses the match by itself.
        if b.shape[-1] != 1:
            return Reject("the product has more than one column")
        limit = self.context.options.get("max_inner_size", 8)
        return a.shape[-1] <= limit or Reject(f"the inner size is over {limit}")

    def replacement(self, match: Match) -> Any:
        a, b = match["a"], match["b"]
        # As matmul does, keep 16-bit products in float32: they can overflow where their sum does not.
        wide = torch.promote_types(a.dtype, torch.float32) if a.dtype.is_floating_point else a.dtype
        return (a.to(wide) * b.to(wide).mT).sum(-1, keepdim=True).to(a.dtype)
