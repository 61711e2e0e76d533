"""What the report says of a model that comes quantised."""

from __future__ import annotations

from collections import Counter

from fxfusion.capturing.model import Captured
from fxfusion.ir.ops import dequantizes_weight
from fxfusion.pipeline.report import Report

_LAYERS = ("fxfusion::quantized_linear", "fxfusion::quantized_conv2d")


def quantized_weights(captured: Captured) -> Counter[str]:
    """How many there are in each format."""
    formats = Counter(
        f"{x.dtype}" if x.is_quantized else f"torchao's {type(x).__name__}"
        for x in captured.state.values()
        if x.is_quantized or type(x).__module__.startswith("torchao.")
    )
    reads = {node.args[0]: node for node in captured.graph.calls(None) if dequantizes_weight(node)}
    return formats + Counter(f"PT2E's {node.target.__name__.partition('.')[0]}" for node in reads.values())  # type: ignore[union-attr]


def notes_on_quantized(formats: Counter[str], report: Report) -> list[str]:
    if not formats:
        return []
    taken = sum(
        any(step.op in _LAYERS for step in each.after) and not any(step.op in _LAYERS for step in each.before)
        for each in report.rewrites
    )
    note = f"Quantised weights: {', '.join(f'{count} as {name}' for name, count in formats.items())}."
    if taken >= formats.total():
        return [f"{note} All run on int8 kernels."]
    return [
        f"{note} Those that run on int8 kernels: {taken}. The codegen target has such kernels for PT2E's symmetric "
        "int8 weights and for torchao's Int8Tensor, and any other weight is dequantised."
    ]
