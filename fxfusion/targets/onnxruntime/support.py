"""What the passes of this family ask of a layer."""

from __future__ import annotations

import torch

from fxfusion import Value
from fxfusion.builtin.calls import why_unpackable

# Rows that lie a multiple of 4 KB apart compete for one set of the L1 cache, which slows a matmul by a quarter.
CONFLICTING_WIDTH = 1024
# ONNX Runtime keeps the channels of an image in blocks of this many, or of half as many.
BLOCK = 16


def unfit(layer: Value, x: Value, *weights: Value | None) -> str | None:
    """Why this layer cannot be given other weights, or None if it can."""
    if problem := why_unpackable(layer, *weights):
        return problem
    if {layer.dtype, x.dtype} != {torch.float32}:
        return "ONNX Runtime takes only float32"
    # A size that depends on the data has no hint.
    if not all(size if isinstance(size, int) else size.node.hint for size in (*layer.shape, *x.shape)):
        return "an operand may be empty"
    return None
