"""Operands for a rewrite whose real ones are too dear to compute, or of other sizes."""

from __future__ import annotations

from typing import Any

import torch

from fxfusion.diagnostics.trial import NoReference, Trial
from fxfusion.ir.constants import constant_of
from fxfusion.ir.literals import map_leaves
from fxfusion.rewriting.replacement import Rewrite
from fxfusion.shapes.symbols import example_value


def made_up(rewrite: Rewrite, trial: Trial) -> list[Any]:
    """The constants, and zeros for the other operands, which ``search`` replaces by random values."""
    known = [constant_of(rewrite.graph, node) for node in trial.inputs]
    if any("val" not in node.meta for node, value in zip(trial.inputs, known) if value is None):
        raise NoReference("the type of an operand is not known")
    return [
        map_leaves(node.meta["val"], _zeros) if value is None else value
        for node, value in zip(trial.inputs, known)
    ]


def _zeros(val: Any) -> Any:
    numbers = [*val.shape, *val.stride()] if torch.is_tensor(val) and val.layout == torch.strided else [val]
    known = [*map(example_value, numbers)]
    if any(not isinstance(number, (int, float)) for number in known):
        raise NoReference("an operand depends on the data, or is not dense")
    if not torch.is_tensor(val):
        return known[0]
    shape, strides = known[: val.ndim], known[val.ndim :]
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) if all(shape) else 0
    return torch.zeros(extent, dtype=val.dtype, device=val.device).as_strided(shape, strides)
