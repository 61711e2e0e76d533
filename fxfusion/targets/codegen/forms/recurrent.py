"""LSTMs and GRUs. The inputs of all steps in time are multiplied at once, and a kernel then takes the steps."""

from __future__ import annotations

import math
from typing import Any

import torch

from fxfusion.targets.codegen.forms.products import product_step
from fxfusion.targets.codegen.forms.table import form, require
from fxfusion.targets.codegen.lowering import Lowering
from fxfusion.targets.codegen.program import Kernel
from fxfusion.targets.codegen.scalars import Address, Buffer
from fxfusion.targets.codegen.sizes import dense_strides
from fxfusion.targets.codegen.tensors import Tensor, concatenated, in_memory, permuted, shifted


def _linear(k: Lowering, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Kernel:
    require(weight.constant, "its weights are not frozen constants")
    return product_step(k, x, weight.constant.packed(k.cpu, (0, 1)), 1, weight.shape[0], bias)


def _one_direction(
    k: Lowering, x: Tensor, initial: list[Tensor], params: list[Tensor], **fields: Any
) -> list[Tensor]:
    """Gives the last states, which are copies that the kernel has changed."""
    k.launch(given := _linear(k, x, *params[::2]))
    states = [k.copied(each, range(3)) for each in initial]
    own, (steps, *_) = _linear(k, states[0], *params[1::2]), x.shape
    cell = k.locate(states[1])[0] if states[1:] else None
    job = {"product": own.job, "steps": steps, "gates": given.job["result"]["data"], "cell": cell}
    age = k.launch(Kernel("recurrence", job | fields, steps * own.flops))
    return [in_memory(k.locate(each)[0], each.shape, dense_strides(each.shape), age) for each in states]


@form("lstm gru")
def _recurrent(
    k: Lowering, input: Tensor, hx: Any, params: list[Tensor], has_biases: bool, num_layers: int, dropout: float,
    train: bool, bidirectional: bool, batch_first: bool,
) -> list[Tensor]:  # fmt: skip
    initial, sides, count = hx if isinstance(hx, list) else [hx], 1 + bidirectional, 2 + 2 * has_biases
    require(not (train and dropout), "it has dropout")
    require(len(params) == num_layers * sides * count, "it has projections")
    axes, size = (1, 0, 2) if batch_first else range(3), params[1].shape[1]
    x, last = permuted(input, axes), []
    shape = [*x.shape[:2], sides * size]
    for each in initial:
        k.equate(each.shape, [num_layers * sides, shape[1], size])
    for layer in range(num_layers):
        result = Buffer(torch.float32, math.prod(shape))
        for side in range(sides):
            place = layer * sides + side
            states = [shifted(each, 0, 1, lambda _, place=place: place) for each in initial]  # type: ignore[misc]
            fields = {"backwards": side, "result": Address(result, side * size), "stride": shape[2]}
            last.append(_one_direction(k, x, states, params[place * count :][:count], **fields))
        x = in_memory(Address(result), shape, dense_strides(shape), len(k.steps))
    return [permuted(x, axes), *(concatenated(each, 0) for each in zip(*last))]
