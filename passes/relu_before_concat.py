"""relu(cat(xs)) = cat([relu(x) for x in xs]), so that each ReLU can fuse with the op that feeds it.

It holds for any number of tensors. It needs no shapes, so it runs in the first stage.
"""

from typing import Any

import torch
from torch import Tensor

from fxfusion import REG_FUSION_PASS, CustomPassStage, Match, PatternFusionPass, pattern


@REG_FUSION_PASS(stage=CustomPassStage.BEFORE_INFER_SHAPE, default=False)
class ReluBeforeConcat(PatternFusionPass):
    @pattern
    def concat_relu(self, tensors: list[Tensor], dim: int) -> Tensor:
        return torch.relu(torch.cat(tensors, dim))

    def replacement(self, match: Match) -> Any:
        return torch.cat([torch.relu(x) for x in match["tensors"]], match["dim"])
