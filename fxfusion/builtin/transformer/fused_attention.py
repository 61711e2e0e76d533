"""Cheaper ways to call scaled_dot_product_attention, whether the model or a pass wrote the call."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    FusionBasePass,
    Graph,
    SubgraphBoundary,
    SubgraphRewriter,
    Value,
    same_shape,
)
from fxfusion.builtin.transformer.operands import NAN_IS_OBSERVED, dense, has_dense_rows, is_call, is_one
from fxfusion.ir.observers import nan_is_observed

_OP = "scaled_dot_product_attention"
_OPERANDS = ("query", "key", "value")
_SURE_MASK = -1e9  # a score with this added has no weight left


def _calls(graph: Graph) -> Iterator[Value]:
    # With dropout, another kernel would draw other numbers.
    return (call for call in graph.find(_OP) if is_call(call, _OP) and call["dropout_p"] == 0)


def _called_with(call: Value, *inputs: Value, **changes: Any) -> Any:
    return F.scaled_dot_product_attention(**call.arguments | changes)


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.AttentionMask")
class AttentionMask(FusionBasePass):
    """Attention with a mask that hides nothing needs no mask, and one that hides exactly the later keys is
    is_causal=True.

    The mask is a constant, either boolean or zero where it shows and at most -1e9 (or the dtype's lowest
    number) where it hides. The scale is positive, there is no dropout, and every later op is known to hand a
    NaN on.
    """

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for call in _calls(graph):
            if call["attn_mask"] is None or call["is_causal"] or (mask := call["attn_mask"].constant) is None:
                continue
            shown = mask if mask.dtype == torch.bool else mask == 0
            if nan_is_observed(call):
                rewriter.reject(call, NAN_IS_OBSERVED)
            elif shown.all():
                rewriter.replace(SubgraphBoundary([call]), partial(_called_with, call, attn_mask=None))
            elif not _is_causal(call, mask, shown):
                rewriter.reject(call, "the mask is neither empty nor causal")
            elif not (call["scale"] is None or (type(call["scale"]) is float and call["scale"] > 0)):
                rewriter.reject(call, "the causal kernel needs a positive scale")
            else:
                causal = partial(_called_with, call, attn_mask=None, is_causal=True)
                rewriter.replace(SubgraphBoundary([call]), causal)


def _is_causal(call: Value, mask: torch.Tensor, shown: torch.Tensor) -> bool:
    if not same_shape(mask.shape[-2:], (call["query"].shape[-2], call["key"].shape[-2])):
        return False
    hidden = ~mask if mask.dtype == torch.bool else mask <= max(_SURE_MASK, torch.finfo(mask.dtype).min)
    earlier = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
    return bool(torch.where(earlier, shown, hidden).all())


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.GroupedQueryAttention")
class GroupedQueryAttention(FusionBasePass):
    """Attention on keys and values whose heads are each repeated n times is attention on the heads themselves
    with enable_gqa=True.

    The operands have four axes, the copies of a head are adjacent (as from repeat_interleave, or expand and
    reshape), keys and values are repeated equally often, and there is no dropout.
    """

    optional = True

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for call in _calls(graph):
            if any(call[name].ndim != 4 for name in _OPERANDS):
                continue
            key, value = _distinct_heads(call["key"]), _distinct_heads(call["value"])
            if key is None or value is None:
                continue
            heads = [call[name].shape[1] for name in _OPERANDS]
            if not same_shape((key.shape[1], *heads[1:]), (value.shape[1], heads[0], heads[0])):
                rewriter.reject(
                    call, "keys and values are not repeated equally, up to the heads of the queries"
                )
            elif key.is_written or value.is_written:
                rewriter.reject(call, "the keys or values may be mutated after they are repeated")
            else:
                rewriter.replace(SubgraphBoundary([call]), partial(_grouped, call, key, value))


def _grouped(call: Value, key: Value, value: Value, *inputs: Value) -> Any:
    key, value = (dense(each.squeeze(2) if each.ndim == 5 else each) for each in (key, value))
    return _called_with(call, key=key, value=value, enable_gqa=True)


def _original(value: Value) -> Value:
    while is_call(value, "contiguous", "clone") and not value.is_written:
        value = value["input"]
    return value


def _distinct_heads(repeated: Value) -> Value | None:
    """What ``repeated`` repeats, as [batch, heads, keys, channels] or [batch, heads, 1, ...]."""
    repeated = _original(repeated)
    if repeated.is_written:
        return None
    if is_call(repeated, "repeat_interleave"):
        uniform = type(repeated["repeats"]) is int and repeated.arguments.get("dim") in (1, -3)
        return repeated["input"] if uniform else None
    if not is_call(repeated, "reshape", "flatten"):
        return None
    copies = _original(repeated["input"])
    if copies.is_written or not is_call(copies, "expand", "repeat") or (source := copies["input"]).ndim != 5:
        return None
    batch, heads, one, *matrix = source.shape
    count = copies.shape[2]
    if not is_one(one) or not same_shape(copies.shape, (batch, heads, count, *matrix)):
        return None
    if not same_shape(repeated.shape, (batch, heads * count, *matrix)):
        return None
    return source["input"] if is_call(source, "unsqueeze") and source["dim"] in (2, -3) else source


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.AttentionLayout")
class AttentionLayout(FusionBasePass):
    """Attention on operands with fewer than four axes, or with a strided last axis, is attention on dense
    operands with leading axes of size 1, which the fused kernel can take.

    The operands have the same batch axes, and there is no dropout. With a floating-point mask the weights
    must be frozen, because the fused kernel has other gradients in a fully masked row. Every later op is known
    to hand a NaN on.
    """

    optional = True

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for call in _calls(graph):
            operands, mask = [call[name] for name in _OPERANDS], call["attn_mask"]
            if call.ndim > 4 or not all(same_shape(each.shape[:-2], call.shape[:-2]) for each in operands):
                continue
            if (
                call.ndim == 4
                and all(map(has_dense_rows, operands))
                and (mask is None or mask.ndim in (2, 4))
            ):
                continue
            if mask is not None and mask.is_floating_point() and not self.context.frozen:
                rewriter.reject(
                    call, "the mask may cover a whole row, where the fused kernel has other gradients"
                )
            elif nan_is_observed(call):
                rewriter.reject(call, NAN_IS_OBSERVED)
            else:
                rewriter.replace(SubgraphBoundary([call]), partial(_on_four_axes, call))


def _on_four_axes(call: Value, *inputs: Value) -> Any:
    def lifted(value: Any) -> Any:
        return value if value is None or value.ndim == 4 else value[(None,) * (4 - value.ndim)]

    operands = {name: lifted(dense(call[name])) for name in _OPERANDS}
    result = _called_with(call, attn_mask=lifted(call["attn_mask"]), **operands)
    return result if call.ndim == 4 else result.reshape(call.shape)
