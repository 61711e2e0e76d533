"""Reading by a tensor of indices."""

from __future__ import annotations

from typing import Any

import torch

from fxfusion.targets.onnxruntime.forms.table import ANY, form
from fxfusion.targets.onnxruntime.writer import Operand, Writer, require


@form("embedding", ANY)
def _embedding(w: Writer, weight: Operand, indices: Operand, *for_gradients: Any) -> Any:
    return w.Gather(weight, indices, axis=0)


@form("index_select", ANY)
def _index_select(w: Writer, x: Operand, dim: int, index: Operand) -> Any:
    require(x.ndim and index.ndim, "an operand has no axes")
    return w.Gather(x, index, axis=dim)


@form("gather", ANY)
def _gather(w: Writer, x: Operand, dim: int, index: Operand, sparse_grad: bool = False) -> Any:
    require(x.ndim and index.ndim, "an operand has no axes")
    return w.GatherElements(x, index, axis=dim)


@form("index.Tensor", ANY)
def _index(w: Writer, x: Operand, indices: list[Operand | None]) -> Any:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(all(index.dtype != torch.bool for index in given.values()), "an index is a mask")
    first = min(given)
    if len(given) == 1:
        return w.Gather(x, given[first], axis=first)
    # The axes of the indices come first in the result, unless the indexed axes are neighbours.
    start = first if max(given) - first < len(given) else 0
    rank = max(index.ndim for index in given.values())
    shape = list(w.result.shape[start : start + rank])
    columns = [w.Unsqueeze(w.Expand(w.cast(index, torch.int64), shape), [-1]) for index in given.values()]
    table = w.permute(x, [*given, *(axis for axis in range(x.ndim) if axis not in given)])
    found = w.GatherND(table, w.Concat(*columns, axis=-1))
    return w.permute(found, [*range(rank, rank + start), *range(rank), *range(rank + start, w.result.ndim)])
