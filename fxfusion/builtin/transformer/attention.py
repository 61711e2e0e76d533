"""softmax(scale * q @ k.mT + mask) @ v = scaled_dot_product_attention(q, k, v, mask, scale=scale)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    FusionBasePass,
    Graph,
    Reject,
    SubgraphBoundary,
    SubgraphRewriter,
    Value,
    same_shape,
)
from fxfusion.builtin.transformer.masks import Terms
from fxfusion.builtin.transformer.operands import NAN_IS_OBSERVED, both_orders, dense, is_call, is_one, number
from fxfusion.builtin.transformer.products import Factor, arranged, swaps_last_axes
from fxfusion.builtin.transformer.scores import Mixture, Scores, Step, read_mixture, read_scores
from fxfusion.ir.observers import nan_is_observed

# The kernel scales after the product. A smaller scale may be what keeps that product from overflowing.
_MIN_SCALE = 2.0**-20


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.Attention")
class Attention(FusionBasePass):
    """softmax(scale * q @ k.mT + mask) @ v is scaled_dot_product_attention(q, k, v, mask, scale=scale).
    The products may be matmul, bmm, baddbmm or einsum of any rank, and between them may stand any scales,
    addends, masked_fill or where, upcasts, reshapes of the batch axes and dropout in eval mode.

    The softmax is over the keys, and nothing else reads the scores or the probabilities. A fill is -10,000 or
    lower. The scores are taken to be finite, and the highest unmasked one of each row to lie far above the
    fill. Without frozen weights an addend must be a constant, because the gradients of a row that it masks
    throughout would differ. Every later op is known to hand a NaN on, because the fused op can give zeros for
    a fully masked row or a NaN query. In float16, a scale that is a tensor is a constant of at most 1.
    """

    optional = True

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for softmax in graph.find("softmax"):
            if softmax.erased or not is_call(softmax, "softmax") or softmax.ndim < 2:
                continue
            if (scores := read_scores(softmax)) is None or (mixture := read_mixture(softmax)) is None:
                continue
            chain = [scores.product.node, *(step.node for step in scores.steps), softmax, *mixture.copies]
            result = mixture.product.node
            if problem := _problem(softmax, chain, mixture):
                rewriter.reject(result, problem)
                continue
            fused = partial(_fused, scores, softmax, mixture, self.context.frozen)
            helpers = [node for step in scores.steps for node in step.helpers]
            rewriter.replace(SubgraphBoundary([*chain, *helpers, result], outputs=[result]), fused)


def _problem(softmax: Value, chain: list[Value], mixture: Mixture) -> str | None:
    if softmax["dim"] % softmax.ndim != softmax.ndim - 1:
        return "the softmax is not over the keys"
    if any(node.op == "dropout" and node["train"] is not False and node["p"] != 0 for node in chain):
        return "dropout is active, and the fused op would draw other numbers"
    if not all(node.is_floating_point() for node in chain):
        return "the scores are not floating-point"
    coarsest = max(torch.finfo(node.dtype).eps for node in (chain[0], mixture.product.node))
    if any(torch.finfo(node.dtype).eps > coarsest for node in chain):
        return "the scores are rounded to a narrower dtype than the operands have"
    weights, product = mixture.weights, mixture.product
    sizes = dict(zip(product.labels, product.node.shape))
    kept = [sizes[label] for label in weights.labels[:-2]]
    if len(product.labels) != len(weights.labels) or not same_shape(kept, weights.value.shape[:-2]):
        return "the values have batch axes that the scores lack"
    if nan_is_observed(product.node):
        return NAN_IS_OBSERVED
    return None


def _fused(scores: Scores, softmax: Value, mixture: Mixture, frozen: bool, *inputs: Value) -> Any:
    first, last = scores.product, mixture.product
    batch = _two_batch_axes([softmax, first.node, *(step.node for step in scores.steps)])
    dtype = torch.promote_types(first.node.dtype, last.node.dtype)

    def operand(factor: Factor, labels: Sequence[str], within: Value) -> Any:
        aligned = _regrouped(arranged(factor.value, factor.labels, labels), within, batch).to(dtype)
        return aligned if same_shape(aligned.shape[:2], batch) else aligned.expand(*batch, -1, -1)

    *heads, row, column = first.labels
    (query, query_scale), (key, key_scale) = _unscaled(scores.query), _unscaled(scores.key)
    terms = Terms(operand(query, [*heads, row, first.inner], first.node), query_scale * key_scale)
    for step in (*scores.steps, Step(softmax, "copy")):
        problem = terms.apply(step, partial(_regrouped, within=step.node, batch=batch))
        if problem is not None:
            return problem
    if isinstance(masked := terms.query_and_mask(frozen), Reject):
        return masked
    keys = operand(key, [*heads, column, first.inner], first.node)

    *heads, row, column = mixture.weights.labels
    (channel,) = set(last.labels) - {*heads, row}
    values = operand(mixture.value, [*heads, column, channel], mixture.weights.value)
    result = F.scaled_dot_product_attention(
        dense(masked[0]), dense(keys), dense(values), masked[1], scale=terms.scale
    )
    shape = (*mixture.weights.value.shape[:-2], *result.shape[-2:])
    result = result if same_shape(result.shape, shape) else result.reshape(shape)
    return arranged(result, [*heads, row, channel], last.labels).to(last.node.dtype)


def _unscaled(factor: Factor) -> tuple[Factor, float]:
    """The factor as it was before it was transposed or multiplied by a number, and that number."""
    scale = 1.0
    while not any(source.is_written for source in (factor.value, *factor.value.inputs)):
        value = factor.value
        if swaps_last_axes(value):
            factor = factor.swapped(value["input"])
        elif (found := _scaled_operand(value)) and _MIN_SCALE < scale * found[1] < 1 / _MIN_SCALE:
            factor, scale = Factor(found[0], factor.labels), scale * found[1]
        else:
            break
    return factor, scale


def _scaled_operand(value: Value) -> tuple[Value, float] | None:
    """``x`` and ``s`` if the value is ``x * s`` for a positive number ``s``."""
    readings = both_orders(value) if is_call(value, "mul") else []
    if is_call(value, "div") and value["rounding_mode"] is None:
        readings = [(value["input"], value["other"])]
    for source, other in readings:
        known = number(other)
        if not isinstance(source, Value) or known is None or not 0 < known < math.inf:
            continue
        if source.dtype == value.dtype and source.ndim == value.ndim:
            return source, known if value.op == "mul" else 1 / known
    return None


def _two_batch_axes(chain: list[Value]) -> tuple[Any, ...]:
    """The fused CPU kernel takes exactly two. Those that the model itself uses need no copy of its masks."""
    for node in chain:
        if node.ndim == 4:
            return tuple(node.shape[:2])
    *outer, heads = chain[0].shape[:-2] or (1,)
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
    return value[(None,) * (4 - value.ndim)] if value.ndim < 4 else value
