"""(rms_norm(x + residual) * weight, x + residual) = add_rms_norm(x, residual, weight, eps), one custom op.

It holds for any epsilon, where the norm is over the last axis and all operands have one dtype. The sum is the
pattern's second result, so the next block may go on reading it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    Match,
    PatternFusionPass,
    Reject,
    capture,
    one_of,
    pattern,
    same_shape,
)


def reference(x: Tensor, residual: Tensor, weight: Tensor, eps: float | None) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, eps), total


def save_operands(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    *tensors, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    pull_back = torch.func.vjp(lambda x, r, w: reference(x, r, w, ctx.eps), *ctx.saved_tensors)[1]
    return *pull_back(gradients), None


# An op lasts as long as the process, and load_passes runs a file again once it has changed.
if not hasattr(torch.ops.fxfusion_examples, "add_rms_norm"):
    # Give it your hardware's kernel with torch.library.register_kernel.
    op = torch.library.custom_op("fxfusion_examples::add_rms_norm", reference, mutates_args=())
    op.register_fake(reference)
    op.register_autograd(backward, setup_context=save_operands)


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_INFER_SHAPE, default=False)
class FuseAddRMSNorm(PatternFusionPass):
    @pattern
    def add_norm(
        self,
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        shape: list[int],
        wide: torch.dtype,
        eps: float | None,
    ) -> tuple[Tensor, Tensor]:
        total = capture("total", x + residual)
        upcast = total.to(wide)  # a cast in a pattern also matches where the model has none
        normed = upcast * torch.rsqrt(upcast.pow(2).mean(-1, keepdim=True) + eps)
        return one_of(F.rms_norm(total, shape, weight, eps), weight * normed.to(total.dtype)), total

    def meet_requirements(self, match: Match) -> Any:
        total = match["total"]
        if not same_shape(match["weight"].shape, total.shape[-1:]):
            return Reject("the weight does not have one value for each channel of the last axis")
        if any(match[name].dtype != total.dtype for name in ("x", "residual", "weight")):
            return Reject("the operands differ in dtype")
        wide = match.get("wide", total.dtype)
        return torch.promote_types(wide, total.dtype) == wide or Reject("the model rounds the sum first")

    def replacement(self, match: Match) -> Any:
        operands = (match[name] for name in ("x", "residual", "weight", "eps"))
        return torch.ops.fxfusion_examples.add_rms_norm(*operands)
