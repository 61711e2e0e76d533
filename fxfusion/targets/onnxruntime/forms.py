"""The ops that are not left to the ONNX exporter, whose form for them is slower or gives another answer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.onnx.ops import symbolic

aten = torch.ops.aten


def _additive(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The mask as numbers to add to the scores, and a factor that is 0 in the rows where it hides every key.

    Torch gives zeros in such a row, where a softmax gives NaN.
    """
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(dtype)
    shows_a_key = mask.amax(-1, keepdim=True) != -math.inf
    return torch.where(shows_a_key, mask, 0.0), shows_a_key.to(dtype)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    if (kwargs.get("scale") or 0) < 0:
        q, kwargs["scale"] = -q, -kwargs["scale"]  # the exporter takes its square root
    if mask is None:
        return aten.scaled_dot_product_attention(q, k, v, None, *args, **kwargs)
    added, factor = _additive(mask, q.dtype)
    return aten.scaled_dot_product_attention(q, k, v, added, *args, **kwargs) * factor


def _self_attention(
    x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None, heads: int, causal: bool, scale: float
) -> Tensor:
    def kernel(*more: Tensor | None) -> Tensor:
        options: dict[str, Any] = {
            "num_heads": heads,
            "unidirectional": int(causal),
            "scale": scale,
            "mask_filter_value": -math.inf,
        }
        shape = [*x.shape[:-1], weight.shape[1] // 3]
        return symbolic(
            "com.microsoft::Attention",
            [x, weight, bias, *more],
            options,
            dtype=x.dtype,
            shape=shape,
            version=1,
        )

    if mask is None:
        return kernel()
    added, factor = _additive(mask[(None,) * (4 - mask.ndim)], x.dtype)
    result = kernel(None, None, added.expand(-1, -1, x.shape[1], x.shape[1]))
    if factor.shape[1] == 1:
        return result * factor.squeeze(1)
    return (result.unflatten(-1, (heads, -1)) * factor.transpose(1, 2)).flatten(2)


def _global_pool(x: Tensor) -> Tensor:
    """Unlike ReduceMean, this leaves the image in the blocked layout of the convs around it."""
    return symbolic("GlobalAveragePool", [x], dtype=x.dtype, shape=[*x.shape[:2], 1, 1])


def _adaptive_pool(x: Tensor, size: list[int]) -> Tensor:
    return _global_pool(x) if x.ndim == 4 and set(size) == {1} else aten.adaptive_avg_pool2d(x, size)


def _mean(x: Tensor, dim: list[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    if x.ndim != 4 or dtype is not None or sorted(axis % 4 for axis in dim or ()) != [2, 3]:
        return aten.mean.dim(x, dim, keepdim, dtype=dtype)
    return _global_pool(x) if keepdim else _global_pool(x).flatten(1)


FORMS: dict[Any, Callable[..., Tensor]] = {
    aten.scaled_dot_product_attention.default: _attention,
    torch.ops.fxfusion.self_attention.default: _self_attention,
    aten.adaptive_avg_pool2d.default: _adaptive_pool,
    aten.mean.dim: _mean,
}


def use_forms(region: fx.GraphModule) -> None:
    for node in region.graph.nodes:
        node.target = FORMS.get(node.target, node.target)
    region.recompile()
