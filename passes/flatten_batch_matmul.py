"""[b, m, k] @ [k, n] = reshape([b * m, k] @ [k, n], [b, m, n]), for hardware that multiplies only matrices.

It holds for any sizes. They may be dynamic: a replacement computes with them as it does with numbers.
"""

from typing import Any

from torch import Tensor

from fxfusion import REG_FUSION_PASS, CustomPassStage, Match, PatternFusionPass, Reject, pattern


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_INFER_SHAPE, default=False)
class FlattenBatchMatMul(PatternFusionPass):
    @pattern
    def matmul(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight

    def meet_requirements(self, match: Match) -> Any:
        ranks = match["x"].ndim, match["weight"].ndim
        return ranks == (3, 2) or Reject("the product is not [b, m, k] @ [k, n]")

    def replacement(self, match: Match) -> Any:
        x, weight = match["x"], match["weight"]
        b, m, k = x.shape
        return (x.reshape(b * m, k) @ weight).reshape(b, m, weight.shape[1])
