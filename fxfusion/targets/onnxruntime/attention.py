"""Self-attention and the linears that give its queries, keys and values are one call."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    FusionBasePass,
    Graph,
    Reject,
    SubgraphBoundary,
    SubgraphRewriter,
    Value,
    ops,
    same_shape,
)
from fxfusion.builtin.calls import bias_of, is_typed
from fxfusion.builtin.layout.axes import long_axes, same_size
from fxfusion.ir.pieces import piece_of
from fxfusion.targets.onnxruntime.support import BLOCK, CONFLICTING_WIDTH, unfit

_OP = "scaled_dot_product_attention"


@dataclass
class _Projection:
    """An operand of attention that is some columns of a linear's result."""

    layer: Value
    columns: Tensor  # head after head
    nodes: list[Value]  # from the operand back to the linear


def _projection(operand: Value) -> _Projection | None:
    """Follows views back to a linear. Their strides tell the columns, however the heads were split."""
    nodes, offset = [], 0
    while operand.op in ("contiguous", "clone"):
        nodes.append(operand)
        operand = operand["input"]
    value = operand
    while value.op != "linear":
        nodes.append(value)
        if piece := piece_of(value, {}):
            nodes += [value["input"]] if value.op == "getitem" else []
            offset, value = offset + piece.start * piece.whole.stride(piece.axis), piece.whole
        elif is_typed(value) and (value.op in ops.TRANSPOSE or _is_view(value)):
            value = value["input"]
        else:
            return None
    if not is_typed(value) or value.ndim != 3 or value["weight"].ndim != 2:
        return None
    batch, heads, tokens, width = operand.shape
    by_batch, by_head, by_token, by_channel = operand.stride()
    row = value.shape[-1]
    if not same_shape((batch, tokens, row, 1), (*value.shape[:2], *value.stride()[1:])):
        return None
    steps = (by_batch, value.stride(0)), (by_token, row)
    if not all(same_size(*steps[axis]) for axis in long_axes((batch, tokens))):
        return None
    if not all(isinstance(number, int) for number in (offset, heads, width, by_head, by_channel, row)):
        return None
    columns = (offset + torch.arange(heads)[:, None] * by_head + torch.arange(width) * by_channel).flatten()
    return _Projection(value, columns, [*nodes, value]) if bool((columns < row).all()) else None


def _is_view(value: Value) -> bool:
    return value.op in ops.RESHAPE and "aliases" in value.node.meta


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.SelfAttention")
class SelfAttention(FusionBasePass):
    """For ONNX Runtime, attention and the linears that give its queries, keys and values become one call to its
    Attention kernel, which needs no split and no transposes.

    The three are views of linears on one input, with frozen weights, in float32 on the CPU. They have one
    shape, nothing else reads them, and there is no dropout.
    """

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for call in graph.find(_OP):
            found = _projections(call)
            if isinstance(found, str):
                rewriter.reject(call, found)
            else:
                nodes = [call, *(node for projection in found for node in projection.nodes)]
                rewriter.replace(SubgraphBoundary(nodes, outputs=[call]), partial(_fused, call, found))


def _projections(call: Value) -> list[_Projection] | str:
    """Those of the queries, the keys and the values, or why there are none."""
    operands = [call[name] for name in ("query", "key", "value")]
    if not is_typed(call) or call.ndim != 4 or not all(same_shape(x.shape, call.shape) for x in operands):
        return "queries, keys and values do not have one shape of four axes"
    found = [projection for operand in operands if (projection := _projection(operand))]
    if len(found) < 3 or len({projection.layer["input"] for projection in found}) > 1:
        return "queries, keys and values are not views of linears on one input"
    for layer in (projection.layer for projection in found):
        if problem := unfit(layer, layer["input"], layer["weight"], layer["bias"]):
            return problem
    return found


def _fused(call: Value, projections: list[_Projection], *inputs: Value) -> Any:
    heads, width = call.shape[1], call.shape[3]
    scale = width**-0.5 if call["scale"] is None else call["scale"]
    if call["dropout_p"] != 0 or type(scale) not in (int, float) or scale <= 0:
        return Reject("the kernel has no dropout, and needs a fixed, positive scale")
    if call["is_causal"] and call["attn_mask"] is not None:
        return Reject("it is both causal and masked")
    x = projections[0].layer["input"]
    weight = torch.cat([each.layer["weight"].constant[each.columns] for each in projections])
    bias = torch.cat([bias_of(each.layer)[each.columns] for each in projections])
    if weight.shape[1] % CONFLICTING_WIDTH == 0:
        x, weight = F.pad(x, (0, BLOCK)), F.pad(weight, (0, BLOCK))
    options = call["attn_mask"], heads, call["is_causal"], float(scale)
    result = torch.ops.fxfusion.self_attention(x, weight.t().contiguous(), bias, *options)
    return result.unflatten(-1, (heads, width)).transpose(1, 2)
