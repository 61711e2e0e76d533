"""activation(conv(x, w, b) + residual) is one oneDNN call, on a weight that is packed once."""

from __future__ import annotations

from functools import partial
from typing import Any

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    FusionBasePass,
    Graph,
    SubgraphBoundary,
    SubgraphRewriter,
    Value,
)
from fxfusion.builtin.calls import example_shape
from fxfusion.ir.windows import pads_beyond_kernel, total_padding
from fxfusion.targets.native.support import Epilogue, epilogue_of, mkldnn, unsupported


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.OneDnnConv")
class OneDnnConv(FusionBasePass):
    """A 2-D or 3-D conv becomes a oneDNN call on a packed weight, with the activation after it, or the residual
    add and (in float32) ReLU after it, inside. Its result is channels-last.

    The conv is on the CPU, batched, and padded evenly and by less than its dilated kernel's size, with frozen
    weights, in float32 or in a 16-bit dtype that the CPU supports. An activation that may lose a NaN stays outside
    unless every later op is known to hand a NaN on.
    """

    optional = True

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for conv in graph.find("conv2d", "conv3d"):
            if problem := unsupported(conv, conv["weight"], conv["bias"]) or _unfit(conv):
                rewriter.reject(conv, problem)
                continue
            # For some shapes the kernel falls back to add_relu, which has no 16-bit form.
            whole = epilogue_of(conv, relu_after_residual=conv.element_size() == 4)
            for epilogue in [whole, Epilogue([conv])][: len(whole.nodes)]:
                boundary = SubgraphBoundary(epilogue.nodes, outputs=epilogue.nodes[-1:])
                if rewriter.replace(boundary, partial(_lowered, conv, epilogue)):
                    break


def _unfit(conv: Value) -> str | None:
    if conv.ndim != conv["weight"].ndim:
        return "its input has no batch axis"
    if pads_beyond_kernel(conv.node):
        return "its padding reaches beyond its kernel, where oneDNN can crash"
    return "its padding is uneven" if any(total % 2 for total in total_padding(conv.node)) else None


def _lowered(conv: Value, epilogue: Epilogue, *inputs: Value) -> Any:
    x, bias = conv["input"], conv["bias"]
    window = (
        [total // 2 for total in total_padding(conv.node)],
        conv["stride"],
        conv["dilation"],
        conv["groups"],
    )
    weight = mkldnn._reorder_convolution_weight(conv["weight"], *window, example_shape(x))
    if bias is not None and not bias.constant.is_contiguous():
        bias = bias.constant.contiguous()
    if epilogue.residual is None:
        return mkldnn._convolution_pointwise.default(x, weight, bias, *window, *epilogue.activation)
    after = "relu" if epilogue.activation[0] == "relu" else None
    return mkldnn._convolution_pointwise.binary(
        x, epilogue.residual, weight, bias, *window, "add", None, after, [], None
    )
