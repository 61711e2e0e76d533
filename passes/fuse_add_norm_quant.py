"""add_rms_norm_(x, residual, weight, eps); quantize(out, x, scale) = add_rms_norm_quant(out, x, residual, ...).

These are the in-place kernels of a serving engine. The fused one never stores the normalised x, so the pass is refused
where anything but the quantiser reads it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfusion import REG_FUSION_PASS, Match, PatternFusionPass, pattern


def add_rms_norm_(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    x.copy_(F.rms_norm(residual.add_(x), weight.shape, weight, eps))


def quantize(out: Tensor, x: Tensor, scale: Tensor) -> None:
    limit = torch.finfo(torch.float8_e4m3fn).max
    out.copy_((x.float() / scale).clamp(-limit, limit))


def add_rms_norm_quant(
    out: Tensor, x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, eps: float
) -> None:
    quantize(out, F.rms_norm(residual.add_(x).float(), weight.shape, weight.float(), eps), scale)


engine = torch.ops.fxfusion_examples
if not hasattr(engine, "add_rms_norm_quant"):  # load_passes runs a file again once it has changed
    torch.library.custom_op("fxfusion_examples::add_rms_norm_", add_rms_norm_, mutates_args=["x", "residual"])
    torch.library.custom_op("fxfusion_examples::quantize", quantize, mutates_args=["out"])
    torch.library.custom_op(
        "fxfusion_examples::add_rms_norm_quant", add_rms_norm_quant, mutates_args=["out", "residual"]
    )


@REG_FUSION_PASS(default=False)
class FuseAddNormQuant(PatternFusionPass):
    @pattern
    def unfused(
        self, out: Tensor, x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, eps: float
    ) -> Any:
        engine.add_rms_norm_(x, residual, weight, eps)
        engine.quantize(out, x, scale)
        return out

    def replacement(self, match: Match) -> Any:
        engine.add_rms_norm_quant(
            *(match[name] for name in ("out", "x", "residual", "weight", "scale", "eps"))
        )
        return match["out"]
