"""Matrix products and convs."""

from __future__ import annotations

from typing import Any

import torch

from fxfusion.targets.onnxruntime.forms.arithmetic import scaled
from fxfusion.targets.onnxruntime.forms.table import form
from fxfusion.targets.onnxruntime.writer import Operand, Writer, require


@form("matmul mm bmm")
def _matmul(w: Writer, x: Operand, other: Operand) -> Any:
    if min(x.ndim, other.ndim) > 1:
        return w.MatMul(x, other)
    # Its fusion of a transpose into a product is wrong for vectors.
    rows, columns = (
        w.Unsqueeze(x, [0]) if x.ndim == 1 else x,
        w.Unsqueeze(other, [1]) if other.ndim == 1 else other,
    )
    return w.reshape(w.MatMul(rows, columns), w.result.shape)


@form("linear")
def _linear(w: Writer, x: Operand, weight: Operand, bias: Operand | None) -> Any:
    require(
        weight.ndim == 2 and (bias is None or bias.ndim == 1),
        "its weight is no matrix, or its bias no vector",
    )
    if x.ndim > 2:
        product = w.MatMul(x, w.permute(weight, [1, 0]))
        return product if bias is None else w.Add(product, bias)
    if x.ndim == 2:
        return w.Gemm(x, weight, bias, transB=1)
    return w.Squeeze(w.Gemm(w.Unsqueeze(x, [0]), weight, bias, transB=1), [0])


@form("addmm baddbmm")
def _add_product(
    w: Writer, x: Operand, first: Operand, second: Operand, beta: Any = 1, alpha: Any = 1
) -> Any:
    require(alpha != 0, "its product is scaled by 0")
    product = scaled(w, w.MatMul(first, second), alpha)
    return product if beta == 0 else w.Add(product, scaled(w, x, beta))


def per_axis(numbers: int | list[int], rank: int) -> list[int]:
    numbers = [numbers] if isinstance(numbers, int) else list(numbers)
    return numbers * rank if len(numbers) == 1 else numbers


def batched(w: Writer, op: str, rank: int, x: Any, *more: Any, **attributes: Any) -> Any:
    """Calls an op on ``rank`` spatial axes, whose operand may lack the batch axis, as the result then does."""
    if w.result.ndim == rank + 2:
        return getattr(w, op)(x, *more, **attributes)
    return w.Squeeze(getattr(w, op)(w.Unsqueeze(x, [0]), *more, **attributes), [0])


def _kernel(weight: Operand) -> list[int]:
    require(all(isinstance(size, int) for size in weight.shape), "its weight has a dynamic size")
    return list(weight.shape[2:])


@form("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def _conv(
    w: Writer, x: Operand, weight: Operand, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Any:
    kernel = _kernel(weight)
    rank = len(kernel)
    dilations = per_axis(dilation, rank)
    if padding == "same":
        spans = [step * (size - 1) for step, size in zip(dilations, kernel)]
        pads = [span // 2 for span in spans] + [span - span // 2 for span in spans]
    else:
        pads = per_axis(0 if padding == "valid" else padding, rank) * 2
    geometry = {
        "kernel_shape": kernel,
        "strides": per_axis(stride, rank),
        "dilations": dilations,
        "pads": pads,
    }
    return batched(w, "Conv", rank, x, weight, bias, group=groups, **geometry)


@form("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def _conv_transpose(w: Writer, x: Operand, weight: Operand, bias: Any, *options: Any) -> Any:
    kernel = _kernel(weight)
    rank, groups = len(kernel), options[3]
    strides, padding, extra, _, dilations = (per_axis(option, rank) for option in options)
    require(all(size < step for size, step in zip(extra, strides)), "its output padding reaches its stride")
    geometry = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": padding * 2}
    return batched(w, "ConvTranspose", rank, x, weight, bias, group=groups, output_padding=extra, **geometry)


@form("upsample_nearest2d.vec")
def _upsample_nearest(w: Writer, x: Operand, size: Any, factors: Any) -> Any:
    modes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return w.Resize(x, None, _whole_factors(w, x, factors), **modes)


@form("upsample_bilinear2d.vec")
def _upsample_bilinear(w: Writer, x: Operand, size: Any, align_corners: bool, factors: Any) -> Any:
    corners = "align_corners" if align_corners else "half_pixel"
    return w.Resize(
        x, None, _whole_factors(w, x, factors), mode="linear", coordinate_transformation_mode=corners
    )


def _whole_factors(w: Writer, x: Operand, factors: list[float] | None) -> torch.Tensor:
    """With other factors, the two round a pixel's place differently."""
    if factors is None:
        require(all(isinstance(size, int) for size in x.shape[2:]), "its factor depends on a dynamic size")
        factors = [new / old for old, new in zip(x.shape[2:], w.result.shape[2:])]
    require(
        all(factor > 1 and factor % 1 == 0 for factor in factors), "its factors are not whole numbers above 1"
    )
    return torch.tensor([1, 1, *factors], dtype=torch.float32)
