"""a @ b + c = addmm(c, a, b), for matrices, where c has their dtype and broadcasts to the product."""

from __future__ import annotations

from typing import Any

import torch

from fxfusion import REG_FUSION_PASS, CustomPassStage, Match, PatternFusionPass, Reject, Value, pattern


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.MatMulAdd")
class MatMulAdd(PatternFusionPass):
    """a @ b + c is addmm(c, a, b).

    a and b are matrices, and c has their dtype and broadcasts to their product.
    """

    @pattern
    def matmul_add(self, a: Value, b: Value, c: Value) -> Any:
        return a @ b + c

    def meet_requirements(self, match: Match) -> Any:
        return match["a"].ndim == match["b"].ndim == 2 or Reject("addmm takes matrices")

    def replacement(self, match: Match) -> Any:
        return torch.addmm(match["c"], match["a"], match["b"])
