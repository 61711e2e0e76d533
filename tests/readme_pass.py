"""The pass of the README, as a user writes it."""

import torch

from fxfusion import REG_FUSION_PASS, CustomPassStage, PatternFusionPass, Reject, pattern


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_INFER_SHAPE)
class MatMulAdd(PatternFusionPass):
    @pattern
    def matmul_add(self, a, b, c):
        return a @ b + c

    def meet_requirements(self, match):
        return match["a"].ndim == match["b"].ndim == 2 or Reject("addmm takes matrices")

    def replacement(self, match):
        return torch.addmm(match["c"], match["a"], match["b"])
