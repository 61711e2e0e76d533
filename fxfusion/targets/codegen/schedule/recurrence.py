"""Schedules LSTMs and GRUs. The inputs of all steps in time are multiplied at once, and a kernel takes the steps."""

from __future__ import annotations

from functools import partial

import torch

from fxfusion.targets.codegen.ir.jobs import Axis, Images, Product, Recurrence, Result
from fxfusion.targets.codegen.ir.layers import LastState, RecurrentLayer
from fxfusion.targets.codegen.ir.memory import Address, Buffer
from fxfusion.targets.codegen.ir.sizes import dense_strides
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
    """Gives the last states."""
    (of_input, of_state, *biases), (steps, batch, stride) = y.weights[side], y.shape
    (columns, size), (first_bias, second_bias) = of_state.shape, biases or (None, None)
    given, flops = product_job(s, y.x, s.constant(of_input).packed(s.cpu, (0, 1)), 1, columns, first_bias)
    s.launch(Kernel(given, flops))
    hidden, *cells = (s.address(s.copied(each, range(3))) for each in y.states[side])
    own = Product(
        input=Images(hidden, 1, 1, batch),
        y=Axis(1),
        x=Axis(batch),
        depth=size,
        columns=size,
        groups=columns // size,
        weights=s.constant(of_state).packed(s.cpu, (0, 1), columns // size),
        result=Result(None, 0, s.address(second_bias)),
    )
    start, shape = Address(result, side * size), [1, batch, size]
    job = Recurrence(own, given.result.data, cells[0] if cells else None, start, steps, stride, bool(side))
    s.launch(Kernel(job, 2 * steps * batch * size * columns))
    last = Address(result, start.offset + (0 if side else (steps - 1) * batch * stride))
    states = [(last, [0, stride, 1]), *((cell, dense_strides(shape)) for cell in cells if cell)]
    return [s.written(address, shape, strides) for address, strides in states]
