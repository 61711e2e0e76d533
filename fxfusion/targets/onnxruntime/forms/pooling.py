"""Max and average pools."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import fx

from fxfusion.ir.ops import op_name
from fxfusion.targets.onnxruntime.forms.layers import batched, per_axis
from fxfusion.targets.onnxruntime.forms.reductions import mean
from fxfusion.targets.onnxruntime.forms.table import form
from fxfusion.targets.onnxruntime.writer import Operand, Writer, require


def _windows(
    rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> dict[str, Any]:
    sizes, strides, before, steps = (
        per_axis(each, rank) for each in (kernel, stride or kernel, padding, dilation)
    )
    after = before
    if ceil_mode:
        # ONNX's own ceil_mode also keeps a window that starts in the padding.
        after = [
            min(pad + stride - 1, step * (size - 1))
            for size, stride, pad, step in zip(sizes, strides, before, steps)
        ]
    require(
        all(pad < size for pad, size in zip(before + after, sizes * 2)),
        "its padding is as wide as its window",
    )
    return {"kernel_shape": sizes, "strides": strides, "pads": before + after}


def _is_never_minus_infinity(node: fx.Node) -> bool:
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        if op_name(node) in ("cat", "max_pool2d"):
            pending += [source for source in node.all_input_nodes if source not in seen]
            seen.update(node.all_input_nodes)
        elif op_name(node) not in ("relu", "silu", "gelu", "hardswish", "sigmoid", "tanh"):
            return False
    return True


def _max_pool(
    rank: int, w: Writer, x: Operand, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Any:
    windows, steps = _windows(rank, kernel, stride, padding, dilation, ceil_mode), per_axis(dilation, rank)
    is_plain = set(steps) == {1}
    pool: Any = partial(batched, w, "MaxPool", rank, dilations=steps, **windows)
    # Its kernel passes over a NaN. This is NaN for such a window and otherwise 1, by ops that keep the blocked layout.
    bounded = w.HardSigmoid(x, alpha=1.0, beta=0.0)
    average = batched(w, "AveragePool", rank, bounded, dilations=steps, count_include_pad=1, **windows)
    one, highest = w.HardSigmoid(average, alpha=0.0, beta=1.0), pool(x)
    if not all(op_name(user) == "relu" for user in w.node.users) and not (
        is_plain and _is_never_minus_infinity(w.node.all_input_nodes[0])
    ):
        # It starts from the lowest finite number, and gives that for a window of -inf.
        has_number = w.Greater(pool(w.cast(w.Greater(x, -math.inf), torch.float32)), 0.0)
        highest = w.Where(w.Not(has_number), -math.inf, highest)
    return w.Mul(highest, one)


def _avg_pool(
    rank: int,
    w: Writer,
    x: Operand,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Any:
    require(divisor is None, "ONNX has no divisor_override")
    counts_padding = counts_padding and any(per_axis(padding, rank))
    require(not (ceil_mode and counts_padding), "it counts the padding of a window, but not its overhang")
    windows = _windows(rank, kernel, stride, padding, 1, ceil_mode)
    return batched(w, "AveragePool", rank, x, count_include_pad=int(counts_padding), **windows)


def _adaptive_avg_pool(rank: int, w: Writer, x: Operand, size: Any) -> Any:
    wanted, given = per_axis(size, rank), x.shape[-rank:]
    if set(wanted) == {1}:
        return mean(w, x, range(-rank, 0), keepdim=True)
    require(all(isinstance(each, int) for each in given), "its windows depend on a dynamic size")
    require(all(old % new == 0 for old, new in zip(given, wanted)), "its windows are of unequal sizes")
    kernel = [old // new for old, new in zip(given, wanted)]
    return batched(w, "AveragePool", rank, x, kernel_shape=kernel, strides=kernel)


for _rank in (1, 2, 3):
    form(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    form(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    form(f"adaptive_avg_pool{_rank}d")(partial(_adaptive_avg_pool, _rank))
