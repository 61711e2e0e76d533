"""add(x, 0) = x, where add is an op of your own, defined with torch.library.

It holds where the other operand is a constant of zeros. The rewriter itself refuses it if the zeros
widen the shape or dtype, or if the sum was a copy that someone may write to.
"""

from typing import Any

import torch
from torch import Tensor

from fxfusion import REG_FUSION_PASS, CustomPassStage, Match, PatternFusionPass, Reject, one_of, pattern

# An op lasts as long as the process, and load_passes runs a file again once it has changed.
if not hasattr(torch.ops.fxfusion_examples, "add"):

    @torch.library.custom_op("fxfusion_examples::add", mutates_args=())
    def add(x: Tensor, y: Tensor) -> Tensor:
        return x + y

    add.register_fake(lambda x, y: x + y)
    add.register_autograd(lambda context, gradient: (gradient, gradient))


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_INFER_SHAPE, default=False)
class RemoveCustomAddZero(PatternFusionPass):
    @pattern
    def add_zero(self, x: Tensor, zero: Tensor) -> Tensor:
        add = torch.ops.fxfusion_examples.add
        return one_of(add(x, zero), add(zero, x))  # the matcher cannot know that a custom op commutes

    def meet_requirements(self, match: Match) -> Any:
        known = match["zero"].constant
        return (known is not None and not known.any()) or Reject("the operand is not a constant zero")

    def replacement(self, match: Match) -> Any:
        return match["x"]
