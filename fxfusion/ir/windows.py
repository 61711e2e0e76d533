"""The geometry of a conv, and which of it oneDNN's channels-last kernels can be trusted with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfusion.ir.ops import arguments


def reach(conv: fx.Node) -> list[Any]:
    """For each spatial axis, how far the kernel's last tap lies from its first."""
    given = arguments(conv)
    kernel = given["weight"].meta["val"].shape[2:]
    return [gap * (size - 1) for gap, size in zip(for_each_axis(given["dilation"], len(kernel)), kernel)]


def total_padding(conv: fx.Node) -> list[Any]:
    """For each spatial axis, the padding on both sides together."""
    padding, spans = arguments(conv)["padding"], reach(conv)
    if isinstance(padding, str):
        return spans if padding == "same" else [0] * len(spans)
    return [2 * width for width in for_each_axis(padding, len(spans))]


def pads_beyond_kernel(conv: fx.Node, totals: Sequence[Any] | None = None) -> bool:
    """True if a window may lie wholly in the padding, which ``totals`` can give in place of the conv's own.

    oneDNN crashes on some such convs if the image is channels-last. The answer holds for every image size.
    """
    pairs = zip(total_padding(conv) if totals is None else totals, reach(conv))
    return not all(statically_known_true(total <= 2 * span) for total, span in pairs)


def for_each_axis(given: Sequence[Any], rank: int) -> list[Any]:
    return list(given) * (rank // len(given))
