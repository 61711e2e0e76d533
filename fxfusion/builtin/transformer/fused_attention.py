"""Cheaper ways to call scaled_dot_product_attention, whether the model or a pass wrote the call."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fxfusion import (
    REG_DECOMPOSE_PASS,
    REG_FUSION_PASS,
    SKIP,
    Const,
    CustomPassStage,
    DecomposePass,
    Match,
    PatternFusionPass,
    Reject,
    Value,
    call,
    chain,
    may_outlive,
    maybe,
    one_of,
    only_if,
    pattern,
    same_shape,
)
from fxfusion.builtin.transformer.operands import (
    NAN_IS_OBSERVED,
    dense,
    has_dense_rows,
    mask_or_zero,
    needs_mask,
    on_four_axes,
)
from fxfusion.ir.observers import nan_is_observed

# No pass here takes a call with dropout, for which another kernel would draw other numbers.
_ATTENTION = "scaled_dot_product_attention"
_OPERANDS = ("query", "key", "value")
_FEW_KEYS = Reject("on so few keys, the kernel without a mask would give zeros for a NaN")
_SURE_MASK = -1e9  # a score with this added has no weight left


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.AttentionMask")
class AttentionMask(PatternFusionPass):
    """Attention with a mask that hides nothing needs no mask, and one that hides exactly the later keys is
    is_causal=True.

    The mask is a constant, either boolean or zero where it shows and at most -1e9 (or the dtype's lowest
    number) where it hides. The scale is positive, there is no dropout, and every later op is known to hand a
    NaN on. On the CPU there are at least 16 keys, since on fewer torch's kernel keeps a NaN only if it has a mask.
    """

    @pattern
    def masked(self, query: Tensor, key: Tensor, mask: Const) -> Any:
        return call(_ATTENTION, query, key, attn_mask=mask, dropout_p=0.0, is_causal=False)

    def meet_requirements(self, match: Match) -> Any:
        if needs_mask(match["key"]):
            return SKIP if match["mask"].constant.numel() == 1 else _FEW_KEYS
        return not nan_is_observed(match.outputs[0]) or Reject(NAN_IS_OBSERVED)

    def replacement(self, match: Match) -> Any:
        attention, mask = match.outputs[0], match["mask"].constant
        shown = mask if mask.dtype == torch.bool else mask == 0
        if shown.all():
            return attention.with_args(attn_mask=None)
        hidden = ~mask if mask.dtype == torch.bool else mask <= max(_SURE_MASK, torch.finfo(mask.dtype).min)
        whole = same_shape(mask.shape[-2:], (match["query"].shape[-2], match["key"].shape[-2]))
        if not whole or not (shown.tril() | hidden.triu(1)).all():
            return Reject("the mask is neither empty nor causal")
        if not ((scale := attention["scale"]) is None or (type(scale) is float and scale > 0)):
            return Reject("the causal kernel needs a positive scale")
        return attention.with_args(attn_mask=None, is_causal=True)


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.AdditiveMask")
class AdditiveMask(PatternFusionPass):
    """A boolean mask becomes the zeros and minus infinities that each attention would make of it, and keep for
    its backward. The layers then share one tensor.

    A gradient may be taken, the mask is a constant, and several calls read it.
    """

    @pattern
    def masked(self, query: Tensor, mask: Const) -> Any:
        return call(_ATTENTION, query, attn_mask=mask)

    def meet_requirements(self, match: Match) -> Any:
        mask = match["mask"]
        is_shared = len(mask.users) > 1 or (mask.node, match["query"].dtype) in self._additive
        return (match.graph.trains and mask.dtype == torch.bool and is_shared) or SKIP

    def replacement(self, match: Match) -> Any:
        mask, dtype = match["mask"], match["query"].dtype
        if (key := (mask.node, dtype)) not in self._additive:
            self._additive[key] = torch.where(mask.constant, 0.0, -torch.inf).to(dtype)
        return match.outputs[0].with_args(attn_mask=self._additive[key])

    @cached_property
    def _additive(self) -> dict[Any, Tensor]:
        return {}


def _repeated_heads(x: Any) -> Any:
    """x is [batch, heads, keys, channels], or has an axis of size 1 behind its heads."""

    def copied(y: Any) -> Any:
        return chain(y, lambda y: may_outlive(call(["contiguous", "clone"], y)))

    def spreads(new: Value) -> bool:
        return new.ndim == 5 and same_shape(new["input"].shape, (*new.shape[:2], 1, *new.shape[3:]))

    def merges(new: Value) -> bool:
        batch, heads, count, *matrix = new["input"].shape
        return same_shape(new.shape, (batch, heads * count, *matrix))

    single = maybe(x, lambda x: may_outlive(call("unsqueeze", x, dim=2)))
    copies = copied(may_outlive(only_if(call(["expand", "repeat"], single), spreads)))
    interleaved = only_if(call("repeat_interleave", x, dim=1), lambda new: type(new["repeats"]) is int)
    return copied(may_outlive(one_of(only_if(call(["reshape", "flatten"], copies), merges), interleaved)))


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.GroupedQueryAttention")
class GroupedQueryAttention(PatternFusionPass):
    """Attention on keys and values whose heads are each repeated n times is attention on the heads themselves
    with enable_gqa=True.

    The operands have four axes, the copies of a head are adjacent (as from repeat_interleave, or expand and
    reshape), keys and values are repeated equally often, and there is no dropout.
    """

    optional = True

    @pattern
    def repeated(self, key: Tensor, value: Tensor) -> Any:
        attention = call(_ATTENTION, key=_repeated_heads(key), value=_repeated_heads(value), dropout_p=0.0)
        return only_if(attention, lambda attention: all(attention[name].ndim == 4 for name in _OPERANDS))

    def meet_requirements(self, match: Match) -> Any:
        key, value, (*repeats, attention) = match["key"], match["value"], match.nodes
        heads = [attention[name].shape[1] for name in _OPERANDS]
        if not same_shape((key.shape[1], *heads[1:]), (value.shape[1], heads[0], heads[0])):
            return Reject("keys and values are not repeated equally, up to the heads of the queries")
        if any(each.is_written for each in (key, value, *repeats)):
            return Reject("the keys or values may be mutated after they are repeated")
        return True

    def replacement(self, match: Match) -> Any:
        key, value = (dense(x.squeeze(2) if x.ndim == 5 else x) for x in (match["key"], match["value"]))
        return match.outputs[0].with_args(key=key, value=value, enable_gqa=True)


@REG_DECOMPOSE_PASS(_ATTENTION, stage=CustomPassStage.BUILTIN_FUSION, name="builtin.AttentionLayout")
class AttentionLayout(DecomposePass):
    """Attention on operands with fewer than four axes, or with a strided last axis, is attention on dense
    operands with leading axes of size 1, which the fused kernel can take.

    The operands have the same batch axes, and there is no dropout. With a floating-point mask the weights
    must be frozen, because the fused kernel has other gradients in a fully masked row. Every later op is known
    to hand a NaN on. Causal attention on the CPU has at least 16 keys.
    """

    optional = True

    def meet_requirements(self, node: Value) -> Any:
        operands, mask = [node[name] for name in _OPERANDS], node["attn_mask"]
        same_batch = all(same_shape(each.shape[:-2], node.shape[:-2]) for each in operands)
        fits = node.ndim == 4 and all(map(has_dense_rows, operands)) and (mask is None or mask.ndim in (2, 4))
        if fits or node.ndim > 4 or not same_batch or node["dropout_p"] != 0:
            return SKIP
        if mask is not None and mask.is_floating_point() and not self.context.frozen:
            return Reject("the mask may cover a whole row, where the fused kernel has other gradients")
        if node["is_causal"] and needs_mask(node["key"]):
            return _FEW_KEYS
        return not nan_is_observed(node) or Reject(NAN_IS_OBSERVED)

    def replacement(self, node: Value) -> Any:
        operands = {name: on_four_axes(dense(node[name])) for name in _OPERANDS}
        mask = None if node["attn_mask"] is None else on_four_axes(node["attn_mask"])
        result = node.with_args(attn_mask=mask_or_zero(mask, node["key"]), **operands)
        return result if node.ndim == 4 else result.reshape(node.shape)
