"""Attention. Torch gives zeros in a row whose keys are all masked, where a softmax gives NaN."""

from __future__ import annotations

import math
from typing import Any

import torch

from fxfusion.ir.desc import same_shape, same_size
from fxfusion.targets.onnxruntime.forms.table import form
from fxfusion.targets.onnxruntime.writer import CONTRIBUTED, Operand, Writer, require


def _additive(w: Writer, mask: Operand) -> Any:
    return w.Where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask


def _is_hidden(w: Writer, scores: Any) -> Any:
    """For each row, whether it is all -inf. The maximum passes over a NaN, which the sum does not."""
    return w.Equal(w.Max(w.ReduceMax(scores, [-1]), w.ReduceSum(scores, [-1])), -math.inf)


def _for_each_head(w: Writer, x: Operand, heads: Any) -> Any:
    if same_size(x.shape[-3], heads):
        return x
    require(isinstance(heads, int) and isinstance(x.shape[-3], int), "its number of heads is dynamic")
    return w.Gather(x, [head // (heads // x.shape[-3]) for head in range(heads)], axis=x.ndim - 3)


@form("scaled_dot_product_attention")
def _attention(
    w: Writer,
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None,
    dropout: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    require(dropout == 0, "it has dropout")
    require(scale is not None or isinstance(q.shape[-1], int), "its scale depends on a dynamic size")
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    require(scale != 0, "its scale is 0")
    keys, values = (_for_each_head(w, each, q.shape[-3]) if enable_gqa else each for each in (k, v))
    scores = w.FusedMatMul(q, keys, domain=CONTRIBUTED, transB=1, alpha=scale)
    if mask is not None:
        scores = w.Add(scores, _additive(w, mask))
    if is_causal:
        later = w.Less(w.Unsqueeze(w.Range(0, q.shape[-2], 1), [1]), w.Range(0, k.shape[-2], 1))
        # torch's fused kernel never reads a later score. For other shapes it adds a mask, and so keeps a NaN.
        is_fused = q.ndim == 4 and all(same_shape(q.shape[::3], x.shape[::3]) and x.ndim == 4 for x in (k, v))
        scores = (
            w.Where(later, -math.inf, scores) if is_fused else w.Add(scores, w.Where(later, -math.inf, 0.0))
        )
    return w.Where(_is_hidden(w, scores), 0.0, w.MatMul(w.Softmax(scores, axis=-1), values))


@form("fxfusion::self_attention")
def _self_attention(
    w: Writer,
    x: Operand,
    weight: Operand,
    bias: Operand,
    mask: Operand | None,
    heads: int,
    causal: bool,
    scale: float,
) -> Any:
    options = {
        "num_heads": heads,
        "unidirectional": int(causal),
        "scale": scale,
        "mask_filter_value": -math.inf,
    }
    if mask is None:
        return w.Attention(x, weight, bias, domain=CONTRIBUTED, **options)
    shape = [*[1] * (4 - mask.ndim), *mask.shape]
    added = _additive(w, mask) if mask.ndim == 4 else w.reshape(_additive(w, mask), shape)
    is_hidden, tokens = _is_hidden(w, added), x.shape[1]
    added = w.Expand(w.Where(is_hidden, 0.0, added), [1, 1, tokens, tokens])
    result = w.Attention(x, weight, bias, None, None, added, domain=CONTRIBUTED, **options)
    factor = w.cast(w.Not(is_hidden))
    if same_size(shape[1], 1):
        return w.Mul(result, w.Squeeze(factor, [1]))
    by_head = w.reshape(result, [*x.shape[:2], heads, w.result.shape[2] // heads])
    return w.reshape(w.Mul(by_head, w.permute(factor, [0, 2, 1, 3])), w.result.shape)
