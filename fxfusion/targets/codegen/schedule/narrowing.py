"""Schedules the narrow inputs of int8 and bfloat16 products."""

from __future__ import annotations

import torch

from fxfusion.targets.codegen.formats import format_of
from fxfusion.targets.codegen.ir.expressions import A, B, C, D, OfSize, Op, literal
from fxfusion.targets.codegen.ir.jobs import Cpu, Narrowed
from fxfusion.targets.codegen.ir.layers import Narrow, Range, Watch, in_range
from fxfusion.targets.codegen.ir.memory import Address, Buffer
from fxfusion.targets.codegen.ir.reductions import mean
from fxfusion.targets.codegen.ir.steps import Kernel
from fxfusion.targets.codegen.ir.tensors import Tensor, as_given, cast, pointwise, reread
from fxfusion.targets.codegen.schedule.lazy import Lazy, loaded
from fxfusion.targets.codegen.schedule.scheduler import Scheduler, schedules


def multiplies_pairs(cpu: Cpu, weight: Tensor) -> bool:
    """True for the weight of a layer in bfloat16, if the CPU has a dot product for that."""
    return as_given(weight).dtype == torch.bfloat16 and cpu.bfloat16_dot == 2


def in_bfloat16(x: Tensor) -> Tensor:
    return x if x.dtype == torch.bfloat16 else Narrow(x.shape, torch.bfloat16, x)


@schedules(Narrow)
def _narrow(s: Scheduler, y: Narrow) -> Lazy | Tensor:
    """Convs that read one tensor in one range share its narrow copy."""
    key = (s[y.x], y.range, y.watch) if y.watch or not y.range else y
    return s.once(key, lambda: _made_by_kernel(s, y) or _made_by_loop(s, y))


def _made_by_kernel(s: Scheduler, y: Narrow) -> Lazy | None:
    """Has the kernel that computes x make the narrow copy too, of each block while that is in the cache."""
    s.absorb(y.x)
    if not (found := (x := s[y.x]).located()):
        return None
    (buffer, offset), strides = found
    if buffer in s.in_pieces or (y.watch and x.numel != buffer.size):
        return None  # the rest of the result has another range
    for step in reversed(s.steps):
        result = step.result if isinstance(step, Kernel) else None
        if result and result.data and result.data.buffer is buffer and not result.copy:
            copy, layout = Buffer(y.dtype, buffer.size), format_of(None, y.dtype)
            assert isinstance(step, Kernel)
            result.copy, s.fresh = Narrowed(Address(copy), layout, *y.range or ()), None
            if y.watch:
                result.copy.clipping_cost = literal(y.watch.slack**-2, torch.float32) / OfSize(x.numel)
            else:
                step.calls[s.call] = None
            return loaded(Address(copy, offset), x.shape, strides, x.age, x.order)
    return None


def _made_by_loop(s: Scheduler, y: Narrow) -> Tensor:
    if y.range is None:
        return cast(y.x, y.dtype)
    if y.watch:
        share = _share_cut_off(y.x, y.range, y.watch)
        s.copied(share, s[share].order)
    return in_range(y.x, *y.range)


def _share_cut_off(x: Tensor, steps: Range, watch: Watch) -> Tensor:
    """An image in other units than the calibration's comes in through a loop, so only this asks if it is faint."""
    factor, zero, low, high = steps
    beyond = pointwise(
        Op.SQUARE_BEYOND(A * B, C, D), reread(x), factor, low - zero, high - zero, dtype=x.dtype
    )
    cut, size = (
        mean(each, range(x.ndim)) for each in (beyond, pointwise(A * B * (A * B), x, factor, dtype=x.dtype))
    )
    formula = Op.NOTE_CLIPPING(Op.SELECT((C > 0) & (C < D), 1, A * B))
    return pointwise(formula, cut, watch.slack**-2, size, watch.faint**2, dtype=x.dtype)
