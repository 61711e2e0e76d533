"""Self-attention and the linears that give its queries, keys and values are one call."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    Match,
    PatternFusionPass,
    Reject,
    Value,
    call,
    capture,
    chain,
    one_of,
    only_if,
    ops,
    pattern,
    same_shape,
)
from fxfusion.builtin.axes import long_axes
from fxfusion.builtin.calls import bias_of, is_typed
from fxfusion.ir.desc import same_size
from fxfusion.ir.pieces import piece_of
from fxfusion.patterns.tree import passes_through
from fxfusion.targets.onnxruntime.support import BLOCK, CONFLICTING_WIDTH, unfit

_ROLES = "query", "key", "value"
_VIEWS = ops.RESHAPE | ops.TRANSPOSE | ops.SPLIT | ["getitem", "slice", "narrow", "select"]
_STEPS = _VIEWS | ["linear", "clone", "contiguous"]
_NO_PROJECTIONS = Reject("queries, keys and values are not views of linears on one input")


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.SelfAttention")
class SelfAttention(PatternFusionPass):
    """For ONNX Runtime, attention and the linears that give its queries, keys and values become one call to its
    Attention kernel, which needs no split and no transposes.

    The three are views of linears on one input, with frozen weights, in float32 on the CPU. They have one
    shape, nothing else reads them, and there is no dropout.
    """

    @pattern
    def attention(self, query: Value, key: Value, value: Value) -> Any:
        return call("scaled_dot_product_attention", *map(_projection, _ROLES, (query, key, value)))

    def meet_requirements(self, match: Match) -> Any:
        (result,), layers = match.outputs, [match[f"{role} layer"] for role in _ROLES]
        if (
            not is_typed(result)
            or result.ndim != 4
            or not all(same_shape(result[role].shape, result.shape) for role in _ROLES)
        ):
            return Reject("queries, keys and values do not have one shape of four axes")
        if len({layer["input"] for layer in layers}) > 1 or any(
            _columns(match, role) is None for role in _ROLES
        ):
            return _NO_PROJECTIONS
        for layer in layers:
            if problem := unfit(layer, layer["input"], layer["weight"], layer["bias"]):
                return Reject(problem)
        if result["is_causal"] and result["attn_mask"] is not None:
            return Reject("it is both causal and masked")
        return True

    def replacement(self, match: Match) -> Any:
        (result,), x = match.outputs, match["query layer"]["input"]
        heads, width = result.shape[1], result.shape[3]
        scale = width**-0.5 if result["scale"] is None else result["scale"]
        if result["dropout_p"] != 0 or type(scale) not in (int, float) or scale <= 0:
            return Reject("the kernel has no dropout, and needs a fixed, positive scale")
        parts = [(match[f"{role} layer"], _columns(match, role)) for role in _ROLES]
        weight = torch.cat([layer["weight"].constant[columns] for layer, columns in parts])
        bias = torch.cat([bias_of(layer)[columns] for layer, columns in parts])
        if weight.shape[1] % CONFLICTING_WIDTH == 0:
            x, weight = F.pad(x, (0, BLOCK)), F.pad(weight, (0, BLOCK))
        options = result["attn_mask"], heads, result["is_causal"], float(scale)
        attended = torch.ops.fxfusion.self_attention(x, weight.t().contiguous(), bias, *options)
        return attended.unflatten(-1, (heads, width)).transpose(1, 2)


def _projection(role: str, other: Value) -> Any:
    """Views of a linear, and copies of the last. Any other source binds too, for the report to say so."""
    other = only_if(other, lambda x: x.op not in _STEPS and _NO_PROJECTIONS)
    source = one_of(capture(f"{role} layer", call("linear")), other)
    views = chain(source, lambda y: capture(f"{role} views", only_if(call(_VIEWS, y), _is_view)))
    return chain(views, lambda y: call("clone", y))


def _is_view(step: Value) -> Any:
    if step.op in ops.RESHAPE:
        aliases = "aliases" in step.node.meta
    else:
        aliases = step.op in ops.TRANSPOSE or step.op in ops.SPLIT or piece_of(step) is not None
    # A pattern looks through contiguous(), after which strides no longer tell where an element came from.
    return (aliases and not passes_through(step.node.args[0])) or _NO_PROJECTIONS


def _columns(match: Match, role: str) -> torch.Tensor | None:
    """Which of its linear's outputs an operand is, head after head. Strides tell, however the heads were split."""
    layer, views = match[f"{role} layer"], match.get(f"{role} views")
    if not is_typed(layer) or layer.ndim != 3 or layer["weight"].ndim != 2:
        return None
    offset = sum(piece.start * piece.whole.stride(piece.axis) for piece in map(piece_of, views) if piece)
    batch, heads, tokens, width = views[-1].shape
    by_batch, by_head, by_token, by_channel = views[-1].stride()
    row = layer.shape[-1]
    if not same_shape((batch, tokens, row, 1), (*layer.shape[:2], *layer.stride()[1:])):
        return None
    steps = (by_batch, layer.stride(0)), (by_token, row)
    if not all(same_size(*steps[axis]) for axis in long_axes((batch, tokens))):
        return None
    if not all(isinstance(number, int) for number in (offset, heads, width, by_head, by_channel, row)):
        return None
    columns = (offset + torch.arange(heads)[:, None] * by_head + torch.arange(width) * by_channel).flatten()
    return columns if bool((columns < row).all()) else None
