"""activation(conv(x, w, b) + residual) is one oneDNN call, on a weight that is packed once."""

from __future__ import annotations

import math
from typing import Any

from fxfusion import REG_FUSION_PASS, SKIP, CustomPassStage, Match, PatternFusionPass, Value, call, pattern
from fxfusion.builtin.calls import example_shape
from fxfusion.ir.desc import is_contiguous
from fxfusion.ir.windows import pads_beyond_kernel, total_padding
from fxfusion.targets.native.support import dense, mkldnn, post_op, refusal, unsupported, with_epilogue


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.OneDnnConv")
class OneDnnConv(PatternFusionPass):
    """A 2-D or 3-D conv becomes a oneDNN call on a packed weight, with the activation after it, or the residual
    add and (in float32) ReLU after it, inside. Its result is channels-last.

    The conv is on the CPU, batched, and padded evenly and by less than its dilated kernel's size, with frozen
    weights, in float32 or in a 16-bit dtype that the CPU supports. An activation that may lose a NaN is applied
    outside in a call that meets one, and always unless every later op is known to hand a NaN on.
    In front of a group norm, the weight is larger than the images.
    """

    optional = True

    @pattern
    def conv(self, x: Value, residual: Value) -> Any:
        return with_epilogue(call(["conv2d", "conv3d"], x), residual)

    def meet_requirements(self, match: Match) -> Any:
        conv = match["layer"]
        if problem := unsupported(conv, conv["weight"], conv["bias"]) or _unfit(conv):
            return refusal(match, problem)
        if "residual" in match and "activation" in match:
            # For some shapes the kernel falls back to add_relu, which has no 16-bit form.
            return (match["activation"].op == "relu" and conv.element_size() == 4) or SKIP
        return True

    def replacement(self, match: Match) -> Any:
        x, conv, activation = match["x"], match["layer"], match.get("activation")
        padding = [total // 2 for total in total_padding(conv.node)]
        window = padding, conv["stride"], conv["dilation"], conv["groups"]
        weight = mkldnn._reorder_convolution_weight(conv["weight"], *window, example_shape(x))
        layer = weight, dense(conv["bias"]), *window
        if "residual" not in match:
            return mkldnn._convolution_pointwise.default(x, *layer, *post_op(activation))
        after = None if activation is None else "relu"
        return mkldnn._convolution_pointwise.binary(
            x, match["residual"], *layer, "add", None, after, [], None
        )


def _unfit(conv: Value) -> str | None:
    if conv.ndim != conv["weight"].ndim:
        return "its input has no batch axis"
    if pads_beyond_kernel(conv.node):
        return "its padding reaches beyond its kernel, where oneDNN can crash"
    if _copies_cost_more(conv):
        return "a group norm needs the old layout back, and copying the images costs more than packing saves"
    return "its padding is uneven" if any(total % 2 for total in total_padding(conv.node)) else None


def _copies_cost_more(conv: Value) -> bool:
    """Packing saves one copy of the weight. Between group norms it costs one of the image and one of the result."""
    if {user.op for user in conv.users} != {"group_norm"} or not is_contiguous(conv.fake()):
        return False
    return sum(math.prod(example_shape(image)) for image in (conv["input"], conv)) > conv["weight"].numel()
