"""``target="native"``: the oneDNN and MKL kernels that PyTorch ships."""

from __future__ import annotations

from fxfusion import REG_TARGET, Graph, Target
from fxfusion.targets.native.keeping_nan import keep_nan
from fxfusion.targets.native.reuse import reuse_dead_buffers


@REG_TARGET("native")
class Native(Target):
    passes = [
        "builtin.UnitNormGain",
        "builtin.DequantizeOnce",
        "builtin.OnePixelConv",
        "builtin.OneDnnConv",
        "builtin.MklLinear",
        "builtin.OneDnnLinear",
        "builtin.ChannelsLast",
    ]
    fuses_with = "codegen"

    def finish(self, graph: Graph) -> bool:
        in_place = reuse_dead_buffers(graph)
        keep_nan(graph)
        return in_place
