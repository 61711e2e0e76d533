"""softmax(scale * q @ k.mT + mask) @ v = scaled_dot_product_attention(q, k, v, mask, scale=scale)."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfusion import (
    REG_FUSION_PASS,
    SKIP,
    CustomPassStage,
    Match,
    PatternFusionPass,
    Reject,
    Value,
    call,
    capture,
    chain,
    maybe,
    one_of,
    only_if,
    ops,
    pattern,
    same_shape,
)
from fxfusion.builtin.axes import reshaped
from fxfusion.builtin.products import Labelled, Labels, arranged
from fxfusion.builtin.transformer.masks import Terms
from fxfusion.builtin.transformer.operands import (
    NAN_IS_OBSERVED,
    dense,
    is_cast,
    is_one,
    mask_or_zero,
    on_four_axes,
    share_tokens,
)
from fxfusion.builtin.transformer.products import (
    queries_by_keys,
    swaps_last_axes,
    unscaled,
    weights_by_values,
)
from fxfusion.ir.observers import nan_is_observed

_MAX_STEPS = 16  # keeps the work for each softmax bounded


def _product(a: Any, b: Any) -> Any:
    return one_of(a @ b, call("einsum", tensors=[a, b]))


def _copied(y: Any) -> Any:
    """The same matrices, in another dtype or with their batch axes grouped in another way."""
    return one_of(
        only_if(call(ops.RESHAPE, y), lambda new: same_shape(new.shape[-2:], new["input"].shape[-2:])),
        only_if(call("expand", y), lambda new: same_shape(new.shape, new["input"].shape)),
        only_if(call("to", y), is_cast),
        call("clone", y),
        call("dropout", y, train=True),  # to be refused: idle dropout needs no mention
    )


def _scaled_or_masked(y: Any) -> Any:
    y = capture("sources", y)
    arithmetic = call(["mul", "add", "sub"], y), call("div", y, rounding_mode=None)
    fills = call(["masked_fill", "where"], input=y), call("where", other=y)
    return capture("steps", one_of(*arithmetic, *fills, _copied(y)))


def _less_row_maximum(y: Any) -> Any:
    highest = one_of(y.amax(-1, keepdim=True), y.max(-1, keepdim=True)[0])
    return y - chain(highest, lambda highest: call("detach", highest))


def _copied_or_swapped(y: Any) -> Any:
    return capture("copies", one_of(_copied(y), only_if(call(ops.TRANSPOSE, y), swaps_last_axes)))


def _mixing(match: Match) -> Any:
    swaps = sum(copy.op in ops.TRANSPOSE for copy in match.get("copies", []))
    return weights_by_values(match.outputs[0], match["weights"], transposed=swaps % 2 == 1)


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.Attention")
class Attention(PatternFusionPass):
    """softmax(scale * q @ k.mT + mask) @ v is scaled_dot_product_attention(q, k, v, mask, scale=scale).
    The products may be matmul, bmm, baddbmm or einsum of any rank, and between them may stand any scales,
    addends, masked_fill or where, upcasts, reshapes of the batch axes and dropout in eval mode.

    The softmax is over the keys, and nothing else reads the scores or the probabilities. A fill is -10,000 or
    lower, and -10,000,000 or lower beside an added mask. Without frozen weights an addend must be a constant,
    because the gradients of a row that it masks throughout would differ. Every later op is known to hand a NaN
    on, because the fused op can give a number where an infinite score gives NaN. In float16, a scale
    that is a tensor is a constant of at most 1.
    """

    optional = True

    @pattern
    def attention(self, a: Tensor, b: Tensor, values: Tensor) -> Any:
        product = only_if(one_of(_product(a, b), call("baddbmm", batch1=a, batch2=b)), queries_by_keys)
        scores = chain(capture("product", product), _scaled_or_masked, at_most=_MAX_STEPS)
        softmax = capture("softmax", call("softmax", maybe(scores, _less_row_maximum)))
        weights = capture("weights", chain(softmax, _copied_or_swapped, at_most=_MAX_STEPS))
        return one_of(_product(weights, values), _product(values, weights))

    def meet_requirements(self, match: Match) -> Any:
        product, softmax, result = match["product"], match["softmax"], match.outputs[0]
        steps = zip(match.get("sources", []), match.get("steps", []))
        broadcasts = any(
            new.op in ops.POINTWISE and not same_shape(old.shape, new.shape) for old, new in steps
        )
        if broadcasts or (mixing := _mixing(match)) is None:
            return SKIP
        between = [product, *match.get("steps", []), softmax, *match.get("copies", [])]
        if softmax["dim"] % softmax.ndim != softmax.ndim - 1:
            return Reject("the softmax is not over the keys")
        if any(node.op == "dropout" and node["p"] != 0 for node in between):
            return Reject("dropout is active, and the fused op would draw other numbers")
        if not all(node.is_floating_point() for node in between):
            return Reject("the scores are not floating-point")
        coarsest = max(torch.finfo(node.dtype).eps for node in (product, result))
        if any(torch.finfo(node.dtype).eps > coarsest for node in between):
            return Reject("the scores are rounded to a narrower dtype than the operands have")
        (weights, labels), sizes = mixing.first, dict(zip(mixing.result.labels, result.shape))
        if result.ndim != weights.ndim or not same_shape([*map(sizes.get, labels[:-2])], weights.shape[:-2]):
            return Reject("the values have batch axes that the scores lack")
        return not nan_is_observed(result) or Reject(NAN_IS_OBSERVED)

    def replacement(self, match: Match) -> Any:
        product, softmax, steps = match["product"], match["softmax"], match.get("steps", [])
        scoring: Any = queries_by_keys(product)
        (weights, labels), values, result, _ = _mixing(match)
        batch = _two_batch_axes([softmax, product, *steps])
        dtype = torch.promote_types(product.dtype, result.value.dtype)

        def operand(factor: Labelled, wanted: Labels, within: Value) -> Any:
            aligned = _regrouped(arranged(*factor, wanted), within, batch).to(dtype)
            return aligned if same_shape(aligned.shape[:2], batch) else aligned.expand(*batch, -1, -1)

        *heads, row, column = scoring.result.labels
        (queries, query_scale), (keys, key_scale) = unscaled(*scoring.first), unscaled(*scoring.second)
        terms = Terms(operand(queries, [*heads, row, scoring.inner], product), query_scale * key_scale)
        for source, step in [(None, product), *zip(match.get("sources", []), steps), (None, softmax)]:
            terms.apply(step, source, partial(_regrouped, within=step, batch=batch))
        k = operand(keys, [*heads, column, scoring.inner], product)

        *heads, row, column = labels
        (channel,) = set(result.labels) - {*heads, row}
        v = operand(values, [*heads, column, channel], weights)
        q, k, v, mask = terms.operands(k, v, self.context.frozen, share_tokens(keys.value, values.value))
        mixed = F.scaled_dot_product_attention(
            dense(q), dense(k), dense(v), mask_or_zero(mask, k), scale=terms.scale
        )
        mixed = reshaped(mixed, (*weights.shape[:-2], *mixed.shape[-2:]))
        return arranged(mixed, [*heads, row, channel], result.labels).to(result.value.dtype)


def _two_batch_axes(nodes: list[Value]) -> tuple[Any, ...]:
    """The fused CPU kernel takes exactly two. Those that the model itself uses need no copy of its masks."""
    for node in nodes:
        if node.ndim == 4:
            return tuple(node.shape[:2])
    *outer, heads = nodes[0].shape[:-2] or (1,)
    return math.prod(outer), heads


def _regrouped(value: Any, within: Value, batch: tuple[Any, ...]) -> Any:
    """A value whose batch axes broadcast to those of ``within``, as one whose two broadcast to ``batch``."""
    own = tuple(within.shape[:-2])
    if not same_shape((1,) * (2 - len(own)) + own, batch):
        matrix = (1, 1, *value.shape)[-2:]
        if all(map(is_one, value.shape[:-2])):
            return value.reshape(1, 1, *matrix)
        whole = value if same_shape(value.shape[:-2], own) else value.expand(*own, *matrix)
        return whole.reshape(*batch, *matrix)
    return on_four_axes(value)
