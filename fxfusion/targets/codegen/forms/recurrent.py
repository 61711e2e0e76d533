"""LSTMs and GRUs."""

from __future__ import annotations

from typing import Any

from fxfusion.targets.codegen.forms.table import Call, form, require
from fxfusion.targets.codegen.ir.layers import LastState, RecurrentLayer
from fxfusion.targets.codegen.ir.tensors import Joined, Tensor, permuted, shifted


@form("lstm gru")
def _recurrent(
    call: Call, input: Tensor, hx: Any, params: list[Tensor], has_biases: bool, num_layers: int, dropout: float,
    train: bool, bidirectional: bool, batch_first: bool,
) -> list[Tensor]:  # fmt: skip
    initial, sides, count = hx if isinstance(hx, list) else [hx], 1 + bidirectional, 2 + 2 * has_biases
    require(not (train and dropout), "it has dropout")
    require(len(params) == num_layers * sides * count, "it has projections")
    matrices = [each for each in params if each.ndim == 2]
    require(all(each.constant is not None for each in matrices), "its weights are not frozen constants")
    axes, size = (1, 0, 2) if batch_first else range(3), params[1].shape[1]
    x, last = permuted(input, axes), []
    shape = [*x.shape[:2], sides * size]
    for each in initial:
        call.equate(each.shape, [num_layers * sides, shape[1], size])
    for layer in range(num_layers):
        places = range(layer * sides, (layer + 1) * sides)
        states = [[_row(each, place) for each in initial] for place in places]
        x = RecurrentLayer(
            shape, call.dtype, x, states, [params[place * count :][:count] for place in places]
        )
        last += [
            [LastState(each.shape, call.dtype, x, side, place) for place, each in enumerate(states[side])]
            for side in range(sides)
        ]
    joined = (Joined([len(each), *each[0].shape[1:]], call.dtype, each, 0) for each in zip(*last))
    return [permuted(x, axes), *joined]


def _row(x: Tensor, place: int) -> Tensor:
    return shifted(x, 0, 1, lambda _: place)
