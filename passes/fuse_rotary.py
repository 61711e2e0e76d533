"""x * cos + cat(-b, a) * sin, for the two halves a and b of x, as one generated loop that stores only its result.

Nothing else reads the values in between.
"""

from typing import Any

import torch
from torch import Tensor

from fxfusion import REG_FUSION_PASS, CustomPassStage, Match, PatternFusionPass, pattern


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_INFER_SHAPE, default=False)
class FuseRotary(PatternFusionPass):
    @pattern
    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        half = x.shape[-1] // 2
        return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin

    def replacement(self, match: Match) -> Any:
        return match.fuse()
