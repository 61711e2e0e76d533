"""silu(gate) * up, as one generated loop that reads each operand once and stores only the product.

Nothing else reads the activation.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fxfusion import REG_FUSION_PASS, Match, PatternFusionPass, one_of, pattern


@REG_FUSION_PASS(default=False)
class FuseSiLUAndMul(PatternFusionPass):
    @pattern
    def silu_and_mul(self, gate: Tensor, up: Tensor) -> Tensor:
        return one_of(F.silu(gate), gate * gate.sigmoid()) * up

    def replacement(self, match: Match) -> Any:
        return match.fuse()
