"""conv(pad(x, p), w, padding=q) = conv(x, w, padding=p + q)."""

from __future__ import annotations

from typing import Any

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    Match,
    PatternFusionPass,
    Reject,
    Value,
    call,
    capture,
    may_outlive,
    ops,
    pattern,
)
from fxfusion.builtin.folding.commuting_ops import PADS, pads_zeros
from fxfusion.ir.windows import pads_beyond_kernel, total_padding


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.FoldPadding")
class FoldPadding(PatternFusionPass):
    """Zero padding in front of a conv becomes the conv's own: conv(pad(x, p), w, padding=q) is conv(x, w,
    padding=p + q).

    The padding is a fixed number of zeros, equal on both sides of each spatial axis, and none on any other
    axis. The conv is not transposed, and its own padding is equal on both sides too. If it is dilated, no
    window lies wholly in the padding. The weights need not be frozen.
    """

    recursive = True

    @pattern
    def padded_conv(self, x: Value) -> Any:
        return call(ops.CONV, may_outlive(capture("pad", call(PADS, x))))

    def meet_requirements(self, match: Match) -> Any:
        conv, pad, widths = match.outputs[0], match["pad"], match["pad"]["pad"]
        if pad.is_written:
            return Reject("the padded tensor is written to")
        if not pads_zeros(pad) or pad.arguments.get("mode", "constant") != "constant":
            return Reject("the padding is not zeros")
        if not all(type(width) is int and width >= 0 for width in widths):
            return Reject("the padding crops, or depends on a dynamic size")
        if any(widths[2 * (conv["weight"].ndim - 2) :]):
            return Reject("an axis that is not spatial is padded")
        if widths[::2] != widths[1::2]:
            return Reject("the padding differs between the two sides")
        even = all(type(total) is int and total % 2 == 0 for total in total_padding(conv.node))
        return even or Reject('the conv\'s own padding, such as "same", is uneven or dynamic')

    def replacement(self, match: Match) -> Any:
        conv = match.outputs[0]
        totals = total_padding(conv.node)
        for axis, width in zip(reversed(range(len(totals))), match["pad"]["pad"][::2]):
            totals[axis] += 2 * width
        if any(gap != 1 for gap in conv["dilation"]) and pads_beyond_kernel(conv.node, totals):
            return Reject("the padding would reach beyond a dilated kernel, where oneDNN can crash")
        return conv.with_args(input=match["x"], padding=[total // 2 for total in totals])
