"""Schedules LSTMs and GRUs. The inputs of all steps in time are multiplied at once, and a kernel takes the steps."""

from __future__ import annotations

from functools import partial

import torch

from fxfusion.targets.codegen.ir.jobs import Product, Recurrence
from fxfusion.targets.codegen.ir.layers import LastState, RecurrentLayer
from fxfusion.targets.codegen.ir.memory import Address, Buffer
from fxfusion.targets.codegen.ir.sizes import Size, dense_strides
from fxfusion.targets.codegen.ir.steps import Kernel
from fxfusion.targets.codegen.ir.tensors import Tensor
from fxfusion.targets.codegen.schedule.products import product_job
from fxfusion.targets.codegen.schedule.scheduler import Scheduler, schedules


@schedules(RecurrentLayer)
def _layer(s: Scheduler, y: RecurrentLayer) -> Tensor:
    result = Buffer(torch.float32, y.numel)
    for side in range(len(y.states)):
        s.once((y, side), partial(_one_direction, s, y, side, result))
    return s.written(Address(result), y.shape, dense_strides(y.shape))


@schedules(LastState)
def _last_state(s: Scheduler, y: LastState) -> Tensor:
    return s.once((y.layer, y.side), list)[y.place]


def _one_direction(s: Scheduler, y: RecurrentLayer, side: int, result: Buffer) -> list[Tensor]:
    """Gives the last states, which are copies that the kernel has changed."""
    weights, (steps, _, stride) = y.weights[side], y.shape
    given, flops = _linear(s, y.x, *weights[::2])
    s.launch(Kernel(given, flops))
    states = [s.copied(each, range(3)) for each in y.states[side]]
    own, flops = _linear(s, states[0], *weights[1::2])
    cell, start = s.address(states[1] if states[1:] else None), Address(result, side * states[0].shape[2])
    s.launch(
        Kernel(Recurrence(own, given.result.data, cell, start, steps, stride, bool(side)), steps * flops)
    )
    return [s.written(s.locate(each)[0], each.shape, dense_strides(each.shape)) for each in states]


def _linear(s: Scheduler, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Product, Size]:
    return product_job(s, x, s.constant(weight).packed(s.cpu, (0, 1)), 1, weight.shape[0], bias)
