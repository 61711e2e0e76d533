"""layer(x, w, b) + c = layer(x, w, b + c)."""

from __future__ import annotations

from typing import Any

from fxfusion import (
    REG_FUSION_PASS,
    SKIP,
    Const,
    CustomPassStage,
    Match,
    PatternFusionPass,
    call,
    chain,
    pattern,
)
from fxfusion.builtin.folding.channels import along, as_shift
from fxfusion.builtin.folding.commuting_ops import MOVES, carried
from fxfusion.builtin.folding.layers import LAYERS, Layer, any_layer
from fxfusion.builtin.folding.numerics import exact_or, frozen, stored


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.FoldBias")
class FoldBias(PatternFusionPass):
    """A constant that is added to or subtracted from the result of a conv, transposed conv, linear or addmm,
    even after reshapes and transposes, joins its bias: layer(x, w, b) + c is layer(x, w, b + c).

    The constant is a scalar or varies along the output channels alone, and changes neither shape nor dtype.
    The weights are frozen, the sum fits their dtype, and nothing else reads the layer's result.
    """

    @pattern
    def shifted_layer(self, c: Const | float | bool) -> Any:
        # A matmul has no bias to join. The layout passes make it a linear first.
        moved = chain(any_layer(LAYERS - "matmul"), lambda y: call(MOVES, y))
        return call(["add", "sub"], other=c, input=moved)

    def replacement(self, match: Match) -> Any:
        first, *moves, total = match.nodes
        if (found := as_shift(total)) is None:
            return SKIP
        layer, shift = Layer(first), found[1]
        frozen(layer.weight)
        for move in reversed(moves):
            shift = carried(move, shift, forward=False)
        bias = stored(exact_or(layer.bias, 0) + along(shift, layer.axis, first).flatten(), first)
        y = layer.call(layer.input, layer.weight, bias)
        for move in moves:
            y = move.with_args(input=y)
        return y
