"""Schedules attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fxfusion.targets.codegen.formats import format_of
from fxfusion.targets.codegen.ir.expressions import A, Op
from fxfusion.targets.codegen.ir.jobs import Attention, Heads
from fxfusion.targets.codegen.ir.layers import Attended
from fxfusion.targets.codegen.ir.memory import Address, Buffer
from fxfusion.targets.codegen.ir.sizes import counter, dense_strides
from fxfusion.targets.codegen.ir.steps import Kernel
from fxfusion.targets.codegen.ir.tensors import (
    Joined,
    Moved,
    Retyped,
    Tensor,
    as_given,
    pointwise,
    reshaped,
    resized,
    shifted,
    transposed,
)
from fxfusion.targets.codegen.schedule.scheduler import Scheduler, schedules


@schedules(Attended)
def _attended(s: Scheduler, y: Attended) -> Tensor:
    (batches, heads, queries, value_depth), depth = y.shape, y.query.shape[-1]
    key_heads = _on_four_axes(y.key).shape[1]
    keys, values = _runs(s, y.key), _runs(s, y.value)
    if [run.shape[-2] for run in keys] != [run.shape[-2] for run in values]:
        keys, values = [y.key], [y.value]
    strides, result = dense_strides(y.shape, (0, 2, 1, 3)), Address(Buffer(torch.float32, y.numel))
    mask = y.mask and _scores_to_add(s, y.mask)
    job = Attention(
        batches=batches,
        heads=heads,
        sharing=1 if key_heads == heads else heads // key_heads,
        queries=queries,
        lengths=[run.shape[-2] for run in keys],
        depth=depth,
        value_depth=value_depth,
        query=_heads(s, y.query),
        keys=[_heads(s, run) for run in keys],
        values=[_heads(s, run) for run in values],
        result=Heads(result, *strides[:3]),
        mask=_heads(s, mask) if mask else None,
        mask_varies=bool(mask and mask.shape[-1] != 1),
        causal=y.is_causal,
        is_bfloat16=all(as_given(x).dtype == torch.bfloat16 for x in (y.query, y.key, y.value)),
        scale=y.scale,
    )
    scores = batches * heads * queries * y.key.shape[-2]
    s.launch(Kernel(job, (1 if y.is_causal else 2) * scores * (depth + value_depth)))
    return s.written(result, y.shape, strides)


def _on_four_axes(x: Tensor) -> Tensor:
    return reshaped(x, [1] * (4 - x.ndim) + x.shape)


def _heads(s: Scheduler, x: Tensor) -> Heads:
    """In 16 bits or in float32, whichever it lies in."""
    x = as_given(x)
    s.absorb(x)
    held = found[0].buffer.dtype if (found := s[x].located()) else x.dtype
    start, strides = s.locate(_on_four_axes(x if held == x.dtype else Retyped(x.shape, held, x)))
    return Heads(start, strides[0], strides[1], strides[2], format_of(held))


def _runs(s: Scheduler, x: Tensor) -> Sequence[Tensor]:
    """The two pieces of a cat along the sequence, which then is never made. The first may be cut down to nothing."""
    cat, axis, cut = s[x].unstored, x.ndim - 2, 0
    if isinstance(cat, Moved) and _drops_first(cat, axis):
        cat, cut = s[cat.x].unstored, 1
    if not (isinstance(cat, Joined) and len(cat.pieces) == 2 and cat.axis == axis):
        return [x]
    first, second = cat.pieces
    return [shifted(first, axis, first.shape[axis] - 1, lambda i: i + 1) if cut else first, second]


def _drops_first(x: Moved, axis: int) -> bool:
    index = [counter(f"i{place}", size) for place, size in enumerate(x.shape)]
    is_one_shorter = x.x.shape == resized(x.shape, axis, x.shape[axis] + 1)
    return is_one_shorter and list(x.source(index)) == resized(index, axis, index[axis] + 1)


def _scores_to_add(s: Scheduler, mask: Tensor) -> Tensor:
    """With a row for each key. Layers that share a mask share this too."""
    added = mask
    if not mask.dtype.is_floating_point:
        added = pointwise(Op.SELECT(A, 0, -math.inf), mask, dtype=torch.float32, within=torch.bool)
    return s.once(("mask", s[mask]), lambda: s.copied(transposed(_on_four_axes(added)), range(4)))
