"""The shapes that an ordinary fx graph carries in its nodes' meta."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxfusion.ir.literals import SYMBOLIC, leaves
from fxfusion.shapes.inference import ShapeInference


def recorded_val(node: fx.Node) -> Any:
    """What infer_graph, make_fx, export or Dynamo noted about a node's value, or None."""
    return node.meta.get("val", node.meta.get("example_value"))


def inference_for_vals(vals: Any) -> ShapeInference:
    """Inference that can compute with these values: dynamic sizes belong to the fake mode that made them."""
    for val in leaves(vals):
        if isinstance(val, torch.Tensor) and any(isinstance(size, SYMBOLIC) for size in val.shape):
            return ShapeInference(val.fake_mode)  # type: ignore[attr-defined]
    return ShapeInference()
