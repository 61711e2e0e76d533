"""layer(x, w, b) + c = layer(x, w, b + c)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fxfusion import REG_FUSION_PASS, CustomPassStage, Value
from fxfusion.builtin.folding.base import FoldingPass
from fxfusion.builtin.folding.channels import as_shift
from fxfusion.builtin.folding.commuting_ops import called_on, carried, only_moves
from fxfusion.builtin.folding.layers import Layer
from fxfusion.builtin.folding.numerics import exact, frozen, stored


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.FoldBias")
class FoldBias(FoldingPass):
    """A constant that is added to or subtracted from the result of a conv, transposed conv, linear or addmm,
    even after reshapes and transposes, joins its bias: layer(x, w, b) + c is layer(x, w, b + c).

    The constant is a scalar or varies along the output channels alone, and changes neither shape nor dtype.
    The weights are frozen, the sum fits their dtype, and nothing else reads the layer's result.
    """

    roots = ("add", "sub")

    def fold(self, node: Value) -> None:
        paths = [_way_to_layer(operand) for operand in node.inputs]
        if not any(paths) or (found := as_shift(node)) is None:
            return
        operand, shift = found
        if (path := _way_to_layer(operand)) is None:
            return
        moves, layer = path
        frozen(layer.weight)
        for move in moves:
            shift = carried(move, shift, forward=False)
        total = shift.along(layer.axis, layer.node)
        bias = stored(total if layer.bias is None else exact(frozen(layer.bias)) + total, layer.node)

        def remake(old: Value, new: Callable[[Any], Any]) -> Any:
            if old is layer.node:
                return layer.call(layer.input, layer.weight, bias)
            return new(operand) if old is node else called_on(old, new(old["input"]))

        self.rebuild([layer.node, *moves, node], remake, outputs=[node])


def _way_to_layer(value: Value) -> tuple[list[Value], Layer] | None:
    moves = []
    while only_moves(value):
        moves.append(value)
        value = value["input"]
    layer = Layer.of(value)
    # A matmul has no bias to join. The layout passes make it a linear first.
    return None if layer is None or value.op == "matmul" else (moves, layer)
