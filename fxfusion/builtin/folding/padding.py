"""conv(pad(x, p), w, padding=q) = conv(x, w, padding=p + q)."""

from __future__ import annotations

from typing import Any

from fxfusion import REG_FUSION_PASS, CustomPassStage, SubgraphBoundary, Value, ops
from fxfusion.builtin.folding.base import FoldingPass
from fxfusion.builtin.folding.numerics import CannotFold
from fxfusion.ir.windows import pads_beyond_kernel, total_padding


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.FoldPadding")
class FoldPadding(FoldingPass):
    """Zero padding in front of a conv becomes the conv's own: conv(pad(x, p), w, padding=q) is conv(x, w,
    padding=p + q).

    The padding is a fixed number of zeros, equal on both sides of each spatial axis, and none on any other
    axis. The conv is not transposed, and its own padding is equal on both sides too. If it is dilated, no
    window lies wholly in the padding. The weights need not be frozen.
    """

    roots = ops.CONV
    recursive = True

    def fold(self, node: Value) -> None:
        pad = node["input"]
        if pad.op not in ("pad", "constant_pad_nd") or not node["weight"].is_tensor:
            return
        if pad.is_written:
            raise CannotFold("the padded tensor is written to")
        rank = node["weight"].ndim - 2
        padding = [own + added for own, added in zip(_own_padding(node), _zeros_added(pad, rank))]
        dilated = any(gap != 1 for gap in node["dilation"])
        if dilated and pads_beyond_kernel(node.node, [2 * width for width in padding]):
            raise CannotFold("the padding would reach beyond a dilated kernel, where oneDNN can crash")
        self.rewriter.replace(
            SubgraphBoundary([pad, node] if len(pad.users) == 1 else [node]),
            lambda *inputs: node.with_args(input=pad["input"], padding=padding),
        )


def _zeros_added(pad: Value, rank: int) -> list[int]:
    fill, widths = pad["value"], list(pad["pad"])
    zero = fill is None or (isinstance(fill, (int, float)) and fill == 0)
    if not zero or pad.arguments.get("mode", "constant") != "constant":
        raise CannotFold("the padding is not zeros")
    if not all(type(width) is int and width >= 0 for width in widths):
        raise CannotFold("the padding crops, or depends on a dynamic size")
    if any(widths[2 * rank :]):
        raise CannotFold("an axis that is not spatial is padded")
    if widths[::2] != widths[1::2]:
        raise CannotFold("the padding differs between the two sides")
    return (widths[::2] + [0] * rank)[:rank][::-1]


def _own_padding(conv: Value) -> list[Any]:
    totals = total_padding(conv.node)
    if any(type(total) is not int or total % 2 for total in totals):
        raise CannotFold('the conv\'s own padding, such as "same", is uneven or dynamic')
    return [total // 2 for total in totals]
