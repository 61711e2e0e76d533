"""Weights in a kernel library's own format, which can be neither copied nor saved and so are packed again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

PACKING_OPS = frozenset(
    {
        "mkldnn::_reorder_convolution_weight",
        "mkldnn::_reorder_linear_weight",
        "mkl::_mkl_reorder_linear_weight",
    }
)


@dataclass
class Packing:
    """A plain weight, and the call that packs it."""

    op: str
    weight: torch.Tensor
    options: tuple[Any, ...]

    def run(self) -> torch.Tensor:
        namespace, name = self.op.split("::")
        return getattr(getattr(torch.ops, namespace), name)(self.weight, *self.options)


class PackedWeights(dict[str, torch.Tensor]):
    def __init__(self) -> None:
        super().__init__()
        self._recipes: dict[str, tuple[str, torch.Tensor | None, tuple[Any, ...]]] = {}

    def add(self, name: str, packing: Packing) -> None:
        self[name] = packing.run()
        # oneDNN can give the plain weight back. MKL cannot, and its kernel needs the plain one anyway.
        self._recipes[name] = (
            packing.op,
            packing.weight if packing.op.startswith("mkl::") else None,
            packing.options,
        )

    def recipe(self, name: str) -> Packing:
        op, weight, options = self._recipes[name]
        return Packing(op, self[name].to_dense() if weight is None else weight, options)
