"""For quantised weights that no int8 kernel has taken."""

from __future__ import annotations

from typing import Any

from fxfusion import REG_DECOMPOSE_PASS, SKIP, CustomPassStage, DecomposePass, Value
from fxfusion.ir.constants import plain
from fxfusion.ir.ops import dequantizes_weight

DEQUANTIZE = [
    "quantized_decomposed::dequantize_per_tensor",
    "quantized_decomposed::dequantize_per_channel",
    "quantized_decomposed::dequantize_per_channel_group",
]


@REG_DECOMPOSE_PASS(DEQUANTIZE, stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.DequantizeOnce")
class DequantizeOnce(DecomposePass):
    """A weight that a graph from PT2E dequantises on every call is dequantised now, so that it can be packed.

    It is frozen. It then takes the bytes of float32.
    """

    def meet_requirements(self, call: Value) -> Any:
        return (dequantizes_weight(call.node) and all(x.constant is not None for x in call.inputs)) or SKIP

    def replacement(self, call: Value) -> Any:
        known = [plain(x.constant) if isinstance(x, Value) else x for x in call.args]
        return call.node.target(*known, **call.node.kwargs)  # type: ignore[operator]
